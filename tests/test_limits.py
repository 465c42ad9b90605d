"""Input past a limit is refused by name, before it is read."""

import numpy as np
import pytest
from PIL import Image
from support import TINY, read_cloud

import boxwright as bw
from boxwright import limits
from boxwright.data.io.rows import read_boxes
from boxwright.data.io.sensors import image_size
from boxwright.detectors.recipes import load_recipe
from boxwright.detectors.trainer import train
from boxwright.files import read_json
from boxwright.layouts.kitti.rows import read_labels


@pytest.mark.parametrize(
    ("name", "size", "read"),
    [
        ("a.bin", 16 * (limits.POINTS + 1), lambda path: read_cloud(path, "xyzi")),
        ("a.ply", limits.SCAN_BYTES + 1, read_cloud),
        ("a.txt", limits.TEXT_BYTES + 1, read_labels),
        ("a.toml", limits.TEXT_BYTES + 1, load_recipe),
        ("a.json", limits.JSON_BYTES + 1, lambda path: read_json(path, dict)),
    ],
)
def test_large_files(name, size, read, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(size)
    with pytest.raises(bw.InputError, match=f"{name}: has .* the limit is"):
        read(tmp_path / name)


def test_many_rows_points_and_pixels(model_file, tmp_path):
    (rows := tmp_path / "a.txt").write_text("1 1 1 1 1 1 1 car\n" * (limits.BOXES + 1))
    (cloud := tmp_path / "a.pcd").write_text("FIELDS x y z\nPOINTS 9999999999\nDATA binary\n")
    Image.new("1", (8200, 8200)).save(image := tmp_path / "a.png")
    for read, given in (
        (read_boxes, rows),
        (read_labels, rows),
        (read_cloud, cloud),
        (image_size, image),
        (bw.load(model_file).detect, np.zeros((limits.POINTS + 1, 4), np.float32)),
    ):
        with pytest.raises(bw.InputError, match="the limit is"):
            read(given)


def test_long_runs_wide_networks_and_crowded_frames(copy, tmp_path):
    for change in "train.epochs=1000000000", "model.head_channels=99999":
        with pytest.raises(bw.InputError, match=change.partition("=")[0]):
            train(load_recipe("centerpoint-kitti-small", [*TINY, change]), copy, tmp_path / "run")
    labels = copy / "training/label_2/000003.txt"
    labels.write_text("Car 0 0 0 0 0 9 9 1 1 1 0 1 9 0\n" * (limits.LABELS + 1))
    with pytest.raises(bw.InputError, match=r"000003\.txt: has 10,001 labels"):
        train(load_recipe("centerpoint-kitti-small", TINY), copy, tmp_path / "run")
