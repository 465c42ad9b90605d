"""Inputs that a graph was not traced on, and the comparison of its outputs with PyTorch's."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from boxwright.data import open_dataset
from boxwright.layouts.kitti.simulated import simulate_kitti
from boxwright.engine.graphs.graph import Step
from boxwright.engine.header import Header
from boxwright.engine.methods import Model
from boxwright.errors import require
from boxwright.geometry import rotation_z
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.smoke.model import Smoke
from boxwright.models.sparsedrive.memory import Memory
from boxwright.models.sparsedrive.model import SparseDrive

# A tolerance, and the share of the rows that must meet it: a near tie may fall either way.
_STRICT, _LOOSE = (5e-4, 0.9), (0.1, 0.5)
_TABLES = (  # the outputs that share their rows
    ("boxes", "scores", "labels", "quality"),
    ("track_boxes", "track_scores", "track_labels", "track_quality"),
    ("next_memory_anchors", "next_memory_confidence", "next_memory_features"),
)


def example_inputs(header: Header, model: Model, cameras: int, seed: int) -> list[Tensor]:
    """The inputs of the model's network. Noise everywhere keeps its scores from being equal."""
    random = torch.Generator().manual_seed(seed)
    if isinstance(model, CenterPoint):
        return [_scan(model.config, len(header.point_fields), random)[None]]
    width, height = model.config.image_size
    count = 1 if isinstance(model, Smoke) else cameras
    patches = torch.rand(count, 3, height // 8, width // 8, generator=random)
    images = functional.interpolate(255 * patches, (height, width), mode="bilinear")
    images = images.permute(0, 2, 3, 1).to(torch.uint8).contiguous()
    lens = np.array(
        [[0.6 + 0.01 * seed, 0, 0.5], [0, 0.6, 0.5 * height / width], [0, 0, 1 / width]]
    )
    if isinstance(model, Smoke):
        cells = lens * width / [[model.config.strides[0]], [model.config.strides[0]], [1]]
        return [images, torch.tensor(np.c_[cells, [1, 0.1, 0]]).float()[None]]
    forwards = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]])
    turns = [width * lens @ forwards @ rotation_z(2 * np.pi * k / count) for k in range(count)]
    motion = np.eye(4)
    motion[:3, :3], motion[0, 3] = rotation_z(0.05 * seed), -2
    others = np.pad(turns, ((0, 0), (0, 0), (0, 1)), constant_values=0.1), motion, 0.5
    blank = Memory.blank(1, model.config.memory.size, model.config.channels)
    return [images[None], *(torch.tensor(np.array(v)).float()[None] for v in others), *blank]


def _scan(config: CenterPointConfig, fields: int, random: torch.Generator) -> Tensor:
    """A simulated street, with a haze of points over the whole range and a few of padding."""
    with TemporaryDirectory() as folder:
        simulate_kitti(Path(folder), 0, 1, random.initial_seed(), images=False)
        street = torch.tensor(open_dataset(folder)[0].points)
    low, high = torch.tensor(config.point_range).chunk(2)
    count = len(street) + np.prod(config.map_grid.shape).item() // 2
    points = torch.rand(count, fields, generator=random)
    points[:, 2] = (low[2] + high[2]) / 2 + 2 * points[:, 2] - 1
    points[:, :2] = low[:2] + (high - low)[:2] * points[:, :2]
    points[: len(street), :4] = street[:, :fields]
    points[:, 3:] *= torch.tensor(config.point_units(fields)[3:])
    points[-9:] = torch.nan
    return points


def trials(
    header: Header, model: Model, cameras: int, network: Step
) -> Iterator[tuple[Sequence[Tensor], Sequence[Tensor]]]:
    """Fresh inputs, each with what `network` gives. The second has the memory of the first."""
    first, second = (example_inputs(header, model, cameras, seed) for seed in (1, 2))
    outputs = network(*first)
    yield first, outputs
    if isinstance(model, SparseDrive):
        second[-len(Memory._fields) :] = outputs[-len(Memory._fields) :]
    yield second, network(*second)


def require_same(
    expected: Sequence[Tensor], found: Sequence[Tensor], names: Sequence[str], loose: bool = False
) -> None:
    """Rows may come in any order. `loose` is for half precision, in which ranks change freely."""
    ours, theirs = (dict(zip(names, outputs, strict=True)) for outputs in (expected, found))
    tolerance, least = _LOOSE if loose else _STRICT
    shown = [int((outputs["labels"] >= 0).sum()) for outputs in (ours, theirs)]
    require(
        abs(shown[0] - shown[1]) <= 1 + (1 - least) * shown[0],
        f"the exported graph finds {shown[1]} boxes in a trial where the model finds {shown[0]}",
    )
    for table in _TABLES:
        if table[0] in ours and ours[table[0]].numel():
            a, b = (
                torch.cat([torch.atleast_3d(o[n]).double() for n in table if n in o], 2)[0]
                for o in (ours, theirs)
            )
            a = a.unique(dim=0)  # a row that is not used repeats another
            gaps = torch.cdist(a, b, torch.inf).nan_to_num(torch.inf).amin(1)
            share = (gaps <= tolerance * (1 + a.abs().amax(1) / 50)).double().mean()
            require(
                share >= least,
                f"the exported graph's {table[0]} differ from the model's in a trial: "
                f"only {share:.0%} of the rows agree",
            )
