import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import TESTS, assert_same_rows

import boxwright as bw

RELEASED = TESTS / "released"


def test_a_format_1_model_still_gives_its_boxes():
    recorded = np.load(RELEASED / "format-1.npz")
    boxes = bw.load(RELEASED / "format-1.safetensors", "cpu", "float32").detect(recorded["points"])
    assert boxes.names == recorded["names"].tolist() != []
    np.testing.assert_allclose(boxes.geometry, recorded["geometry"], atol=1e-3)
    np.testing.assert_allclose(boxes.scores, recorded["scores"], atol=1e-4)


@pytest.mark.parametrize("kind", ["centerpoint", "voxels", "smoke", "sparsedrive"])
def test_a_format_2_model_still_gives_its_boxes(kind):
    recorded = np.load(RELEASED / "format-2.npz")
    camera = bw.Camera(
        recorded["image_from_cam"], recorded["cam_from_lidar"], (128, 32), recorded["image"]
    )
    detector = bw.load(RELEASED / f"format-2-{kind}.safetensors", "cpu", "float32")
    boxes = detector.detect(bw.Frame("a", recorded["points"], cameras={"a": camera}))
    assert len(boxes) == len(recorded[kind]) > 5
    assert_same_rows(np.c_[boxes, boxes.scores, boxes.labels], recorded[kind], 1e-3)


def test_a_format_3_model_still_gives_its_boxes():
    recorded = np.load(RELEASED / "format-3.npz")
    detector = bw.load(RELEASED / "format-3.safetensors", "cpu", "float32")
    boxes = detector.detect(recorded["points"])
    assert detector.point_fields == ("x", "y", "z", "doppler", "intensity")
    assert len(boxes) == len(recorded["boxes"]) > 10
    assert_same_rows(np.c_[boxes, boxes.scores, boxes.labels], recorded["boxes"], 1e-3)
    assert len(detector.header.trained_on) == 4 and list(detector.header.held_out) == ["4"]


def test_detect_takes_frames_arrays_and_tensors(model_file, streets):
    detector, frame = bw.load(model_file), bw.open_dataset(streets)[0]
    boxes = detector.detect(frame)
    assert len(boxes) and (np.diff(boxes.scores) <= 0).all()
    assert boxes.classes == ("Car", "Pedestrian", "Cyclist")
    with_nan = np.vstack([frame.points, np.full((9, 4), np.nan)])
    for points in frame.points, torch.tensor(frame.points), with_nan:
        np.testing.assert_allclose(detector.detect(points).geometry, boxes.geometry, atol=1e-4)
    assert len(detector.detect(np.empty((0, 4)))) == 0
    with pytest.raises(bw.InputError, match="x, y, z, intensity"):
        detector.detect(np.ones((9, 5)))


def test_files_that_are_not_models(model_file, tmp_path):
    path, tensors = tmp_path / "other.safetensors", load_file(model_file)
    with safe_open(model_file, "pt") as file:
        metadata = file.metadata()
    writers = {
        "cut off": lambda: path.write_bytes(model_file.read_bytes()[:-9]),
        "not a model file": lambda: torch.save(tensors, path),
        "not a Boxwright model": lambda: save_file(tensors, path),
        "has format 99": lambda: save_file(
            tensors, path, {"boxwright": json.dumps({"format": 99})}
        ),
        "do not fit": lambda: save_file({"x": torch.ones(1)}, path, metadata),
    }
    for message, write in writers.items():
        write()
        with pytest.raises(bw.InputError, match=rf"other\.safetensors: .*{message}"):
            bw.load(path)
