"""Files as other tools write them, and calls as people make them."""

import json
import os
import pickle
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from scipy.spatial.transform import Rotation
from support import read_cloud, yard

import boxwright as bw
from boxwright.data.io.rows import read_boxes
from boxwright.data.objects import ObjectsConfig, vary_objects
from boxwright.layouts.kitti.calibration import calibration_text
from boxwright.layouts.kitti.convert import boxes_from_rows, rows_from_boxes

BOXES = np.array([[11.5, -2.25, -0.5, 4, 2, 1.5, 0.5], [7.5, 8.5, 0.25, 3, 1, 1, -3]])
A, B = "11.5 -2.25 -0.5 4 2 1.5 0.5", "7.5 8.5 0.25 3 1 1 -3"
HEAD = "x y z l w h yaw class"


@pytest.mark.parametrize(
    "text",
    [
        f"{A} big cart #unsure\n{B} bin\t# moved, twice; ok",
        f"0 {A} big cart\n1 {B} bin",
        f" {HEAD}\n1 {A} big cart\n2 {B} bin",
        f"index {HEAD} annotator\n5 {A} big cart ann\n9 {B} bin bo",
        "sep=,\ncolour,name,x (m),y,z,l,w,h,yaw,class,track_id\n"
        f"#00ff00,a,{A.replace(' ', ',')},big cart,1\n#0000ff,b,{B.replace(' ', ',')},bin,",
        f"{A} big cart 0.93\n{B} bin 1.0",
        f"{A} big_cart 17 yes\n{B} bin 4 no".replace(" ", ";").replace("_", " "),
        f" 0 1 2 3 4 5 6 7\n0 {A} big_cart\n1 {B} bin".replace(" ", ",").replace("_", " "),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_labels_with_comments_and_other_columns(text, encoding, tmp_path):
    (path := tmp_path / "a.txt").write_text(text, encoding)
    boxes = read_boxes(path)
    assert boxes.names == ["big cart", "bin"] and (boxes.geometry == BOXES).all()


def test_declared_label_columns_and_other_suffixes(tmp_path, capsys):
    yard(tmp_path, 2, toml='label_columns = ["class", "x", "y", "z", "l", "w", "h", "yaw", "n"]')
    for number, suffix in enumerate((".TXT", ".csv")):
        (tmp_path / f"labels/{number}.txt").unlink()
        (tmp_path / f"labels/{number}{suffix}").write_text(f"cart {A} 52\n")
    assert [f.boxes.geometry.tolist() for f in bw.open_dataset(tmp_path)] == [
        BOXES[:1].tolist()
    ] * 2
    assert not capsys.readouterr().err


def test_kitti_rows_with_further_fields_and_placeholders(copy):
    path = copy / "training/label_2/000006.txt"
    expected, rows = bw.open_dataset(copy)[0].boxes, path.read_text().splitlines()
    rows.append("Car 0 0 0 5 5 50 50 0 0 0 0 0 0 0")
    path.unlink()
    path.with_suffix(".TXT").write_text("".join(f"{row} 7 a1b2 # seen\n" for row in rows), "utf-16")
    assert (bw.open_dataset(copy)[0].boxes.geometry == expected.geometry).all()


def rigs():
    level = np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
    pitched = np.eye(4)
    pitched[:3] = np.c_[Rotation.from_euler("x", 25, degrees=True).as_matrix(), [0.3, 5, 1]]
    return {"pitched": pitched @ level, "identity": np.eye(4)}


@pytest.mark.parametrize("rig", rigs())
def test_a_kitti_box_stands_along_the_lidars_z(rig, tmp_path, run):
    pose, folder = rigs()[rig], tmp_path / "training"
    camera = bw.Camera([[900, 0, 960], [0, 900, 540], [0, 0, 1]], pose, (1920, 1080))
    bases = np.c_[BOXES[:, :2], BOXES[:, 2] - BOXES[:, 5] / 2, [1, 1]] @ pose[:3].T
    rows = np.c_[BOXES[:, 5:2:-1], bases, -BOXES[:, 6] - np.pi / 2]
    text = "".join(f"Car 0 0 0 0 0 0 0 {' '.join(map(str, row))}\n" for row in rows)
    for name, content in {"label_2": text, "calib": calibration_text(camera)}.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "a.txt").write_text(content)
    boxes = bw.open_dataset(tmp_path)[0].boxes
    assert_allclose(boxes.geometry, BOXES, atol=1e-9)
    assert_allclose(boxes_from_rows(rows_from_boxes(boxes, camera, True), camera), BOXES, atol=1e-9)


def test_an_identity_calibration_is_scored_on_the_ground(tmp_path, run):
    camera = bw.Camera(np.zeros((3, 4)), np.eye(4), (9, 9))
    row = "Car 0 0 0 0 0 0 0 1.5 2 4 {} {} -1.7 0{}\n"
    files = {
        "label_2": row.format(10, 5, ""),
        "calib": calibration_text(camera),
        "along": row.format(10, 5.5, " 1"),  # it faces -y, so the IoU is 7/9
        "across": row.format(10.5, 5, " 1"),  # and here 3/5
    }
    for name, content in files.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.txt").write_text(content)
    for name, found in ("along", True), ("across", False):
        run("eval", tmp_path, tmp_path / name, "--json", tmp_path / "scores.json")
        assert (
            json.loads((tmp_path / "scores.json").read_text())["Car"]["3d"]["R11"][0] > 0
        ) == found


POINTS = np.arange(24, dtype="f4").reshape(6, 4) - [0, 5, 9, 15]
ASCII = "".join(" ".join(map(str, row)) + "\n" for row in POINTS).encode()
PLY = [
    *("ply", "format binary_big_endian 1.0", "element vertex 6"),
    *(f"property float32 {name}" for name in ("x", "y", "z", "signal")),
    *("element face 0", "property list uchar int vertex_indices"),
    *("element camera 1", "property float k", "end_header", ""),
]
PCD = b"VERSION .6\nFIELDS x y z i\nSIZE 4 4 4 4\nTYPE F F F F\nWIDTH 3\nHEIGHT 2\nDATA binary\n"


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".pcd", b"# .PCD v.5\nCOLUMNS x y z intensity\nPOINTS 6\nDATA ascii\n" + ASCII),
        (".PCD", PCD + POINTS.astype("f4").tobytes()),
        (".ply", "\r\n".join(PLY).encode() + POINTS.astype(">f4").tobytes() + bytes(4)),
    ],
)
def test_older_and_other_point_files(suffix, content, tmp_path):
    (path := tmp_path / f"a{suffix}").write_bytes(content)
    assert (read_cloud(path) == POINTS).all()


def test_organised_and_structured_arrays(model_file, streets, tmp_path):
    points, detector = bw.open_dataset(streets)[0].points[:6000], bw.load(model_file)
    records = np.rec.fromarrays(
        [*points.T[::-1], np.ones(6000, "u2")], names="Intensity,z,y,x,ring"
    )
    for given in points.reshape(30, 200, 4), records.reshape(30, 200):
        np.save(tmp_path / "a.npy", given)
        assert (read_cloud(tmp_path / "a.npy") == points).all()
        assert (detector.detect(given).scores == detector.detect(points).scores).all()


def test_a_real_laz_drive(real_data, run):
    assert "fault" not in run("check", real_data("lyft-drive"))


@pytest.mark.parametrize("form", ["kitti", "kitti_untransformed"])
def test_labelclouds_text_formats(form, tmp_path):
    (yard(tmp_path, 1) / "points").rename(tmp_path / "pointclouds")
    places, turns, pose = BOXES[:, :3], BOXES[:, 6], rigs()["pitched"]
    if form == "kitti":
        places = np.c_[places - BOXES[:, 5:6] * [0, 0, 0.5], [1, 1]] @ pose[:3].T
        turns = np.pi / 2 - turns
        (tmp_path / "calib").mkdir()
        (tmp_path / "calib/0.txt").write_text(calibration_text(bw.Camera(np.eye(3), pose, (9, 9))))
    rows = (" ".join(map(str, row)) for row in np.c_[BOXES[:, 5:2:-1], places, turns])
    (tmp_path / "labels/0.txt").write_text("".join(f"big cart 0 0 0 0 0 0 0 {r}\n" for r in rows))
    with pytest.raises(bw.InputError, match="kitti or kitti_untransformed"):
        bw.open_dataset(tmp_path)[0]
    (tmp_path / "labels/_classes.json").write_text(json.dumps({"format": form}), "utf-16")
    boxes = bw.open_dataset(tmp_path)[0].boxes
    assert_allclose(boxes.geometry, BOXES, atol=1e-9)
    assert boxes.names == ["big cart"] * 2


@pytest.mark.parametrize("key", ["lidar_to_camera", "camera_to_lidar", "rect"])
def test_sustechpoints_other_forms(key, tmp_path):
    (yard(tmp_path, 1) / "points").rename(tmp_path / "lidar")
    pose, parts = rigs()["pitched"], (dict(zip("xyz", BOXES[0, k:], strict=False)) for k in (0, 3))
    turn = np.eye(4)[[1, 2, 0, 3]]
    matrices = {
        "lidar_to_camera": {key: pose},
        "camera_to_lidar": {key: np.linalg.inv(pose)},
        "rect": {key: turn, "extrinsic": turn.T @ pose},
    }[key] | {"intrinsic": np.eye(3)}
    psr = {"position": next(parts), "scale": next(parts), "rotation": {"x": 0, "y": 0, "z": 0.5}}
    for name, content in {
        "calib/camera/front.json": {k: v.ravel().tolist() for k, v in matrices.items()},
        "label/0.json": {"frame": "0", "objs": [{"obj_type": "Bus", "psr": psr}]},
        "camera/front/0.png": "",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))
    Image.new("L", (4, 4)).save(tmp_path / "camera/front/0.png")
    frame = bw.open_dataset(tmp_path)[0]
    assert_allclose(frame.cameras["front"].cam_from_lidar, pose, atol=1e-12)
    assert (frame.boxes.geometry == BOXES[:1]).all()


def test_lists_slices_and_tensors_select_rightly(streets):
    boxes = bw.Boxes(torch.tensor(BOXES, requires_grad=True), [0, 1], ["a", "b"], [1, 0])
    for index in [1], [False, True], torch.tensor([False, True]), torch.tensor(1), slice(1, 9), -1:
        assert boxes[index].names == ["b"]
    assert len(boxes[[]]) == len(boxes[0][torch.tensor([False])]) == len(bw.Boxes([], [], [])) == 0
    assert_allclose(boxes.to_world(torch.eye(4)[:3]).to_frame(np.eye(4).tolist()), BOXES)
    dataset = bw.open_dataset(streets)
    for index in slice(1, None), [1, -1], np.array([False, True, True]), torch.tensor([1, 2]):
        assert dataset[index].ids == ["000007", "000008"]
    assert dataset["000007"].id == dataset[np.int8(1)].id == dataset[[1]][0].id == "000007"
    assert dataset[np.where([0, 1, 0])].ids == dataset[["000007"]].ids and "000007" in dataset
    with pytest.raises(IndexError):
        dataset[3]


@pytest.mark.parametrize(
    "call",
    [
        lambda boxes: boxes[[True]],
        lambda boxes: boxes[:, 0],
        lambda boxes: boxes[0.5],
        lambda boxes: boxes + BOXES,
        lambda boxes: boxes.to_world(np.eye(3)),
        lambda boxes: boxes.relabelled("a"),
        lambda boxes: bw.Boxes(BOXES, [0, 2], ["a", "b"]),
        lambda boxes: bw.Boxes(BOXES, [0, -1], ["a", "b"]),
        lambda boxes: bw.Boxes(BOXES, ["a", "b"], ["a", "b"]),
        lambda boxes: bw.Boxes([[1, 2], [3]], [0, 0], ["a"]),
        lambda boxes: bw.Tracker().update(BOXES, 0),
        lambda boxes: bw.Camera(np.eye(4), np.eye(4), (9, 9)),
        lambda boxes: bw.Frame("a", [1, 2, 3]),
        lambda boxes: bw.load(None),
        lambda boxes: boxes.to_world(np.eye(4) + np.eye(4, k=-3)),
        lambda boxes: bw.Frame("a", np.ones((2, 50, 4))),
    ],
)
def test_wrong_calls_get_a_message(call):
    with pytest.raises(bw.InputError):
        call(bw.Boxes(BOXES, [0, 1], ("a", "b")))


def test_loading_leaves_the_random_generators_alone(model_file):
    before = torch.get_rng_state()
    bw.load(model_file)
    assert torch.equal(before, torch.get_rng_state())


def test_a_pickled_frame_holds_nothing_of_the_other_frames(streets, drives, tmp_path):
    for root in streets, drives, yard(tmp_path, range(10_000, 10_005)):
        dataset = bw.open_dataset(root, "all")
        content = pickle.dumps(dataset[0])
        assert dataset.ids[-1].encode() not in content
        assert (pickle.loads(content).points == dataset[0].points).all()


def test_augmenting_takes_memory_for_the_points_and_not_for_each_box(rng):
    points = rng.uniform(0, 60, (100_000, 3)).astype("f4")
    geometry = np.c_[rng.uniform(0, 60, (3000, 3)), np.ones((3000, 4))]
    arguments = points, bw.Boxes(geometry, np.zeros(3000, int), ["a"]), ObjectsConfig(cut=0.5), rng
    vary_objects(*arguments)
    tracemalloc.start()
    vary_objects(*arguments)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * points.nbytes


def test_kernels_check_their_bounds_in_these_tests():
    from boxwright.ops import cpu

    with pytest.raises(IndexError):
        cpu.iou_aligned(BOXES, BOXES, False, np.empty(3)[:1])


def test_commands_run_with_nowhere_to_keep_a_cache(drives, tmp_path):
    (blocked := tmp_path / "a file").touch()
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    environment = os.environ | places | {"NUMBA_CACHE_LOCATOR_CLASSES": "UserWideCacheLocator"}
    command = [sys.executable, "-m", "boxwright", "view", drives, "--out", tmp_path / "a.html"]
    subprocess.run(command, env=environment, check=True)


def test_a_copied_frame_keeps_its_sweeps_and_an_edit_counts(drives):
    frame = bw.open_dataset(drives)[3]
    alone = frame.read_points(1)
    assert (replace(frame, boxes=None).read_points(1) == alone).all() and len(alone) < len(
        frame.points
    )
    assert len(replace(frame, points=frame.points[:5]).read_points(1)) == 5
    frame.points[:, 3] = 7
    assert (frame.read_points(fields=(*"xyz", "intensity"))[:, 3] == 7).all()
    with pytest.raises(bw.InputError, match="its points were edited"):
        frame.read_points(1)
