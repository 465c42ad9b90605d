import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from support import TINY_MONO

import boxwright as bw
from boxwright.detectors.model_file import read_model
from boxwright.detectors.recipes import load_recipe
from boxwright.detectors.smoke.batches import MonoBatches
from boxwright.detectors.smoke.inputs import view_from_image
from boxwright.detectors.trainer import train
from boxwright.layouts.kitti.rows import read_results
from boxwright.models.smoke.coder import project

RECIPE = "smoke-kitti"
SETTINGS = [word for change in TINY_MONO for word in ("--set", change)]
IMAGE, CALIBRATION = "training/image_2/000007.jpg", "training/calib/000007.txt"


@pytest.fixture(scope="module")
def model(streets, tmp_path_factory):
    train(
        load_recipe(RECIPE, TINY_MONO), streets, out := tmp_path_factory.mktemp("run"), device="cpu"
    )
    return out


def test_mirror_shift_and_scale_keep_boxes_on_their_objects(streets):
    changes = "model.image_size=[640, 192]", "augment.images.chance=0.7", "train.batch_size=24"
    batches = MonoBatches(
        bw.open_dataset(streets, "train"), load_recipe(RECIPE, [*TINY_MONO, *changes]), 0
    )
    images, _, grids, boxes, labels, taught = batches.batch(0)
    middles = boxes[..., :3] - boxes[..., 4:5] * torch.tensor([0, 0.5, 0])
    u, v = (4 * project(middles, grids[:, None])).round().long().unbind(-1)
    near = (labels == 0) & (boxes[..., 2] < 25) & (u >= 0) & (u < 640) & (v >= 0) & (v < 192)
    low, high = images[near.nonzero()[:, 0], v[near], u[near]].float().aminmax(dim=1)
    assert near.sum() > 30 and (low < 0.8 * high).float().mean() > 0.9
    assert (
        taught == torch.isclose(grids[:, 1, 1], torch.tensor(720 * 160 / 1242))
    ).all() and 0 < taught.sum() < 24
    assert len(set(grids[taught, 0, 3].sign().tolist())) == 2


def test_a_tall_image_keeps_its_horizon_in_view():
    config = load_recipe(RECIPE).model
    camera = bw.Camera(
        np.array([[1266.0, 0, 816, 0], [0, 1266, 600, 0], [0, 0, 1, 0]]), np.eye(4), (1600, 900)
    )
    assert (view_from_image(camera, config) @ [800, 600, 1])[:2] == pytest.approx([640, 0.46 * 384])


def test_one_image_gives_the_datasets_rows_and_a_picture(model, streets, run, tmp_path):
    run("predict", model, streets, "--out", tmp_path / "all")
    run("predict", model, streets / IMAGE, "--out", tmp_path / "one")
    rows = read_results(tmp_path / "all/000007.txt")
    assert rows.types and (tmp_path / "one/000007.txt").read_text() == rows.text()
    assert np.asarray(Image.open(tmp_path / "one/000007-boxes.png")).std() > 10

    own, image = tmp_path / "camera.txt", tmp_path / "photo.png"
    own.write_text((streets / CALIBRATION).read_text().splitlines()[2])
    Image.open(streets / IMAGE).convert("RGBA").save(image)
    run("predict", model, image, "--calibration", own, "--out", tmp_path / "result.png")
    Image.open(streets / IMAGE).save(opaque := tmp_path / "opaque.png")
    run("predict", model, opaque, "--calibration", own, "--out", tmp_path / "rgb.png")
    assert (tmp_path / "result.txt").read_text() == (tmp_path / "rgb.txt").read_text() != ""
    # A JPEG is shrunk as it is decoded, so only the same file gives the same scores.
    run("predict", model, streets / IMAGE, "--calibration", own, "--out", tmp_path / "p2.png")
    assert read_results(tmp_path / "p2.txt").values[0, -1] == rows.values[0, -1]
    before = image.read_bytes(), own.read_bytes()
    for out, message in (image, "the image itself"), (own, "--force"):
        assert message in run("predict", model, image, "--calibration", own, "--out", out, status=2)
    assert "--calibration" in run("predict", model, image, "--out", tmp_path / "x", status=2)
    assert before == (image.read_bytes(), own.read_bytes())


def test_a_larger_or_grey_image_is_read_and_a_mismatched_one_refused(model, streets, tmp_path):
    detector, frame = bw.load(model, precision="float32"), bw.open_dataset(streets)[1]
    camera, grey = frame.cameras["image_2"], Image.open(streets / IMAGE).convert("L")

    def framed(image, zoom=1):
        image.save(path := tmp_path / "image.png")
        matrix = np.array([[zoom, 0, (zoom - 1) / 2], [0, zoom, (zoom - 1) / 2], [0, 0, 1]])
        seen = replace(
            camera, image=path, size=image.size, image_from_cam=matrix @ camera.image_from_cam
        )
        return bw.Frame("a", cameras={"any": seen})

    def detect(image):
        return detector.detect(framed(image))

    plain = detect(grey.convert("RGB"))
    assert (detect(grey).geometry == plain.geometry).all() and len(plain)
    pixels, grid = detector.inputs(framed(grey))
    larger = detector.inputs(framed(grey.convert("LA").resize((2484, 750), Image.NEAREST), zoom=2))
    assert abs(larger[0] - pixels.astype(int)).mean() < 3
    assert_allclose(larger[1], grid, atol=0.01)
    with pytest.raises(bw.InputError, match="scale the calibration"):
        detect(grey.resize((621, 187)))
    with pytest.raises(bw.InputError, match="over 8 bits"):
        detect(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))


def test_frames_without_an_image_or_scans(model, copy, run, tmp_path):
    shutil.rmtree(copy / "training/velodyne")
    for name in IMAGE, "training/image_2/000001.jpg":
        (copy / name).unlink()
    printed = run("train", RECIPE, copy, "--out", tmp_path / "run", *SETTINGS)
    assert "2 of 9 frames are left out" in printed and "000001, 000007" in printed
    out = "--out", tmp_path / "results"
    assert "frame 000007 has no image" in run("predict", model, copy, *out, status=2)
    assert "2 frames" in run("predict", model, copy, *out, "--partial")
    (copy / "training/calib/000008.txt").unlink()
    assert "000008.txt: the frame's calibration" in run(
        "predict", model, copy, *out, "--partial", status=2
    )


def test_priors_come_from_the_training_split_and_stay_in_the_file(model, streets):
    cars = [f.boxes.relabelled(["Car"]).geometry for f in bw.open_dataset(streets, "train")]
    coder = read_model(model / "model.safetensors")[1].coder
    assert_allclose(coder.sizes[0], np.concatenate(cars)[:, [3, 5, 4]].mean(0), rtol=0.02)
    assert coder.focal_length == pytest.approx(720 * 32 / 1242)


def test_it_trains_and_tracks_on_one_of_nuscenes_cameras(drives, run, tmp_path):
    settings = *SETTINGS, "--set", 'model.classes=["car"]'
    assert "no camera 'image_2'" in run(
        "train", RECIPE, drives, "--out", tmp_path, *settings, status=2
    )
    run("train", RECIPE, drives, "--out", tmp_path, *settings, "--set", "model.camera=CAM_FRONT")
    run("predict", tmp_path, drives, "--out", tmp_path / "tracks.json", "--tracks")
    assert "AMOTA" in run("eval", drives, tmp_path / "tracks.json")


def test_the_demo_scores_at_both_overlaps(run, streets, tmp_path):
    shutil.copytree(streets, tmp_path / "data")
    printed = run("demo", "--model", "smoke", "--out", tmp_path, *SETTINGS)
    assert "IoU Car 0.5" in printed and (tmp_path / "boxes.png").is_file()
    assert "another model" in run("demo", "--out", tmp_path, status=2)
