"""Seeded inputs and network shapes. docs/performance.md describes them."""

import os
from pathlib import Path

import numpy as np
import torch

import boxwright as bw
from boxwright.detectors.recipes import load_recipe
from boxwright.models.centerpoint.config import CenterPointConfig, DecodeConfig

DATA = Path(os.environ.get("BOXWRIGHT_DATA", Path(__file__).parents[2] / "shared/data"))

# nuScenes' classes: each one's share of the boxes, and its length, width and height.
CLASSES = {
    "car": (0.42, 4.6, 1.9, 1.7),
    "truck": (0.08, 6.9, 2.5, 2.8),
    "construction_vehicle": (0.01, 6.4, 2.8, 3.2),
    "bus": (0.01, 11, 2.9, 3.5),
    "trailer": (0.02, 12, 2.9, 3.9),
    "barrier": (0.13, 0.5, 2.5, 1),
    "motorcycle": (0.01, 2.1, 0.8, 1.5),
    "bicycle": (0.01, 1.7, 0.6, 1.3),
    "pedestrian": (0.21, 0.7, 0.7, 1.8),
    "traffic_cone": (0.10, 0.4, 0.4, 1.1),
}
SHARES, SIZES = np.split(np.array(list(CLASSES.values())), [1], axis=1)
GROUPS = tuple(tuple(names.tolist()) for names in np.split(list(CLASSES), [1, 3, 5, 6, 8]))

_PUBLISHED_HEAD = ["model.double_angle=false", "model.loss.box_radius=0"]
_RECIPES = "centerpoint-kitti", "centerpoint-kitti-small", "centerpoint-nuscenes"
NETWORKS = {
    "nuscenes": CenterPointConfig(groups=GROUPS, decode=DecodeConfig(candidates=500)),
    **{name: load_recipe(name).model for name in _RECIPES},
    "small": load_recipe(
        "centerpoint-kitti",
        [
            *_PUBLISHED_HEAD,
            "model.pillar_size=0.32",
            "model.encoder_channels=[32]",
            "model.head_channels=32",
            "model.neck={channels=[32, 64], strides=[2, 2], depths=[2, 3], resampled_channels=32}",
        ],
    ).model,
}


class Unavailable(Exception):
    """Something that a measurement needs is not on this machine."""


class Round:
    """Calls a function with each input in turn. Its time is reported for one input."""

    def __init__(self, function, inputs):
        self.function, self.inputs = function, inputs

    def __call__(self):
        return [self.function(given) for given in self.inputs]


def real(name):
    if not (DATA / name).exists():
        raise Unavailable(f"no {name} in BOXWRIGHT_DATA")
    return DATA / name


def boxes(rng, count=35):
    labels = rng.choice(len(CLASSES), count, p=SHARES.ravel() / SHARES.sum())
    reach, bearing = rng.uniform(3, 50, count), rng.uniform(-np.pi, np.pi, count)
    centres = reach * np.cos(bearing), reach * np.sin(bearing), rng.normal(-1, 0.3, count)
    sizes = SIZES[labels] * rng.uniform(0.9, 1.1, (count, 3))
    geometry = np.column_stack([*centres, sizes, rng.uniform(-np.pi, np.pi, count)])
    return bw.Boxes(geometry, labels, tuple(CLASSES), velocities=rng.normal(size=(count, 2)))


def jittered(rng, geometry):
    geometry = geometry.copy()
    geometry[:, :3] += rng.normal(0, 0.3, (len(geometry), 3))
    geometry[:, 3:6] *= rng.uniform(0.9, 1.1, (len(geometry), 3))
    geometry[:, 6] += rng.normal(0, 0.1, len(geometry))
    return geometry


def clustered(rng, count):
    return jittered(rng, boxes(rng, 50).geometry[rng.integers(50, size=count)])


def cloud(rng):
    """260,000 points: ten shifted, jittered copies of a real nuScenes scan."""
    path = next((real("nuscenes-frame") / "samples/LIDAR_TOP").iterdir())
    scan = np.fromfile(path, np.float32).reshape(-1, 5)
    scan = scan[(abs(scan[:, :2]) >= 1).any(1)] * [1, 1, 1, 1, 0]
    points = np.concatenate([scan + np.array([0, -0.25 * k, 0, 0, 0.05 * k]) for k in range(10)])
    points[:, :3] += rng.normal(0, 0.02, (len(points), 3))
    return rng.permutation(points)[:260_000].astype(np.float32)


def kitti_scans(rng):
    return [frame.points for frame in list(bw.open_dataset(real("kitti-more")))[2::5]]


def lyft_scans(rng):
    """Single sweeps, with an intensity and an age of 0."""
    drive = bw.open_dataset(real("lyft-drive"), "all")
    return [np.pad(drive[k].points[:, :3], ((0, 0), (0, 2))) for k in (20, 60, 100)]


def full_scan(rng):
    """120,000 points all over KITTI's range, so that they reach every cell."""
    low, high = np.split(np.array(NETWORKS["centerpoint-kitti"].point_range), 2)
    return [rng.uniform([*low, 0], [*high, 1], (120_000, 4)).astype(np.float32)]


def samples(rng, network, count):
    """(points, boxes) for each of `count` frames."""
    if network == "nuscenes":
        return [(cloud(rng), boxes(rng)) for _ in range(count)]
    frames = list(bw.open_dataset(real("kitti-small"), "val"))[1 : 1 + count]
    return [(frame.points, frame.boxes.relabelled(NETWORKS[network].classes)) for frame in frames]


def maps(rng, frames, dense):
    """A nuScenes head's logits (B, 10, 128, 128) and code maps (B, 6, 10, 128, 128)."""
    codes = rng.normal(0, 0.3, (frames, 6, 10, 128, 128))
    codes[:, :, 3:6] += np.log(SIZES[[0, 1, 3, 5, 6, 8]])[..., None, None]
    logits = rng.normal(-2.19, 0.5, (frames, 10, 128, 128))
    if not dense:
        heat, (y, x) = np.full_like(logits, 0.01), np.indices((128, 128))
        for planes in heat:
            for box in boxes(rng):
                column, row = (box.geometry[0, :2] + 51.2) // 0.8
                peak = 0.7 * np.exp(-((x - column) ** 2 + (y - row) ** 2) / 2)
                planes[box.labels[0]] = np.maximum(planes[box.labels[0]], peak)
        logits = np.log(heat / (1 - heat))
    return torch.tensor(logits).float(), torch.tensor(codes).float()
