import json
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import boxwright as bw
from boxwright.tracking import GATES

CLASSES = (
    *("car", "truck", "construction_vehicle", "bus", "trailer"),
    *("barrier", "motorcycle", "bicycle", "pedestrian", "traffic_cone"),
)


def boxes_at(xy, labels=0, velocities=None, scores=0.9):
    xy = np.array(xy, float).reshape(-1, 2)
    geometry = np.hstack([xy, np.tile([0, 4, 2, 1.5, 0], (len(xy), 1))])
    labels, scores = (np.broadcast_to(values, len(xy)) for values in (labels, scores))
    return bw.Boxes(geometry, labels, CLASSES, scores, velocities)


def ids(frames, **options):
    tracker = bw.Tracker(**options)
    return [tracker.update(boxes, k / 2).track_ids.tolist() for k, boxes in enumerate(frames)]


@pytest.mark.reference
@pytest.mark.parametrize("order", [1, -1])
def test_center_tracker(order, vectors):
    v, tracker = vectors("center_tracker"), bw.Tracker(GATES)
    empty = min(set(range(len(v["timestamp"]) + 1)) - set(v["frame"].tolist()))
    assert empty > 5
    for frame in range(empty):
        rows = np.flatnonzero(v["frame"] == frame)[::order]
        boxes = boxes_at(v["xy"][rows], v["label"][rows], v["velocity"][rows], v["score"][rows])
        found = tracker.update(boxes, float(v["timestamp"][frame])).track_ids
        assert found.tolist() == [track for track in v["track_id"][rows] if track > 0]


def test_tracks_survive_two_empty_frames_and_untracked_classes():
    car, nothing, barrier = boxes_at([5, 0]), boxes_at([]), boxes_at([5, 0], labels=5)
    frames = [car, nothing, barrier, car, nothing, nothing, nothing, car]
    assert ids(frames, gates=GATES) == [[1], [], [], [1], [], [], [], [2]]
    assert ids(frames) == [[1], [], [2], [1], [], [], [], [3]]
    assert ids(frames, max_age=4)[-1] == [1]


def test_a_missed_track_coasts_for_the_time_that_passed():
    tracker, fast = bw.Tracker(), np.array([[20.0, 0]])
    for time, seen in (0, True), (0.1, True), (1.1, False), (1.2, True):
        found = tracker.update(boxes_at([20 * time, 0], velocities=fast)[: int(seen)], time)
    assert found.track_ids.tolist() == [1]


@pytest.mark.parametrize("velocities", [None, np.zeros((3, 2)), np.full((3, 2), np.nan)])
def test_without_velocities_fast_cars_pass_a_parked_one(velocities):
    tracker = bw.Tracker()
    for k in range(8):
        boxes = boxes_at([[8 * k, 0], [50 - 6 * k, 3], [24, -2.5]], velocities=velocities)
        found = tracker.update(boxes[: 3 * (k != 4)], k / 2)
        assert found.track_ids.tolist() == [1, 2, 3] * (k != 4)
    assert_allclose(found.velocities, [[16, 0], [-12, 0], [0, 0]])


def test_a_new_scene_ends_tracks_and_time_must_rise():
    tracker, car = bw.Tracker(), boxes_at([5, 0])
    steps = (100, "a"), (100.5, "a"), (101, "b"), (3, "c")
    assert [tracker.update(car, t, scene=s).track_ids[0] for t, s in steps] == [1, 1, 2, 3]
    with pytest.raises(bw.InputError, match="timestamp 3 does not follow 3"):
        tracker.update(car, 3, scene="c")
    with pytest.raises(bw.InputError, match="not finite"):
        tracker.update(boxes_at([np.nan, 0]), 4, scene="c")
    assert tracker.update(car, 4, scene="c").track_ids[0] == 3


def test_gates_name_the_classes_in_any_case():
    frames = [boxes_at([[0, 3 * k], [20, 0]], labels=[5, 0]) for k in range(2)]
    assert ids(frames, gates={"Barrier": 3.5}) == [[1], [1]]
    assert ids(frames, gates={"Barrier": 2.5}) == [[1], [2]]


@pytest.mark.parametrize("with_velocities", [True, False])
def test_labels_seen_from_a_moving_sensor_keep_their_identity(with_velocities, drives):
    tracker, pairs = bw.Tracker(), set()
    for frame in bw.open_dataset(drives):
        cars = frame.boxes.relabelled(["car"])
        given = cars if with_velocities else replace(cars, velocities=None)
        found = tracker.update(given, frame.timestamp, frame.world_from_lidar, frame.scene)
        assert (found.geometry == cars.geometry).all()
        pairs |= set(zip(found.track_ids, cars.track_ids, strict=True))
    assert len(pairs) <= 1.05 * len({true for _, true in pairs})
    assert np.nanmedian(abs(found.velocities - cars.velocities)) < 0.2


def test_real_detections_without_velocities(real_data, run, tmp_path):
    root, tracks = real_data("nuscenes-val"), tmp_path / "tracks.json"
    run("track", root, root / "results/centerpoint-detections.json", "--out", tracks)
    run("eval", root, tracks, "--json", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["amota"] >= 0.81
