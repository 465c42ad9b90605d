import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import SETTINGS, TINY, assert_same_figures, labels_as_results

import boxwright as bw
from boxwright.detectors.recipes import load_recipe
from boxwright.detectors.trainer import train
from boxwright.layouts import score
from boxwright.layouts.nuscenes.submission import as_submitted, read_submission

RECIPE = "centerpoint-nuscenes"


@pytest.fixture(scope="module")
def trained(drives, tmp_path_factory):
    """The run's folder, and its validation scores."""
    out = tmp_path_factory.mktemp("run")
    recipe = load_recipe(RECIPE, [*TINY, "data.sweeps=2", "train.epochs=1"])
    return out, train(recipe, drives, out, device="cpu").scores()[0]


def test_predict_writes_what_detect_finds_and_validation_scored(trained, drives, run, tmp_path):
    found, (model, validation) = tmp_path / "found.json", trained
    run("predict", model, drives, "--out", found)
    run("eval", drives, found, "--json", tmp_path / "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())
    del scores["breakdown"]
    assert_same_figures(scores, validation.summary)
    dataset = bw.open_dataset(drives)
    read, frame = read_submission(dataset, found), dataset[2]
    written = read.listing.boxes[read.listing.frames == 2].to_frame(frame.world_from_lidar)
    boxes = bw.load(model).detect(frame)
    assert written.names == boxes.names != [] and read.meta["use_lidar"] and len(read.meta) == 5
    assert_allclose(np.c_[written, written.velocities], np.c_[boxes, boxes.velocities], atol=1e-6)


def test_predicting_tracks_equals_tracking_the_predictions(trained, drives, run, tmp_path):
    found, first, second = (tmp_path / f"{name}.json" for name in "abc")
    run("predict", trained[0], drives, "--out", found)
    run("track", drives, found, "--out", first)
    run("predict", trained[0], drives, "--out", second, "--tracks")
    a, b = (read_submission(bw.open_dataset(drives), p).listing.boxes for p in (first, second))
    assert a.track_ids.tolist() == b.track_ids.tolist() != []
    assert_allclose(a.geometry, b.geometry, atol=1e-9)


def test_the_devkit_accepts_our_submissions(trained, drives, devkit, run, tmp_path):
    found, tracks, ours, theirs = (tmp_path / f"{name}.json" for name in "abcd")
    run("predict", trained[0], drives, "--out", found)
    run("track", drives, found, "--out", tracks)
    for results in found, tracks:
        run("eval", drives, results, "--json", ours)
        devkit("scores", drives, results, theirs)
        assert_same_figures(json.loads(ours.read_text()), json.loads(theirs.read_text()))


def test_a_model_reads_frames_as_it_was_trained_and_never_takes_rings_for_ages(trained, drives):
    detector, frame = bw.load(trained[0]), bw.open_dataset(drives)[0]
    raw = np.fromfile(next(drives.glob(f"samples/LIDAR_TOP/{frame.scene}*0000000.pcd.bin")), "f4")
    later = bw.open_dataset(drives)[2]
    assert (detector.detect(later).scores == detector.detect(later.read_points(2)).scores).all()
    assert detector.detect(later).scores.sum() != detector.detect(later.points).scores.sum()
    assert raw[4::5].max() > 20
    assert (detector.detect(raw.reshape(-1, 5)).scores == detector.detect(frame).scores).all()


def test_a_submission_has_the_best_500_with_attributes_by_speed(drives, rng):
    dataset, classes = bw.open_dataset(drives), ("Bus", "bicycle", "barrier", "boat")
    speeds = np.repeat([[0.15, 0], [0, 0.25]], 400, axis=0)
    boxes = bw.Boxes(rng.random((800, 7)), np.arange(800) % 4, classes, rng.random(800), speeds)
    kept = as_submitted(dataset, 0, boxes)
    assert kept.scores.tolist() == sorted(boxes.scores[boxes.labels < 3], reverse=True)[:500]
    assert set(
        zip(kept.names, np.hypot(*kept.velocities.T) > 0.2, kept.attributes, strict=True)
    ) == {
        *(("bus", False, "vehicle.stopped"), ("bus", True, "vehicle.moving")),
        *(("bicycle", False, "cycle.without_rider"), ("bicycle", True, "cycle.with_rider")),
        *(("barrier", False, ""), ("barrier", True, "")),
    }


def test_boxes_in_the_lidars_frame_are_scored_in_the_world(drives):
    dataset = bw.open_dataset(drives)
    seen = [frame.boxes[~frame.boxes.unseen] for frame in dataset]
    found = [bw.Boxes(b.geometry, b.labels, b.classes, np.ones(len(b)), b.velocities) for b in seen]
    summary = score(dataset, found).summary
    assert summary["mean_dist_aps"]["car"] > 0.999
    assert max(summary["label_tp_errors"]["car"].values()) < 1e-6


def test_only_earlier_results_of_the_same_kind_are_replaced(trained, tables, run, tmp_path):
    root, found, tracks = tables.root, tmp_path / "found.json", tmp_path / "tracks.json"
    found.write_text(json.dumps(labels_as_results(root)))
    run("track", root, found, "--out", tracks)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.json")}
    for path, advice in (found, "--force"), (tables.folder / "scene.json", "a dataset's own"):
        assert advice in run("track", root, found, "--out", path, status=2)
        assert advice in run("eval", root, tracks, "--json", path, status=2)
    assert "--force" in run("predict", trained[0], root, "--out", tracks, status=2)
    assert "holds tracks" in run("track", root, tracks, "--out", tmp_path / "x.json", status=2)
    run("track", root, found, "--out", tracks)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.json")}


def test_missing_sensor_files_matter_only_where_they_are_read(trained, tables, run, tmp_path):
    root, found = tables.root, tmp_path / "found.json"
    for folder in root.glob("samples/CAM*"):
        shutil.rmtree(folder)
    run("predict", trained[0], root, "--out", found)
    before, last = found.read_bytes(), max(root.glob("sweeps/LIDAR_TOP/*"))
    last.unlink()
    assert last.name in run("predict", trained[0], root, "--out", found, status=2)
    assert last.name in run("train", RECIPE, root, "--out", tmp_path / "run", *SETTINGS, status=2)
    assert found.read_bytes() == before
    shutil.rmtree(root / "samples")
    run("track", root, found, "--out", tmp_path / "tracks.json")
    assert "AMOTA" in run("eval", root, tmp_path / "tracks.json")


def test_scenes_that_were_never_downloaded_are_left_out_of_a_run(tables, run, tmp_path):
    for path in tables.root.glob("*/*/scene-0012*"):
        path.unlink()
    printed = run("train", RECIPE, tables.root, "--out", tmp_path / "run", *SETTINGS)
    assert "scan or image is missing: scene-0012" in printed and "NDS" in printed


def test_an_unlabelled_split_is_predicted_but_not_scored(trained, tables, run, tmp_path):
    with tables.editing("sample_annotation") as rows:
        rows.clear()
    run("predict", trained[0], tables.root, "--out", found := tmp_path / "found.json")
    assert bw.open_dataset(tables.root)[0].boxes is None
    assert "holds no labels" in run("eval", tables.root, found, status=2)


def test_kitti_cannot_be_tracked(streets, run, tmp_path):
    assert "no scenes" in run("track", streets, tmp_path, "--out", tmp_path / "x.json", status=2)
