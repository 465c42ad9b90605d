import pickle
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from support import random_boxes

import boxwright as bw
from boxwright.geometry import rotation_z, wrap_angle
from boxwright.layouts.kitti import rows as kitti
from boxwright.layouts.kitti.calibration import read_calibration
from boxwright.layouts.kitti.convert import boxes_from_rows, rows_from_boxes

CAR = "Car 0.00 0 -1.58 587.0 173.3 614.1 200.1 1.5 1.6 4.0 -2.0 1.7 20.0 0.0"
DONT_CARE = "DontCare -1 -1 -10 800 163 825 184 -1 -1 -1 -1000 -1000 -1000 -10"
LABEL, CALIBRATION = "training/label_2/000000.txt", "training/calib/000000.txt"
SCAN = "training/velodyne/000000.bin"


def first_frame(root):
    return bw.open_dataset(root, "train")[0]


def test_a_label_becomes_a_centred_lidar_box(copy):
    (copy / LABEL).write_text(f"{DONT_CARE}\n{CAR}\n{CAR.replace('Car', 'Bus')}\n")
    boxes = first_frame(copy).boxes
    assert boxes.names == ["Car", "Bus"]
    assert_allclose(boxes.geometry[0], [20.27, 2, -1.03, 4, 1.6, 1.5, -np.pi / 2])


def test_rows_invert_boxes_on_a_tilted_and_turned_rig(streets, rng):
    usual, turn = bw.open_dataset(streets).camera(0), np.eye(4)
    turn[:3, :3] = np.roll(rotation_z(0.02), 1, (0, 1)) @ rotation_z(np.pi / 2)
    camera = bw.Camera(usual.image_from_cam, usual.cam_from_lidar @ turn, usual.size)
    geometry = random_boxes(rng, 20) - [0, 25, 0, 0, 0, 0, 0]
    geometry[:, 6] = wrap_angle(geometry[:, 6])
    geometry[-1, 1] *= -1  # behind the camera
    boxes = bw.Boxes(geometry, rng.integers(0, 3, 20), kitti.CLASSES, rng.random(20))
    back = boxes_from_rows(rows_from_boxes(boxes, camera), camera)
    assert_allclose(back.geometry, geometry[:-1], atol=1e-9)
    assert (back.names, back.scores.tolist()) == (boxes.names[:-1], boxes.scores[:-1].tolist())


def test_scores_survive_the_text_exactly(tmp_path, rng):
    rows = kitti.Rows(["Car"] * 5, rng.random((5, 15)))
    (tmp_path / "r.txt").write_text(rows.text())
    assert (kitti.read_results(tmp_path / "r.txt").values[:, -1] == rows.values[:, -1]).all()


@pytest.mark.parametrize("name", [LABEL, CALIBRATION, "ImageSets/train.txt"])
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(" ", "\t"),
        lambda text: "\n \n" + text.replace("\n", "  \n\n").replace(" ", "  "),
        str.strip,
        str.upper,
        str.lower,
    ],
)
def test_files_as_people_save_them(name, resave, copy):
    clean = first_frame(copy)
    (copy / name).write_bytes(resave((copy / name).read_text()).encode())
    frame = first_frame(copy)
    assert len(bw.open_dataset(copy, "train")) == 6
    assert frame.boxes.names == clean.boxes.names != []
    assert (frame.boxes.geometry == clean.boxes.geometry).all()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (CAR[:-4], "has 15 fields.*this one has 14"),
        (CAR.replace("20.0", "2 0.0"), "has 15 fields.*this one has 16"),
        (CAR.replace(" ", ","), "separated by spaces"),
        (CAR.replace("20.0", "20,0"), "'20,0'"),
        (CAR.replace("20.0", "nan"), "'nan' is not a finite number"),
        (CAR.replace("Car ", "") + " 0.9", "starts with a class name"),
        (CAR.replace("4.0", "0"), "must be above 0"),
    ],
)
def test_a_malformed_row_is_named(row, message, copy):
    (copy / LABEL).write_text(f"{CAR}\n\n{row}\n")
    with pytest.raises(bw.InputError, match=rf"label_2.000000\.txt, line 3: .*{message}"):
        first_frame(copy)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (SCAN, lambda data: data[:-6], "cut off"),
        (SCAN, lambda data: bytes(20 * 7), "cut off, or it has 5 columns"),
        (SCAN, None, "no such scan"),
        (CALIBRATION, None, "calibration is missing"),
        (CALIBRATION, lambda data: data.replace(b"P2", b"P9"), "no P2 row"),
        (CALIBRATION, lambda data: data.replace(b"P2:", b"P2: 1"), "line 3: P2 needs 12 numbers"),
        (CALIBRATION, lambda data: b"R0_rect:" + b" 0" * 9, "line 1: R0_rect cannot be inverted"),
        (LABEL, lambda data: b"V\xe9lo" + data, "not UTF-8"),
        ("ImageSets/train.txt", lambda data: data * 2, "line 7: frame 000000 is on line 1 too"),
        ("ImageSets/train.txt", lambda data: b"../000000", "line 1: expected one id"),
    ],
)
def test_a_damaged_file_is_named(name, damage, message, copy):
    path = copy / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(bw.InputError, match=message) as error:
        len(first_frame(copy).points)
    assert str(path) in str(error.value)


def test_five_columns_are_not_read_as_four(copy):
    points = np.fromfile(copy / SCAN, np.float32).reshape(-1, 4)[:8000]
    np.column_stack([points, points[:, 3]]).tofile(copy / SCAN)
    with pytest.raises(bw.InputError, match="does not hold rows of 4"):
        len(first_frame(copy).points)


def test_nan_points_and_points_out_of_view_are_dropped(copy):
    points = [[10, 0, -1, 0.5], [np.nan, 0, 0, 0], [9, 0, 0, np.inf], [-5, 0, 0, 0], [5, 9, 0, 0]]
    np.array(points, np.float32).tofile(copy / SCAN)
    assert first_frame(copy).points.tolist() == points[:1]


def test_empty_files_are_ordinary_and_a_missing_label_is_not_an_empty_one(copy):
    for name in SCAN, LABEL:
        (copy / name).write_bytes(b"")
    frame = first_frame(copy)
    assert (frame.points.shape, frame.boxes.geometry.shape) == ((0, 4), (0, 7))
    (copy / LABEL).unlink()
    assert first_frame(copy).boxes is None


def test_the_view_follows_the_image(copy):
    (copy / "training/image_2/000000.jpg").unlink()
    whole = first_frame(copy)
    assert whole.cameras["image_2"].size == (1242, 375)
    Image.new("L", (610, 375)).save(copy / "training/image_2/000000.jpg")
    left = first_frame(copy).points
    assert 0 < len(left) < 0.6 * len(whole.points)
    assert left[:, 1].min() > 0


def test_splits(copy):
    def count(split, root=copy):
        return len(bw.open_dataset(root, split))

    assert [count(s) for s in (None, "train", "val", "trainval")] == [3, 6, 3, 9]
    assert count(None, copy / "training") == 3
    (copy / "ImageSets/train.txt").unlink()
    assert count("train") == 6
    shutil.rmtree(copy / "ImageSets")
    (copy / "training/velodyne/._000000.bin").write_bytes(b"from macOS")
    assert count("train") == count(None) == 9
    with pytest.raises(bw.InputError, match=r"val\.txt: no such file"):
        count("val")
    with pytest.raises(bw.InputError, match="testing: no such folder"):
        count("test")
    (copy / "training").rename(copy / "testing")
    assert count("test") == count(None) == 9


def test_the_tracking_sets_calibration_keys(copy):
    path = copy / CALIBRATION
    expected = read_calibration(path)
    text = path.read_text().replace("R0_rect:", "R_rect").replace("Tr_velo_to_cam:", "Tr_velo_cam")
    path.write_text(text)
    assert (read_calibration(path)[1] == expected[1]).all()


def test_real_labels_sit_on_their_points_and_project_onto_their_outlines(real_data):
    dataset, filled, misses = bw.open_dataset(real_data("kitti-small"), "val"), [], []
    for index, frame in enumerate(dataset):
        filled.extend(bw.ops.points_in_boxes(frame.points, frame.boxes).sum(1) >= 5)
        labels = dataset.labels(index)
        given = labels.values[labels.solid]
        written = rows_from_boxes(frame.boxes, frame.cameras["image_2"]).values
        assert_allclose(written[:, 7:], given[:, 7:], atol=1e-6)
        misses.append(abs(written - given)[:, kitti.ALPHA : kitti.OUTLINE.stop])
    assert np.mean(filled) > 0.9
    assert (np.median(np.concatenate(misses), axis=0) < [0.02, 2, 2, 2, 2]).all()


def test_a_frame_can_be_sent_to_another_process(streets):
    frame = first_frame(streets)
    assert (pickle.loads(pickle.dumps(frame)).points == frame.points).all()
