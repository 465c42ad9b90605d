from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image
from support import TINY_CAMERA

import boxwright as bw
from boxwright.data.augment.clips import ClipsConfig, schedule
from boxwright.data.augment.images import (
    Framing,
    ImagesConfig,
    nearest_depths,
    random_colour_jitter,
    random_grid,
)
from boxwright.detectors.recipes import load_recipe
from boxwright.detectors.sparsedrive.batches import ClipBatches
from boxwright.detectors.sparsedrive.inputs import framed
from boxwright.models.sparsedrive import anchors


def spot_camera(size, spot):
    """A camera whose image is black but for a blur around the pixel `spot`."""
    x, y = np.meshgrid(*map(np.arange, size))
    blur = 255 * np.exp(-((x - spot[0]) ** 2 + (y - spot[1]) ** 2) / (2 * (size[0] / 100) ** 2))
    return bw.Camera(np.eye(3, 4), np.eye(4), size, np.dstack([blur.round().astype(np.uint8)] * 3))


@pytest.mark.parametrize("size", [(1600, 900), (401, 333), (120, 70)])
@pytest.mark.parametrize("suffix", [None, ".jpg", ".png"])
def test_images_and_matrices_move_together(size, suffix, rng, tmp_path):
    spot = 0.6 * size[0], 0.8 * size[1]
    camera, config = spot_camera(size, spot), ImagesConfig(zoom=(0.9, 1.1), mirror=0.5, roll=0.1)
    if suffix:
        Image.fromarray(camera.image).convert("L").save(path := tmp_path / f"a{suffix}", quality=98)
        camera = replace(camera, image=path)
    for _ in range(4):
        (image,), (matrix,) = framed(
            bw.Frame("a", cameras={"a": camera}), Framing((176, 64)).varied(config, rng)
        )
        light = image[..., 0].clip(8) - 8.0
        centre = [((places + 0.5) * light).sum() / light.sum() for places in np.indices((64, 176))]
        assert_allclose(centre[::-1], (matrix @ [*spot, 1, 1])[:2], atol=0.08)


def test_the_published_framing_scales_by_044_and_keeps_the_bottom():
    matrix = Framing((704, 256)).view_from_image(bw.Camera(np.eye(3, 4), np.eye(4), (1600, 900)))
    assert_allclose(matrix, [[0.44, 0, -0.28], [0, 0.44, -140.28], [0, 0, 1]], atol=1e-9)


def test_colour_changes_and_the_grid(rng):
    assert_allclose(random_colour_jitter(ImagesConfig(), rng), np.eye(3, 4), atol=1e-12)
    tints = [random_colour_jitter(ImagesConfig(saturation=0.5, hue=0.3), rng) for _ in range(9)]
    assert_allclose(np.array(tints) @ [90, 90, 90, 1], 90, atol=1e-6)
    assert np.ptp(np.array(tints) @ [200, 0, 0, 1], axis=0).min() > 10
    grids = [random_grid(ImagesConfig(grid_mask=0.7), (704, 256), rng) for _ in range(400)]
    assert np.mean([x.mean() * y.mean() for x, y in grids]) == pytest.approx(0.7 / 4, abs=0.025)


def test_depth_targets_keep_the_nearest_point_in_front():
    out = np.full((2, 2), np.inf, np.float32)
    points = np.float32([[10, 2, 2], [25, 5, 5], [-1, -1, -1], [3, 21, 3], [99, 0, 1]])
    nearest_depths(points, np.eye(3, 4), 4, out)
    assert out.tolist() == [[np.inf, 2], [3, np.inf]]


def test_slots_play_whole_clips_in_order():
    scenes = np.repeat([4, 7, 9], [10, 1, 6])
    plan = schedule(scenes, 3, 40, ClipsConfig(), seed=0)
    played = [plan[..., 0][plan[..., 1] == number].tolist() for number in range(5)]
    assert sorted(played) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10], [11, 12, 13], [14, 15, 16]]
    assert (plan[:20] == schedule(scenes, 3, 20, ClipsConfig(), seed=0)).all()
    frames, clips = schedule(scenes, 2, 400, ClipsConfig(1, skip=0.5, reverse=0.2), seed=0).T
    same = np.diff(clips) == 0
    assert set(np.diff(frames)[same].tolist()) == {-2, -1, 1, 2}
    assert not np.diff(scenes[frames])[same].any()


def test_augmented_labels_project_and_move_as_the_real_ones(drives):
    changes = "augment.mirror_y=0.5", "augment.translation=[1, 1, 1]", "data.clips.per_scene=1"
    recipe = load_recipe(
        "sparsedrive-nuscenes", [*TINY_CAMERA, *changes, "model.image_size=[400, 224]"]
    )
    batches, vivid, checked = ClipBatches(bw.open_dataset(drives), recipe, seed=0), [], 0
    for step in range(1, 9):
        *_, old_boxes, old_labels, old_objects = batches.batch(step - 1)
        images, _, matrices, *_, turn, elapsed, boxes, labels, objects = batches.batch(step)
        assert (
            elapsed.isnan().tolist()
            == (batches.plan[step] != batches.plan[step - 1])[:, 1].tolist()
        )
        old = torch.nn.functional.pad(anchors.encode(old_boxes), (0, 1))
        pairs = (old_objects[:, :, None] == objects[:, None]) & (old_labels >= 0)[..., None]
        gaps = torch.cdist(anchors.moved(old, turn, elapsed)[..., :3], boxes[..., :3])
        if len(gaps := gaps[pairs & elapsed.isfinite()[:, None, None]]):
            assert gaps.nanmedian() < 0.2
            checked += 1
        for image, matrix in zip(images[0].int(), matrices[0], strict=True):
            u, v, depth = matrix[:, :3] @ boxes[0, labels[0] >= 0, :3].T + matrix[:, 3:]
            seen = (u > 0) & (u < 400 * depth) & (v > 0) & (v < 224 * depth) & (depth < 20)
            low, high = image[(v / depth)[seen].long(), (u / depth)[seen].long()].aminmax(dim=1)
            vivid += (low < 0.7 * high).tolist()
    assert checked > 3 and np.mean(vivid) > 0.6  # some are hidden


def test_frames_with_fewer_cameras_share_a_batch(tables):
    with tables.editing("sample_data") as rows:
        rows[:] = (r for r in rows if "scene-0003__CAM_BACK" not in r["filename"])
    recipe = load_recipe("sparsedrive-nuscenes", [*TINY_CAMERA, "train.batch_size=4"])
    _, _, matrices, depths, *_ = ClipBatches(bw.open_dataset(tables.root), recipe, seed=0).batch(0)
    assert sorted(matrices.flatten(2).any(2).sum(1).tolist()) == [3, 3, 6, 6]
    assert (depths.isfinite().flatten(2).any(2) == matrices.flatten(2).any(2)).all()
