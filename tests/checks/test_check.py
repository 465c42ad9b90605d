import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import SETTINGS, as_folder

import boxwright as bw
from boxwright.checks import check
from boxwright.layouts import open_everything

SPOILT = {
    "size-order": lambda b: b[:, [0, 1, 2, 4, 3, 5, 6]],
    "z-origin": lambda b: b - b[:, 5:6] / 2 * np.eye(7)[2],
    "yaw-degrees": lambda b: b * [1, 1, 1, 1, 1, 1, 180 / np.pi],
    "yaw-sign": lambda b: b * [1, 1, 1, 1, 1, 1, -1],
    "yaw-quarter-turn": lambda b: b + np.pi / 2 * np.eye(7)[6],
}


def planted(*codes):
    def change(boxes):
        for code in codes:
            boxes[:] = SPOILT[code](boxes)

    return change


def found(root):
    return {finding.code: finding for finding in check(open_everything(root)).findings}


def faults(root):
    return {code for code, finding in found(root).items() if finding.spoils}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("codes", [(), *zip(SPOILT), ("yaw-quarter-turn", "yaw-sign", "z-origin")])
def test_each_planted_fault_is_named_and_no_other(codes, seed, real_data, tmp_path):
    dataset, rng = bw.open_dataset(real_data("kitti-small"), "all"), np.random.default_rng(seed)
    chosen = rng.choice(len(dataset), 25, replace=False) if seed else range(25)
    root = as_folder(dataset.subset(chosen), tmp_path, planted(*codes), rng)
    assert set(found(root)) - {"empty-box"} == faults(root) == set(codes)


@pytest.mark.parametrize(
    "name", ["kitti-small", "nuscenes-frame", "own/sustechpoints", "own/labelcloud"]
)
def test_real_datasets_pass(name, real_data):
    assert set(found(real_data(name))) <= {"empty-box"}


def test_the_real_swapped_box_is_pointed_at(real_data):
    (finding,) = found(real_data("own/openpcdet")).values()
    assert finding.code == "size-order" and finding.evidence.count(".txt") == 1
    assert "000001.txt, box 1" in finding.evidence


def test_a_fault_stops_training_unless_told_to_go_on(streets, run, rng, tmp_path):
    root = as_folder(bw.open_dataset(streets, "all"), tmp_path / "data", planted("yaw-sign"), rng)
    assert "Fix: Negate" in run("check", root, "--json", tmp_path / "found.json", status=1)
    findings = json.loads((tmp_path / "found.json").read_text())["findings"]
    assert [finding["code"] for finding in findings if finding["spoils"]] == ["yaw-sign"]
    command = "train", "centerpoint-kitti-small", root, "--out", tmp_path / "run", *SETTINGS
    assert "[yaw-sign]" in run(*command, status=2) and not (tmp_path / "run").exists()
    run(*command, "--no-check")
    run("check", streets)


def test_files_and_labels_that_are_wrong(streets, tmp_path):
    root = as_folder(bw.open_dataset(streets, "all"), tmp_path)
    labels, (first, second, *_) = root / "labels", bw.open_dataset(root, "all").ids
    with (labels / f"{first}.txt").open("a") as file:
        file.write("9 0 40 4 2 1 0 car\n9 0 0 4 0 1 0 Car\n")
    (labels / f"{second}.txt").rename(labels / "stray.txt")
    (root / "ImageSets").mkdir()
    for split in "train", "val":
        (root / f"ImageSets/{split}.txt").write_text(first)
    findings = check(open_everything(root)).findings
    codes = [
        "non-positive-size",
        "class-case",
        "empty-box",
        "unpaired",
        "unpaired",
        "split-overlap",
    ]
    assert [finding.code for finding in findings] == codes
    assert faults(root) == {"non-positive-size"} and f"{first}.txt, box" in findings[0].evidence
    (root / f"points/{first}.npy").write_bytes(b"cut")
    assert f"{first}.npy" in found(root)["unreadable"].evidence


def test_labels_in_another_frame_are_a_fault(streets, tmp_path):
    def shift(boxes):
        boxes[:, 0] += 500

    assert faults(as_folder(bw.open_dataset(streets, "all"), tmp_path, shift)) == {"empty-box"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda pose: pose, None),
        (np.linalg.inv, "inverted"),
        (lambda pose: pose * [[1], [1], [-1], [1]], "no rotation"),
        (lambda pose: pose * [1, 1, 1, 1000] - np.diag([0, 0, 0, 999]), "m from the LiDAR"),
        (lambda pose: pose * [-1, -1, 1, 1], "sees none"),
    ],
)
def test_calibration_that_does_not_fit(change, message, streets, tmp_path):
    frame = bw.open_dataset(streets)[0]
    root, camera = as_folder([frame], tmp_path), frame.cameras["image_2"]
    for folder in "camera/front", "calib/camera":
        (root / folder).mkdir(parents=True)
    image = shutil.copy(camera.image, root / "camera/front")
    given = {"intrinsic": camera.image_from_cam, "extrinsic": change(camera.cam_from_lidar)}
    (root / "calib/camera/front.json").write_text(
        json.dumps({k: v.tolist() for k, v in given.items()})
    )
    if message:
        assert message in found(root)["calibration"].evidence
    else:
        assert "calibration" not in found(root)
        Image.open(image).reduce(2).save(image)
        assert "resized" in found(root)["calibration"].fix
