"""`centerpoint-auto`: a recipe's settings, taken from the training frames."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from boxwright.console import note
from boxwright.data import Dataset
from boxwright.data.listing import class_names
from boxwright.data.selection import DataConfig
from boxwright.detectors.recipes import as_changes, changed_tree, load_recipe
from boxwright.engine.recipe import Recipe
from boxwright.errors import require
from boxwright.geometry import Array
from boxwright.geometry.boxes import class_key
from boxwright.layouts import open_dataset
from boxwright.models.centerpoint.config import CenterPointConfig

AUTO = "centerpoint-auto"

_MOST_PILLARS = 512**2
_GROUP_SPAN = 6  # the ratio of sizes that one group holds
_SAMPLES = 10_800  # in a run, but for very small or large datasets
_LAYERS = "stride", "encoder_channels", "head", "head_channels"
_PLENTY = 1000  # frames, from which a wider network pays


def auto_recipe(
    data: Path, changes: Sequence[str] = (), network: CenterPointConfig | None = None
) -> tuple[Recipe[Any], list[str]]:
    """The recipe, and what was chosen. The choices allow for `changes`, which override them, and
    have the layers of any trained `network` that the run starts from.
    """
    given = changed_tree(changes)
    reading, model = given.get("data", {}), given.get("model", {})
    dataset = open_dataset(data, reading.get("train_split", "train"))
    require(len(dataset), f"{data}: split {dataset.split!r} has no frames")
    dataset = dataset.trainable()
    dataset = dataset.present("lidar") or dataset
    sample = dataset.sample(2000)
    frames = [boxes[boxes.learnable] for boxes in map(sample.boxes, range(len(sample)))]
    aliases = reading.get("aliases", {})
    is_table = isinstance(aliases, dict) and all(isinstance(name, str) for name in aliases.values())
    require(is_table, "data.aliases maps names to classes")
    scored = dataset.scored_classes
    fields = reading.get("point_fields") or DataConfig().fields_of(dataset)
    require(isinstance(fields, list | tuple), "data.point_fields is a list of names")
    fields = [str(name).casefold() for name in fields]
    targets = {class_key(name): name for name in aliases.values()}
    names = class_names([boxes.renamed(aliases) for boxes in frames])
    found = [
        targets.get(class_key(n), n)
        for n in names
        if n in (scored or [n]) or class_key(n) in targets
    ]
    own = load_recipe(AUTO, [c for c in changes if c.startswith("model.groups")]).model.classes
    classes = own if "groups" in model else found
    frames = [boxes.relabelled(classes, aliases) for boxes in frames]
    require(any(frames), f"{data}: the training frames have no labels to learn from")
    geometry, labels = (
        np.concatenate([getattr(b, k) for b in frames]) for k in ("geometry", "labels")
    )
    counts = dict(zip(classes, np.bincount(labels, minlength=len(classes)).tolist(), strict=True))
    sizes = {
        n: np.median(geometry[labels == k, 3:6], 0) for k, n in enumerate(classes) if counts[n]
    }

    low, high = _extent(dataset, geometry)
    common = [size for name, size in sizes.items() if counts[name] >= 0.01 * len(labels)]
    # A large object needs about 20 pillars along it, and a small one 3 across.
    wanted = min(
        max(size[:2].max() / 20, min(size[:2].min() / 3, 0.2)) for size in common or sizes.values()
    )
    wanted = network.pillar_size if network and 0.5 <= network.pillar_size / wanted <= 2 else wanted
    affordable = math.sqrt(np.prod((high - low)[:2]) / _MOST_PILLARS)
    side = model.get("pillar_size", float(f"{max(wanted, affordable):.2g}"))
    require(isinstance(side, int | float) and side > 0, "model.pillar_size must be above 0")
    # Two blocks see about 60 pillars, and each further one doubles that.
    longest = max(size[:2].max() for size in common or sizes.values())
    blocks = 2 + int(np.clip(math.ceil(math.log2(1.5 * longest / side / 60)), 0, 4))
    step = side * (
        math.lcm(math.prod(network.neck.strides), network.stride) if network else 2**blocks
    )
    low[:2], high[:2] = np.floor(low[:2] / step) * step, np.ceil(high[:2] / step) * step

    width = 32 if len(dataset) < _PLENTY else 64
    moving = [b.velocities for b in frames if b.velocities is not None]
    epochs = int(np.clip(_SAMPLES / len(dataset), 20, 500))
    chosen: dict[str, Any] = {
        "model.groups": _groups(sizes),
        "model.point_range": np.r_[low, high].round(6).tolist(),
        "model.pillar_size": side,
        "model.field_units": [usual_size(dataset, name) for name in fields[3:]],
        "model.velocity": any(np.isfinite(values).any() for values in moving),
        "model.encoder_channels": [width],
        "model.head_channels": width,
        "model.neck.channels": [width] + [2 * width] * (blocks - 1),
        "model.neck.strides": [2] * blocks,
        "model.neck.depths": [2, 4] + [3] * (blocks - 2),
        "model.neck.resampled_channels": width,
        "model.decode.keep": int(np.clip(2 * max(map(len, frames)), 100, 500)),
        "augment.mirror_x": 0.5 * bool(low[0] == -high[0]),
        "augment.mirror_y": 0.5 * bool(low[1] == -high[1]),
        "augment.translation": [side, side, round(0.15 * float(np.median(geometry[:, 5])), 2)],
        "augment.paste": {n: int(np.clip(3.5 * counts[n] / len(frames), 3, 15)) for n in sizes},
        "train.batch_size": width // 16,
        "train.epochs": epochs,
        "train.validate_every": epochs // 4,
    }
    if network:
        layers = msgspec.to_builtins(network)
        chosen |= {f"model.{key}": layers[key] for key in _LAYERS}
        chosen |= {f"model.neck.{key}": value for key, value in layers["neck"].items()}
    overridden = {change.partition("=")[0].strip() for change in changes}
    lines = as_changes({key: value for key, value in chosen.items() if key not in overridden})
    return load_recipe(AUTO, [*lines, *changes]), lines


def usual_size(dataset: Dataset, field: str) -> float:
    """The usual size of a point field."""
    if field == "intensity":
        return dataset.scans.format.intensity_scale or 1.0
    if field == "age":
        return 0.25
    scans = (frame.read_points(1, fields=(*"xyz", field)) for frame in dataset.sample(8))
    sizes = abs(np.concatenate([[0], *(points[:, 3] for points in scans)]))
    return float(f"{np.quantile(sizes, 0.99):.2g}") or 1.0


def _extent(dataset: Dataset, boxes: Array) -> tuple[Array, Array]:
    """The corners of the space that the scans cover, as far out and as high as the labels go."""
    halves = np.hypot(boxes[:, 3], boxes[:, 4]) / 2
    reach = np.quantile(np.hypot(boxes[:, 0], boxes[:, 1]) + halves, 0.99, method="higher")
    points = np.concatenate([frame.read_points(1)[::7, :2] for frame in dataset.sample(16)])
    places = [points[np.hypot(*points.T) < reach], boxes[np.hypot(*boxes[:, :2].T) < reach, :2]]
    # Few labels say little about where the next will be.
    margin = 1 + 0.5 / math.sqrt(len(boxes))
    bounds = [np.quantile(values, [0.001, 0.999], axis=0) for values in places if len(values)]
    low, high = margin * np.min(bounds, axis=(0, 1)), margin * np.max(bounds, axis=(0, 1))
    low, high = np.minimum(low, high - 2 * halves.max()), np.maximum(high, low + 2 * halves.max())
    around = np.minimum(-low, high) > 0.3 * np.maximum(-low, high)
    sides = np.maximum(-low, high)
    low, high = np.where(around, -sides, low), np.where(around, sides, high)
    margin = np.median(boxes[:, 5]) / 2
    bottom = np.quantile(boxes[:, 2] - boxes[:, 5] / 2, 0.005) - margin
    top = np.quantile(boxes[:, 2] + boxes[:, 5] / 2, 0.995) + margin
    return np.append(low, math.floor(10 * bottom) / 10), np.append(high, math.ceil(10 * top) / 10)


def _groups(sizes: dict[str, Array]) -> list[list[str]]:
    """Classes of like size share a group, so that a large box never suppresses a small one."""
    groups = list[list[str]]()
    largest = math.inf
    for name in sorted(sizes, key=lambda name: -np.hypot(*sizes[name][:2])):
        if (diagonal := np.hypot(*sizes[name][:2])) * _GROUP_SPAN < largest:
            groups = [*groups, []]
            largest = diagonal
        groups[-1].append(name)
    return groups


def chosen_recipe(
    name: str | Path,
    changes: Sequence[str],
    data: Path | None,
    network: CenterPointConfig | None = None,
) -> Recipe[Any]:
    """`load_recipe`, but `centerpoint-auto` is filled in from the dataset."""
    if name == AUTO and data:
        recipe, choices = auto_recipe(data, changes, network)
        note("\n  ".join([f"Chosen from {data}:", *choices]))
        return recipe
    if name == AUTO:
        note("This is only its base. With --data, the classes, range and sizes are filled in.")
    return load_recipe(name, changes)
