"""A sensor mounted otherwise than in training."""

import msgspec
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import boxwright as bw
from boxwright.data.ground import Ground, common_ground, ground_in
from boxwright.detectors.model_file import read_model
from boxwright.engine.model_file import write_model
from boxwright.errors import InputError
from boxwright.geometry import transform_points


def mounted(rise=0.0, pitch=0.0, roll=0.0):
    move = np.eye(4)
    move[:3, :3], move[2, 3] = (
        Rotation.from_rotvec([roll, pitch, 0], degrees=True).as_matrix(),
        rise,
    )
    return move


def moved(points, move):
    return np.column_stack([transform_points(move, points[:, :3]), points[:, 3:]]).astype(
        np.float32
    )


def yard(rng, count=6000):
    """Level ground at z = 0 with a wall, a roof and things that stand on it."""
    floor, wall, roof, things = rng.uniform([-20, -20, 0], [20, 20, 4], (4, count, 3))
    floor[:, 2], wall[:, 1], roof[:, 2] = 0, 9, 4
    return np.vstack([floor, wall, roof, things[::10]]) + rng.normal(
        0, 0.02, (3 * count + count // 10, 3)
    )


@pytest.mark.parametrize("mounting", [(0, 0, 0), (-0.3, 0, 0), (2, 5, 0), (-7, -30, 12)])
def test_the_ground_is_found_and_not_a_wall_or_a_roof(rng, mounting):
    move = mounted(*mounting)
    points = moved(yard(rng), move)
    points[::50] = np.nan
    ground = ground_in(points)
    assert np.allclose(ground[:3], move[:3, 2], atol=2e-3)
    assert abs(ground.heights(move[None, :3, 3])) < 0.02


def test_there_is_none_among_boats_or_in_a_few_points(rng):
    hulls = rng.uniform(-25, 25, (6, 1, 3)) * [1, 1, 0] + rng.uniform(0, [12, 4, 3], (6, 2000, 3))
    hulls[:, ::2, 2], hulls[:, 1::2, 1] = 3, hulls[:, :1, 1]  # level decks, and sides
    line = np.linspace(0, [29, 1, 0], 5000)
    for points in hulls.reshape(-1, 3), line, yard(rng)[:50], np.empty((0, 3)), np.zeros((900, 3)):
        assert ground_in(points) is None
    assert common_ground([ground_in(yard(rng)), None, None]) is None
    assert common_ground([ground_in(moved(yard(rng), mounted(2 * k))) for k in range(3)]) is None


def test_one_ground_goes_onto_another(rng):
    a, b = (Ground.of(np.append(rng.normal([0, 0, 4]), rng.normal())) for _ in range(2))
    points, move = rng.normal(0, 9, (20, 3)), a.onto(b)
    assert np.allclose(b.heights(transform_points(move, points)), a.heights(points))
    assert np.allclose(move[:3, :3] @ move[:3, :3].T, np.eye(3))


@pytest.fixture
def detector(model_file):
    return bw.load(model_file, precision="float32")


def assert_moved(found, expected, move):
    assert len(found) == len(expected) > 0
    centres = transform_points(move, expected.geometry[:5, :3])
    assert (np.linalg.norm(found.geometry[:, None, :3] - centres, axis=2).min(0) < 0.01).all()


def test_a_model_records_its_ground_and_leaves_its_own_data_alone(
    detector, model_file, streets, capsys
):
    assert np.allclose(detector.header.ground, [0, 0, 1, 1.73], atol=0.05)
    frames, plain = bw.open_dataset(streets), bw.load(model_file, None, "float32", ground="none")
    for frame, boxes in zip(frames, detector.detect_all(frames), strict=True):
        assert np.array_equal(boxes, plain.detect(frame))
        assert np.array_equal(boxes, bw.load(model_file, None, "float32").detect(frame))
    assert detector.model_from_scan is None and "ground" not in capsys.readouterr().err


@pytest.mark.parametrize("mounting", [(2, 0, 0), (1, 5, -8)])
def test_a_stated_ground_gives_the_same_boxes_in_the_users_frame(
    detector, model_file, streets, mounting
):
    points, trained = (
        bw.open_dataset(streets)[0].points,
        Ground.of(np.array(detector.header.ground)),
    )
    theirs = Ground.of(np.linalg.inv(mounted(*mounting)).T @ trained)
    move = trained.onto(theirs)
    other = bw.load(model_file, None, "float32", ground=-3 * np.array(theirs))
    assert_moved(other.detect(moved(points, move)), detector.detect(points), move)


def test_a_stream_decides_once_until_its_ground_is_gone(detector, streets, capsys):
    scans = [frame.points for frame in bw.open_dataset(streets, "all")]
    detector.detect(np.empty((0, 4)))
    moves = [
        (detector.detect(moved(scan, mounted(1.73))), detector.model_from_scan)[1] for scan in scans
    ]
    assert all(move is moves[0] for move in moves) and np.allclose(
        moves[0], mounted(-1.73), atol=0.06
    )
    assert capsys.readouterr().err.count("the ground is at z = ") == 1
    detector.detect(scans[0])
    assert detector.model_from_scan is None and "no longer moved" in capsys.readouterr().err
    for move in mounted(roll=12), mounted(-0.6):
        detector.detect(moved(scans[0], move))
        assert np.allclose(detector.model_from_scan @ move, np.eye(4), atol=0.1)


@pytest.mark.parametrize("raised", [[0, 2, 4, 6], [7, 8]])
def test_scans_of_another_mounting_among_the_rest_are_levelled_too(
    detector, streets, raised, capsys
):
    scans = [frame.points for frame in bw.open_dataset(streets, "all")]
    frames = [
        bw.Frame(str(k), moved(scan, mounted(1.7 * (k in raised)))) for k, scan in enumerate(scans)
    ]
    for k, boxes in enumerate(detector.detect_scans(frames, frames)):
        assert np.median(boxes.geometry[:, 2] - 1.7 * (k in raised)) == pytest.approx(
            np.median(detector._boxes(frames[k], torch.tensor(scans[k]), None).geometry[:, 2]),
            abs=0.2,
        )
    assert "have another ground than the rest" in capsys.readouterr().err


def test_the_ground_found_rises_with_the_scan(streets):
    points = bw.open_dataset(streets)[0].points.astype(float)
    levels = [ground_in(points + np.eye(4)[2] * rise).level - rise for rise in (0, 1.7, 1.73, 1.9)]
    assert np.ptp(levels) < 0.005


def test_datasets_and_loose_scans_are_levelled_once_and_each_by_itself(
    run, model_file, detector, streets, tmp_path
):
    frames, move = bw.open_dataset(streets, "all"), mounted(2, 5)
    (tmp_path / "points").mkdir()
    for frame in frames:
        np.save(tmp_path / f"points/{frame.id}.npy", moved(frame.points, move))
    printed = run("predict", model_file, tmp_path / "points", "--out", tmp_path / "a")
    assert printed.count("the ground is at z = 0.") == 1 and "tilted by " in printed
    printed = run(
        "predict", model_file, tmp_path / "points", "--out", tmp_path / "b", "--ground", "none"
    )
    assert "the ground is at" not in printed

    (tmp_path / "labels").mkdir()
    for frame in frames:
        (tmp_path / f"labels/{frame.id}.txt").touch()
    tilted = bw.open_dataset(tmp_path, "all")
    alone = list(detector.detect_all(tilted))
    assert np.allclose(detector.model_from_scan @ move, np.eye(4), atol=0.2)
    together = zip(detector.detect_all(tilted), detector.detect_all(frames), strict=True)
    assert all(np.array_equal(a, b) for (a, _), b in zip(together, alone, strict=True))


@pytest.mark.parametrize(
    ("ground", "message"),
    [
        ("low", "expected auto"),
        ("1,2", "expected"),
        ("nan", "expected"),
        (False, "expected"),
        ([1, 0, 0, 2], "over 45°"),
    ],
)
def test_a_ground_that_is_none_is_refused(model_file, ground, message):
    with pytest.raises(InputError, match=message):
        bw.load(model_file, ground=ground)


def test_a_model_that_records_no_ground_moves_nothing(model_file, streets, tmp_path):
    header, model, _ = read_model(model_file)
    write_model(tmp_path / "m.safetensors", msgspec.structs.replace(header, ground=()), model)
    detector = bw.load(tmp_path / "m.safetensors")
    detector.detect(moved(bw.open_dataset(streets)[0].points, mounted(1)))
    assert detector.model_from_scan is None
    with pytest.raises(InputError, match="does not record where its ground was"):
        bw.load(tmp_path / "m.safetensors", ground=0)


def test_a_road_above_a_wide_field_is_left_alone(detector, rng):
    road, field = rng.uniform([0, -4, -1.73, 0], [30, 4, -1.73, 1], (2, 5000, 4))
    field[:, 1:3] = field[:, 1:3] * [3, 1] - [16, 1]
    points = np.vstack([road, field])
    assert ground_in(points).level == pytest.approx(-2.73, abs=0.05)
    detector.detect(points)
    assert detector.model_from_scan is None
