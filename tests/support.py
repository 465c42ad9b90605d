"""Inputs and slow, plain twins that several test files share."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import shapely
import torch
from msgspec.structs import replace
from scipy.linalg import block_diag
from shapely import affinity
from torch import nn

import boxwright as bw
from boxwright.data.io.description import Description
from boxwright.data.io.scans import Scans
from boxwright.detectors.images import standardising
from boxwright.detectors.kinds import method_for
from boxwright.detectors.recipes import load_recipe
from boxwright.engine.header import FORMAT, Header
from boxwright.engine.model_file import write_model
from boxwright.geometry import rotation_z
from boxwright.models.centerpoint.config import (
    CenterPointConfig,
    DecodeConfig,
    LossConfig,
    NeckConfig,
    VoxelConfig,
)

TESTS = Path(__file__).parent

# Turns a built-in recipe into one that trains in a second.
TINY = [
    "model.pillar_size=0.8",
    "model.encoder_channels=[8]",
    "model.head_channels=8",
    "model.neck={channels=[8, 8], strides=[2, 2], depths=[0, 0], resampled_channels=8}",
    "model.decode.min_score=0.01",
    "train.epochs=2",
    "train.batch_size=2",
]
SETTINGS = [word for change in TINY for word in ("--set", change)]

# Small, but with every part: two encoder layers, three resamplings, uneven groups, velocity.
SMALL_NETWORK = CenterPointConfig(
    groups=(("a",), ("b", "c")),
    point_range=(-8.0, -12.0, -3.0, 8.0, 12.0, 3.0),
    pillar_size=0.5,
    encoder_channels=(8, 16),
    head_channels=8,
    double_angle=True,
    loss=LossConfig(box_radius=1),
    neck=NeckConfig((8, 16, 16), (2, 2, 2), (1, 1, 1), 8),
    decode=DecodeConfig(min_score=0.01, candidates=20, keep=7),
)

# The same on voxels, with every option of the loss.
SMALL_VOXELS = replace(
    SMALL_NETWORK,
    pillar_size=0.25,
    stride=8,
    voxels=VoxelConfig(0.25, (4, 6, 8, 8, 8)),
    neck=NeckConfig((8, 16), (1, 2), (1, 1), 8),
    loss=LossConfig(iou_weight=1, diou_weight=1, direction_weight=1, iou_score_weight=1),
)

# Turns either SparseDrive recipe into one that trains in a second or two.
TINY_CAMERA = [
    'model.backbone={name="resnet10t", pretrained=false}',
    "model.backbone.options={stem_width=4, channels=[8, 8, 8, 8]}",
    *("model.image_size=[96, 32]", "model.strides=[8, 16]", "model.depth_levels=2"),
    *("model.channels=16", "model.queries=24", "model.memory.size=10"),
    "model.head={layers=3, heads=2, groups=2, embedding_depth=1}",
    "model.denoising={groups=3, temporal_groups=2, labels=4}",
    "model.decode={keep=20, nms_iou=0.2, track_probability=0.001}",
    *("train.epochs=3", "train.batch_size=2"),
]
SMALL_SPARSEDRIVE = load_recipe("sparsedrive-nuscenes", TINY_CAMERA).model

# The same for SMOKE's recipes.
TINY_MONO = [
    *TINY_CAMERA[:2],
    *("model.image_size=[128, 32]", "model.strides=[4, 8, 16]", "model.head_channels=64"),
    *("model.decode.min_score=0.01", "train.epochs=2", "train.batch_size=2"),
    "train.rate_batch=2",
]
SMALL_SMOKE = load_recipe("smoke-kitti", [*TINY_MONO, "model.loss.box_radius=1"]).model


def mono_batch(rng, frames=2, slots=8):
    """The arguments of `MonoObjective`, for SMALL_SMOKE. Some boxes are out of view."""
    boxes = rng.uniform([-20, 1, -5, 1, 1, 1, -3], [20, 2, 40, 2, 2, 2, 3], (frames, slots, 7))
    arrays = (
        rng.integers(0, 255, (frames, 32, 128, 3), np.uint8),
        np.tile(standardising(), (frames, 1, 1)),
        np.tile([[18.0, 0, 16, 1], [0, 18, 4, 0], [0, 0, 1, 0]], (frames, 1, 1)),
        *(boxes, rng.integers(-1, 3, (frames, slots)), np.ones(frames, bool)),
    )
    return [torch.tensor(a).float() if a.dtype == float else torch.tensor(a) for a in arrays]


def camera_batch(rng, frames=2, cameras=3, slots=8):
    """For `MultiViewObjective` and SMALL_SPARSEDRIVE. Every frame continues a clip."""
    forwards = np.array([[48.0, -60, 0, 0], [16, 0, -60, 0], [1, 0, 0, 0]])
    turns = [block_diag(rotation_z(2 * k), 1) for k in range(cameras)]
    boxes = np.hstack([random_boxes(rng, frames * slots, 20), rng.normal(size=(frames * slots, 2))])
    labels = np.sort(rng.integers(-2, 10, (frames, slots)).clip(-1))[:, ::-1].copy()
    depths = rng.uniform(2, 70, (frames, cameras, 4, 12))
    arrays = (
        rng.integers(0, 255, (frames, cameras, 32, 96, 3), np.uint8),
        np.tile(standardising(), (frames, cameras, 1, 1)),
        np.tile(forwards @ turns, (frames, 1, 1, 1)),
        *(np.where(depths < 20, np.inf, depths), np.full((frames, cameras), 60.0)),
        *(rng.random((frames, 96)) < 0.5, rng.random((frames, 32)) < 0.5),
        *(np.tile(np.eye(4), (frames, 1, 1)), np.full(frames, 0.5)),
        *(boxes.reshape(frames, slots, 9), labels, np.tile(np.arange(slots), (frames, 1))),
    )
    return [torch.tensor(a).float() if a.dtype == float else torch.tensor(a) for a in arrays]


def unsettled(module):
    """The module with norms that are far from the identity, some of them with negative scales."""
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            for values in norm.weight, norm.bias, norm.running_mean:
                nn.init.normal_(values)
            nn.init.uniform_(norm.running_var, 0.5, 2)
    return module


def random_boxes(rng, count, spread=4.0):
    centres = rng.uniform(-1, 1, (count, 3)) * [spread, spread, 1]
    return np.column_stack([centres, rng.uniform(0.3, 6, (count, 3)), rng.uniform(-7, 7, count)])


def random_batch(rng, frames=2, points=600, slots=8):
    """A padded batch for SMALL_NETWORK, with some points and boxes out of range."""
    cloud = rng.uniform(-1, 1, (frames, points, 5)) * [9, 13, 3, 1, 1]
    cloud[0, points * 2 // 3 :] = np.nan
    boxes = np.hstack([random_boxes(rng, frames * slots, 9), rng.normal(size=(frames * slots, 2))])
    labels = torch.tensor(rng.integers(-1, 3, (frames, slots)))
    return torch.tensor(cloud).float(), torch.tensor(boxes).float().view(frames, slots, 9), labels


def polygon_iou(a, b, volume=False):
    """The IoU of two boxes by polygon clipping in float64, centred on the first."""
    a, b = np.asarray(a, float), np.asarray(b, float)

    def footprint(box):
        outline = shapely.box(-box[3] / 2, -box[4] / 2, box[3] / 2, box[4] / 2)
        turned = affinity.rotate(outline, box[6], origin=(0, 0), use_radians=True)
        return affinity.translate(turned, *(box[:2] - a[:2]))

    # Snapped to a grid, the overlay is safe on edges that coincide but for rounding.
    shared = shapely.intersection(footprint(a), footprint(b), grid_size=1e-10).area
    sizes = a[3] * a[4], b[3] * b[4]
    if volume:
        top, bottom = min(a[2] + a[5] / 2, b[2] + b[5] / 2), max(a[2] - a[5] / 2, b[2] - b[5] / 2)
        shared, sizes = shared * max(top - bottom, 0), (sizes[0] * a[5], sizes[1] * b[5])
    return shared / (sum(sizes) - shared)


def tensor(values, device, dtype=torch.float32):
    return torch.tensor(np.asarray(values), dtype=dtype, device=device)


def array(values):
    return values.detach().cpu().numpy()


class Tables:
    """A simulated nuScenes whose tables can be edited."""

    def __init__(self, root):
        self.root, self.folder = root, root / "v1.0-trainval"

    def __getitem__(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    @contextmanager
    def editing(self, name):
        yield (rows := self[name])
        (self.folder / f"{name}.json").write_text(json.dumps(rows))


def labels_as_results(root, tracks=False, split=None):
    """A submission that holds the split's labels, less those with no points."""
    dataset, results = bw.open_dataset(root, split), {}
    for frame in dataset:
        boxes = frame.boxes[~frame.boxes.unseen].to_world(frame.world_from_lidar)
        boxes = boxes.relabelled(dataset.tracked_classes if tracks else dataset.scored_classes)
        results[frame.id] = [
            {
                "sample_token": frame.id,
                "translation": box[:3].tolist(),
                "size": box[[4, 3, 5]].tolist(),
                "rotation": [np.cos(box[6] / 2), 0, 0, np.sin(box[6] / 2)],
                "velocity": boxes.velocities[i].tolist(),
            }
            | (
                {
                    "tracking_name": name,
                    "tracking_score": 0.5,
                    "tracking_id": str(boxes.track_ids[i]),
                }
                if tracks
                else {
                    "detection_name": name,
                    "detection_score": 0.5,
                    "attribute_name": boxes.attributes[i],
                }
            )
            for i, (box, name) in enumerate(zip(boxes.geometry, boxes.names, strict=True))
        ]
    return {"meta": {"use_lidar": True}, "results": results}


def assert_same_figures(ours, theirs, tolerance=1e-6):
    """Every entry of `theirs`, at any depth, is in `ours`. NaN equals NaN."""
    for key, value in theirs.items():
        if isinstance(value, dict):
            assert_same_figures(ours[key], value, tolerance)
        elif isinstance(value, float):
            np.testing.assert_allclose(ours[key], value, rtol=0, atol=tolerance, err_msg=key)
        else:
            assert ours[key] == value, key


def assert_same_rows(ours, theirs, tolerance):
    """Each of their rows is among ours. Near-equal scores may come in either order."""
    gaps = abs(np.asarray(ours) - np.asarray(theirs)[:, None]).max(2, initial=0)
    assert gaps.min(1, initial=np.inf).max(initial=0) < tolerance


def saved_model(folder, recipe, changes, fields=0):
    """A model file of seeded weights whose outputs vary from place to place."""
    recipe, names = load_recipe(recipe, changes), ("x", "y", "z", "intensity", "age")[:fields]
    torch.manual_seed(0)
    model, path = method_for(recipe, names).build(), folder / "model.safetensors"
    scale = 255 if fields == 5 else 1
    for name, weights in model.named_parameters():
        if weights.ndim > 1 and "anchors" not in name:
            weights.data += torch.randn_like(weights) / weights[0].numel() ** 0.5 / 2
    write_model(path, Header(FORMAT, recipe, recipe.model.classes, names, 0, "", "", scale), model)
    return path


def as_folder(frames, root, change=None, rng=None):
    """The frames in the folder layout. With `rng`, each is turned to a random bearing.

    `change` alters each frame's (N, 7) boxes in place before they are written.
    """
    for folder in "points", "labels":
        (root / folder).mkdir(parents=True, exist_ok=True)
    for frame in frames:
        move = np.eye(4)
        move[:3, :3] = rotation_z(rng.uniform(-np.pi, np.pi) if rng else 0)
        points, boxes = frame.points.copy(), frame.boxes.to_world(move)
        points[:, :3] = points[:, :3] @ move[:3, :3].T
        if change:
            change(boxes.geometry)
        np.save(root / f"points/{frame.id}.npy", points)
        rows = zip(boxes.geometry.round(4).tolist(), boxes.names, strict=True)
        text = "".join(f"{' '.join(map(str, box))} {name}\n" for box, name in rows)
        (root / f"labels/{frame.id}.txt").write_text(text, encoding="utf-8")
    return root


def read_cloud(path, columns=()):
    """One scan's usual fields."""
    return Scans(lambda: [path], Description(columns), path.with_name("dataset.toml")).format.read(
        path
    )


def yard(root, frames=5, names=("cart", "cart"), change=None, suffix=".bin", toml=""):
    """A folder dataset of crates on flat ground. `change(points, number)` gives what is stored."""
    for folder in "points", "labels":
        (root / folder).mkdir(parents=True, exist_ok=True)
    for number in range(frames) if isinstance(frames, int) else frames:
        rng, rows = np.random.default_rng(number), []
        parts = [
            np.c_[rng.uniform(2, 30, 900), rng.uniform(-14, 14, 900), rng.normal(-1.6, 0.01, 900)]
        ]
        for k, name in enumerate(names):
            box = np.r_[rng.uniform(9, 22), 6 * k - 9, -0.9, 3, 1.4, 1.2, rng.uniform(-3, 3)]
            parts.append(
                rng.uniform(-0.5, 0.5, (120, 3)) * box[3:6] @ rotation_z(-box[6]) + box[:3]
            )
            rows.append(f"{' '.join(map(str, box.round(4)))} {name}\n")
        points = np.vstack(parts)
        points = np.c_[points, rng.integers(256, size=len(points)) / 255]
        points = (change(points, number) if change else points).astype("f4")
        path = root / f"points/{number}{suffix}"
        points.tofile(path) if suffix == ".bin" else np.save(path, points)
        (root / f"labels/{number}.txt").write_text("".join(rows))
    if toml:
        (root / "dataset.toml").write_text(toml)
    return root


AUTO = ["--set", "train.epochs=1", "--set", "model.pillar_size=0.8"]
AUTO += ["--set", "model.decode.min_score=0.01"]


def texts_in(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def assert_near(ours, theirs, share):
    """No value is off by more than this share of the largest."""
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().max() <= share * theirs.abs().max()
