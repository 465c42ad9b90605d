import json
import shutil
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import TINY_CAMERA
from torch.testing import assert_close

import boxwright as bw
from boxwright.detectors import trainer
from boxwright.detectors.kinds import method_for
from boxwright.detectors.recipes import load_recipe
from boxwright.engine.training import loop
from boxwright.engine.training.batches import Batches
from examples import own_detr

RECIPE = "sparsedrive-nuscenes"
SETTINGS = [word for change in TINY_CAMERA for word in ("--set", change)]


def train(data, out, *changes):
    return trainer.train(load_recipe(RECIPE, [*TINY_CAMERA, *changes]), data, out, device="cpu")


@pytest.fixture(scope="module")
def model(drives, tmp_path_factory):
    train(drives, out := tmp_path_factory.mktemp("run"))
    return out / "model.safetensors"


def test_an_interrupted_run_keeps_its_memory_and_its_dropout(model, drives, tmp_path, monkeypatch):
    whole = Batches.__getitem__
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "_interval", lambda *_: -1)
        patch.setattr(Batches, "__getitem__", lambda b, step: 1 / (step - 3) and whole(b, step))
        train(drives, tmp_path)
    assert load_file(tmp_path / "checkpoint.safetensors")["optimiser.memory.valid"].all()
    train(drives, tmp_path)
    assert_close(load_file(tmp_path / "model.safetensors"), load_file(model), rtol=0, atol=0)


def test_streaming_carries_ids_and_forgets_at_a_new_scene(model, drives):
    detector, dataset, memory, found = bw.load(model), bw.open_dataset(drives), None, []
    for frame in dataset:
        boxes, memory = detector.step(frame, memory, tracks=True)
        found.append(boxes)
        assert len(set(boxes.track_ids)) == len(boxes) > 0 and boxes.quality.shape == (
            len(boxes),
            2,
        )
    shared = [len(set(a.track_ids) & set(b.track_ids)) for a, b in pairwise(found)]
    assert shared[5] == 0 and min(shared[:5]) > 0
    assert (found[6].scores == detector.step(dataset[6], tracks=True)[0].scores).all()

    _, memory = detector.step(dataset[0])
    again = [detector.step(dataset[1], memory)[0].scores for _ in "ab"]
    renamed, _ = detector.step(replace(dataset[1], scene="next"), memory)
    assert (again[0] == again[1]).all() and again[0].sum() != renamed.scores.sum()
    assert (renamed.scores == detector.detect(dataset[1]).scores).all()
    with pytest.raises(bw.InputError, match="timestamp and world_from_lidar"):
        detector.step(replace(dataset[1], world_from_lidar=None), memory)


def test_any_cameras_from_files_or_arrays(model, drives):
    detector, frame = bw.load(model), bw.open_dataset(drives)[0]
    front = frame.cameras["CAM_FRONT"]
    live = replace(front, image=np.asarray(Image.open(front.image)))
    a, b = (detector.detect(bw.Frame("now", cameras={"front": camera})) for camera in (front, live))
    assert a.scores[0] == pytest.approx(b.scores[0], rel=0.05)
    for cameras, message in [
        ({}, "frame now has no cameras"),
        ({"rear": replace(front, image=None)}, "camera rear of frame now has no image"),
        ({"rear": replace(live, size=(800, 450))}, r"is \(400, 225\), but .* \(800, 450\)"),
        ({"rear": replace(live, image=live.image / 255)}, "must be uint8"),
    ]:
        with pytest.raises(bw.InputError, match=message):
            detector.detect(bw.Frame("now", cameras=cameras))
    with pytest.raises(bw.InputError, match="not points"):
        detector.detect(frame.points)


def test_predict_needs_images_and_no_scans(model, tables, run, tmp_path):
    root, out = tables.root, tmp_path / "found.json"
    shutil.rmtree(root / "samples/LIDAR_TOP")
    run("predict", model, root, "--out", out, "--tracks")
    assert json.loads(out.read_text())["meta"]["use_camera"] and "AMOTA" in run("eval", root, out)
    assert "not a dataset" in run(
        "predict", model, root / "sweeps/LIDAR_TOP", "--out", out, status=2
    )
    image = max(root.glob("samples/CAM_BACK/*"))
    image.write_bytes(image.read_bytes()[:900])
    assert f"{image}: not a readable" in run(
        "predict", model, root, "--out", out, "--tracks", status=2
    )
    image.unlink()
    printed = run("train", RECIPE, root, "--out", tmp_path / "run", *SETTINGS, status=2)
    assert f"{image}: no such file, so camera CAM_BACK of frame" in printed


def test_it_trains_on_one_camera_in_kittis_layout(copy, tmp_path):
    assert (
        "Car/3d"
        in train(copy, tmp_path / "run", 'model.classes=["Car"]', "train.epochs=1")
        .scores()[0]
        .scalars()
    )


def test_the_backbone_starts_from_a_file_and_loads_without_it(drives, tmp_path):
    source = timm.create_model("resnet10t", stem_width=4, channels=(8, 8, 8, 8))
    save_file(source.state_dict(), path := tmp_path / "backbone.safetensors")
    changes = f"model.backbone.weights='{path}'", "train.backbone_rate=0", "train.epochs=1"
    train(drives, tmp_path / "run", *changes)
    path.unlink()
    saved = load_file(tmp_path / "run/model.safetensors")
    assert torch.equal(
        saved["backbone.stages.layer2.0.conv1.weight"], source.layer2[0].conv1.weight
    )
    assert len(bw.load(tmp_path / "run").detect(bw.open_dataset(drives)[0]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.backbone.name=resnet9000", "timm has no 'resnet9000'"),
        ("model.backbone.name=hf-hub:someone/model", "model.backbone.name"),
        ("model.backbone.options={checkpoint_path='a.pth'}", "model.backbone.options"),
        ("model.backbone.options={wings=2}", "cannot build resnet10t"),
        ("model.backbone.weights=none.pth", "none.pth: no such file"),
        ("model.backbone.pretrained=true", "could not load pretrained .*offline.*pretrained=false"),
        ("model.strides=[1, 8]", "has maps at strides"),
        ("model.image_size=[100, 32]", "multiples of every stride"),
        ("model.memory.size=24", "below model.queries"),
        ("model.loss.no_front=['fence']", "names 'fence'"),
        ("augment.paste={car=1}", "not used by sparsedrive"),
    ],
)
def test_a_wrong_recipe_is_named(change, message, drives, monkeypatch):
    def offline(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr("timm.models._builder.load_pretrained", offline)
    with pytest.raises(bw.InputError, match=message):
        method_for(load_recipe(RECIPE, [*TINY_CAMERA, change])).start(bw.open_dataset(drives), 0)


def test_the_demo_scores_detections_and_tracks(run, drives, tmp_path):
    shutil.copytree(drives, tmp_path / "data")
    printed = run("demo", "--model", "sparsedrive", "--out", tmp_path, *SETTINGS)
    assert "NDS" in printed and "AMOTA" in printed
    assert np.asarray(Image.open(tmp_path / "boxes.png")).std() > 10
    assert "another model" in run("demo", "--out", tmp_path, status=2)


def test_the_example_fits_its_boxes():
    assert own_detr.main() < 0.1
