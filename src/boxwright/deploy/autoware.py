"""The two graphs and the parameters that Autoware's `lidar_centerpoint` node loads.

The node groups the points, scatters the pillars and decodes the maps itself, and binds every
tensor by its position.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.data.io.clouds import FIELDS
from boxwright.deploy.graphs import to_onnx
from boxwright.deploy.tensorrt import require_parsable
from boxwright.detectors.model_file import model_path, read_model
from boxwright.engine.header import Header
from boxwright.engine.inference.runtimes import onnx_network
from boxwright.errors import InputError, require
from boxwright.files import replacing
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.centerpoint.network import CenterHead
from boxwright.models.layers import frozen
from boxwright.models.lidar.pillars import PillarEncoder

ENCODER, HEAD = "pts_voxel_encoder", "pts_backbone_neck_head"
PARAMETERS, REMAPPER = "ml_package.param.yaml", "detection_class_remapper.param.yaml"

_PILLARS, _SLOTS, _FEATURES, _CHANNELS = 40_000, 32, 11, 32
_MAPS = "heatmap", "reg", "height", "dim", "rot", "vel"
_LABELS = 12  # of Autoware's own, which its remapper has a row and a column for
_MIN_SCORE = 0.35  # as in Autoware's own models
_THEIR_NAMES = {"CYCLIST": "BICYCLE", "MOTORCYCLE": "MOTORBIKE"}


class _Encoder(nn.Module):
    """(pillars, 32, 11) -> (pillars, 1, 32). An empty slot is all zeros.

    The features are x, y, z, intensity from 0 to 255, age, and the offsets from the pillar's mean
    and from its centre.
    """

    def __init__(self, encoder: PillarEncoder, header: Header, lidar_height: float) -> None:
        super().__init__()
        self.layers = encoder.layers
        self.fields = len(header.point_fields)
        self.scale = torch.tensor([1, 1, 1, (header.intensity_scale or 1) / 255, *[1] * 7])
        self.shift = torch.tensor([0, 0, lidar_height, *[0] * 8])

    def forward(self, features: Tensor) -> Sequence[Tensor]:
        real = features.abs().amax(2, keepdim=True).sign()
        features = (features * self.scale - self.shift) * real
        parts = [features[..., : self.fields], features[..., 5:]]
        for layer in self.layers:
            inputs = torch.cat([*parts, real], 2).flatten(0, 1)
            values = layer(inputs).unflatten(0, features.shape[:2]).relu()
            pooled = values.amax(1, keepdim=True)
            parts = [values, pooled * real]
        return (pooled,)


class _Head(nn.Module):
    """(1, 32, rows, columns) -> heat logits, offset, z, log (w, l, h), rotation and velocity."""

    def __init__(self, model: CenterPoint, lidar_height: float) -> None:
        super().__init__()
        self.model, self.lidar_height = model, lidar_height

    def forward(self, pillars: Tensor) -> Sequence[Tensor]:
        head, coder = self.model.head, self.model.coder
        assert isinstance(head, CenterHead)
        logits, shared = head(self.model.neck(pillars))
        parts = coder.split(head.boxes.dense(shared).movedim(1, -1))
        if "axis" in parts:
            yaw = coder.yaw(parts)
            parts["heading"] = torch.cat([yaw.sin(), yaw.cos()], -1)
        length, width, height = parts["size"].unbind(-1)
        maps = (
            parts["offset"],
            parts["z"] + self.lidar_height,
            torch.stack([width, length, height], -1),
            -parts["heading"].flip(-1),  # the node's yaw is −atan2 of these, less π/2
            parts.get("velocity", 0 * parts["offset"]),
        )
        return logits, *(values.movedim(-1, 1) for values in maps)


def export_autoware(source: Path, out: Path, lidar_height: float = 0, force: bool = False) -> str:
    header, model, _ = read_model(model_path(source))
    if faults := _faults(header.recipe.model):
        raise InputError(
            f"{source}: Autoware's node needs {', '.join(faults)}. "
            "The recipe centerpoint-autoware fits it."
        )
    require(
        header.point_fields == FIELDS[: len(header.point_fields)],
        f"{source}: takes {', '.join(header.point_fields)}, but the node gives {', '.join(FIELDS)}",
    )
    assert isinstance(model, CenterPoint)
    for name in f"{ENCODER}.onnx", f"{HEAD}.onnx", PARAMETERS, REMAPPER:
        require(
            force or not (out / name).exists(), f"{out / name}: exists. Use --force to replace it."
        )
    model = frozen(model, torch.float32)
    assert isinstance(model.encoder, PillarEncoder)
    encoder = _Encoder(model.encoder, header, lidar_height)
    head = _Head(model, lidar_height)
    pillars, grid = (_PILLARS, _SLOTS, _FEATURES), (1, _CHANNELS, *model.config.pillar_grid.shape)
    files = {
        f"{ENCODER}.onnx": _checked(encoder, pillars, "input_features", ["pillar_features"]),
        f"{HEAD}.onnx": _checked(head, grid, "spatial_features", _MAPS),
    }
    nothing = {f"{side}_area_matrix": [0.0] * _LABELS**2 for side in ("min", "max")}
    for name, values in {
        PARAMETERS: _parameters(header, model.config, lidar_height),
        REMAPPER: {"allow_remapping_by_area_matrix": [0] * _LABELS**2, **nothing},
    }.items():
        files[name] = msgspec.yaml.encode({"/**": {"ros__parameters": values}})
    for name, content in files.items():
        with replacing(out / name) as scratch:
            scratch.write_bytes(content)
    for name in ENCODER, HEAD:  # the node would go on using an engine of the graph before
        (out / f"{name}.engine").unlink(missing_ok=True)
    return f"Wrote {', '.join(files)} to {out}"


def _faults(config: object) -> list[str]:
    if type(config) is not CenterPointConfig or config.encoder != "pillars":
        return ["CenterPoint on pillars"]
    needs = {
        f"{_CHANNELS} pillar channels": config.encoder_channels[-1] == _CHANNELS,
        "one group of classes": len(config.groups) == 1,
        "the head with branches": config.head == "branches",
        "no second stage or IoU score": not (
            config.second_stage.enabled or config.loss.iou_score_weight
        ),
        "no empty slots in the maximum": not config.empty_slots,
        "classes that differ in its names": len(set(_names(config))) == len(config.classes),
    }
    return [need for need, met in needs.items() if not met]


def _names(config: CenterPointConfig) -> list[str]:
    return [_THEIR_NAMES.get(name.upper(), name.upper()) for name in config.classes]


@torch.no_grad()
def _checked(part: nn.Module, shape: tuple[int, ...], taken: str, given: Sequence[str]) -> bytes:
    graph = to_onnx(part, [torch.zeros(shape)], [taken], given, fixed_shapes=True)
    require_parsable(graph)
    content = graph.SerializeToString()
    fresh = functional.relu(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    outputs = onnx_network(content, taken, torch.device("cpu"))[1].run(fresh)
    for name, ours, theirs in zip(given, part(fresh), outputs, strict=True):
        agreeing = torch.isclose(ours, theirs, 1e-3, 1e-3).double().mean()
        require(
            agreeing > 0.999, f"the exported graph's {name} differs from the model's in a trial"
        )
    return content


def _parameters(header: Header, config: CenterPointConfig, lidar_height: float) -> dict[str, Any]:
    limits = np.array(config.point_range) + [0, 0, lidar_height] * 2
    sides = np.array(config.pillar_grid.cell)
    counts = (*config.pillar_grid.shape[::-1], 1)
    # The node divides in float32 and rounds down, which can lose it the last cell.
    low, high = limits.astype(np.float32).reshape(2, 3)
    limits[3:] += 1e-3 * sides * ((high - low) / sides.astype(np.float32) < counts)
    names = _names(config)
    timed = header.point_fields[-1] == "age"
    turned = {"yaw_norm_thresholds": [0.0] * len(names)}
    return {
        "version": "v4.1",
        **{
            f"{part}_{kind}_path": f"{name}.{kind}"
            for part, name in {"encoder": ENCODER, "head": HEAD}.items()
            for kind in ("onnx", "engine")
        },
        "class_remapper_param_path": REMAPPER,
        "trt_precision": "fp16",
        "model_params": {
            "class_names": names,
            "point_feature_size": 5,
            "max_voxel_size": _PILLARS,
            "point_cloud_range": limits.round(6).tolist(),
            "voxel_size": sides.tolist(),
            "downsample_factor": config.stride,
            "encoder_in_feature_size": _FEATURES,
            "has_variance": False,
            "has_twist": config.velocity,
            "detection_score_thresholds": {
                "distance_bin_upper_limits": [10_000.0],
                "min_confidence_scores": {name: [_MIN_SCORE] for name in names},
            },
            **turned,
        },
        "post_process_params": turned,
        "densification_params": {"num_past_frames": (header.recipe.data.sweeps - 1) * timed},
    }
