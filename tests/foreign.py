"""Checkpoints of other toolkits' networks, remade from each tensor's name and shape."""

import re
import zlib
from dataclasses import replace

import numpy as np
import torch

from boxwright.geometry import rotation_z

_POINTS = [(0, 0, 0), (1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1)]
# Factors that keep the activations near 1, and so make a tolerance of 1e-3 mean something.
_GAINS = {
    r"pfn_layers\.0\.linear|conv_input\.0": 0.05,
    r"img_backbone.*bn3\.weight": 0.25,
    r"img_neck.*weight|conv_offset|conv_regs": 0.2,
    r"layers\.10\.": 0.1,
    r"in_proj_weight|fc_after|out_proj\.weight|weights_fc": 0.5,
    r"(hm|heatmap)\.1\.weight|conv_cls\.weight": 0.6,
    r"\.(center|center_z|reg|height|dim|rot|vel)\.1\.weight": 0.3,
}


def seeded(name, shape):
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    values = rng.random(shape, np.float32) * 2 - 1
    if name.endswith("num_batches_tracked") or name == "global_step":
        return torch.zeros(shape, dtype=torch.int64)
    if name.endswith("fix_scale"):
        return 0.45 * torch.tensor(_POINTS[: shape[0]])
    if name.endswith("instance_feature"):
        values *= 0
    elif name.endswith(".anchor"):
        values = values * [40, 40, 1, 0.3, 0.3, 0.3, 1, 1, 2, 2, 0] + np.repeat(
            [0, 1, 0], [3, 3, 5]
        )
    elif len(shape) > 1:
        values *= (6 / np.prod(shape[1:])) ** 0.5
    elif name.endswith(("running_var", "weight", "scale")):
        values = 1 + 0.4 * values
    else:
        values = 0.2 * values - 3 * bool(re.search(r"(hm|heatmap)\.1\.|conv_cls\.", name))
    for pattern, gain in _GAINS.items():
        values *= gain if re.search(pattern, name) else 1
    return torch.tensor(values, dtype=torch.float32)


def weights(record):
    """A record has `names` and `shapes` padded with 0. It may hold a few small tensors itself."""
    return {
        name: torch.tensor(record[name])
        if name in record
        else seeded(name, tuple(sides[sides > 0]))
        for name, sides in zip(record["names"].tolist(), record["shapes"].astype(int), strict=True)
    }


def driven(frame, number):
    """The frame as if the vehicle had gone on for `number` half seconds, turning a little."""
    step = np.eye(4)
    step[:3, :3], step[:3, 3] = rotation_z(0.1 * number), [0.3 * number, 2.5 * number, 0]
    pose, time = frame.world_from_lidar @ step, frame.timestamp + 0.5 * number
    return replace(frame, points=None, world_from_lidar=pose, timestamp=time)
