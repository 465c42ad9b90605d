"""CenterPoint as OpenPCDet and mmdetection3d store it."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from boxwright.deploy.checkpoints.plan import Plan
from boxwright.errors import require
from boxwright.models.centerpoint.model import CenterPoint


class Names(NamedTuple):
    """Where a toolkit keeps each part."""

    points: str
    voxels: str
    blocks: str
    resamplers: str
    shared: str
    groups: str
    branches: tuple[str, ...]  # heat, offset, z, size, heading, velocity
    unit: tuple[str, str]  # a convolution and its norm, in the head
    first_conv: int  # its place in a block of the neck
    cosine_first: bool


OPENPCDET = Names(
    points="vfe.pfn_layers",
    voxels="backbone_3d",
    blocks="backbone_2d.blocks",
    resamplers="backbone_2d.deblocks",
    shared="dense_head.shared_conv",
    groups="dense_head.heads_list",
    branches=("hm", "center", "center_z", "dim", "rot", "vel"),
    unit=("0", "1"),
    first_conv=1,
    cosine_first=True,
)
MMDETECTION3D = Names(
    points="pts_voxel_encoder.pfn_layers",
    voxels="pts_middle_encoder",
    blocks="pts_backbone.blocks",
    resamplers="pts_neck.deblocks",
    shared="pts_bbox_head.shared_conv",
    groups="pts_bbox_head.task_heads",
    branches=("heatmap", "reg", "height", "dim", "rot", "vel"),
    unit=("conv", "bn"),
    first_conv=0,
    cosine_first=False,
)


def plan_centerpoint(names: Names, plan: Plan, model: CenterPoint, config_text: str) -> None:
    config = model.config
    require(
        config.head == "branches"
        and len(model.coder.widths) == 4 + config.velocity
        and not (model.coder.direction or model.second_stage)
        and (config.voxels.residual or config.encoder == "pillars"),
        "the recipe must have the published head and backbone, and no second stage",
    )
    plan.ignore("global_step")
    if config.encoder == "voxels":
        _voxels(names, plan)
    else:
        # Unless told otherwise, mmdetection3d overwrites x, y and z with their offsets.
        overwritten = "PillarFeatureNet" in config_text and not re.search(
            r"legacy\s*=\s*False", config_text
        )
        _pillars(names, plan, len(config.encoder_channels), overwritten)
    _neck(names, plan, model)
    _head(names, plan, model)


def _pillars(names: Names, plan: Plan, layers: int, overwritten: bool) -> None:
    def in_units(weight: Tensor) -> Tensor:
        if overwritten:
            raw, others, offsets = weight.split([3, weight.shape[1] - 6, 3], 1)
            weight = torch.cat([0 * raw, others, offsets + raw], 1)
        return weight * plan.ours["encoder.layers.0.units"]

    for k in range(layers):
        plan.module(f"encoder.layers.{k}", f"{names.points}.{k}")
        plan.keep(f"encoder.layers.{k}.units")
    plan.tensor("encoder.layers.0.linear.weight", f"{names.points}.0.linear.weight", make=in_units)


def _voxels(names: Names, plan: Plan) -> None:
    root, first = names.voxels, f"{names.voxels}.conv_input.0.weight"
    if names is OPENPCDET:
        entries = [f"{root}.conv{k}.0" for k in (2, 3, 4)]
        blocks = [[f"{root}.conv{k}.{b + (k > 1)}" for b in (0, 1)] for k in (1, 2, 3, 4)]
    else:
        entries = [f"{root}.encoder_layers.encoder_layer{k}.2" for k in (1, 2, 3)]
        blocks = [
            [f"{root}.encoder_layers.encoder_layer{k}.{b}" for b in (0, 1)] for k in range(1, 5)
        ]

    def by_taps(weight: Tensor) -> Tensor:
        """spconv has had three layouts, which the first layer's unequal sides tell apart."""
        sides, width = plan.theirs[first].shape, plan.ours["encoder.entries.0.weight"].shape[2]
        order = (2, 3, 1, 4, 0) if sides[0] == width else (1, 2, 0, 3, 4)
        weight = weight.permute(order).flatten(0, 2)  # their axes are z, y and x
        return weight.mT if sides[3] == width else weight

    def layer(ours: str, conv: str, norm: str) -> None:
        plan.tensor(f"{ours}.weight", f"{conv}.weight", make=by_taps)
        plan.module(f"{ours}.norm", norm)
        if f"{ours}.bias" in plan.ours:
            plan.keep(f"{ours}.bias")
            if f"{conv}.bias" in plan.theirs:
                plan.tensor(f"{ours}.bias", f"{conv}.bias")

    for k, entry in enumerate([f"{root}.conv_input", *entries, f"{root}.conv_out"]):
        layer(f"encoder.entries.{k}", f"{entry}.0", f"{entry}.1")
    for k, pair in enumerate(blocks):
        for n in range(4):
            block, half = pair[n // 2], n % 2 + 1
            layer(f"encoder.bodies.{k}.{n}", f"{block}.conv{half}", f"{block}.bn{half}")
    plan.keep("encoder.units")
    units = plan.ours["encoder.units"][:, None]
    plan.tensor("encoder.entries.0.weight", first, make=lambda weight: by_taps(weight) * units)


def _neck(names: Names, plan: Plan, model: CenterPoint) -> None:
    config = model.config
    for k, depth in enumerate(config.neck.depths):
        for n in range(depth + 1):
            place = names.first_conv + 3 * n
            plan.module(f"neck.blocks.{k}.{n}.conv", f"{names.blocks}.{k}.{place}")
            plan.module(f"neck.blocks.{k}.{n}.norm", f"{names.blocks}.{k}.{place + 1}")
        ours, theirs = f"neck.resamplers.{k}", f"{names.resamplers}.{k}"
        plan.module(f"{ours}.conv", f"{theirs}.0")
        plan.module(f"{ours}.norm", f"{theirs}.1")
        if names is OPENPCDET and plan.ours[f"{ours}.conv.weight"].shape[2] == 1:
            # Even with nothing to enlarge, theirs is a transposed convolution.
            swapped = partial(torch.transpose, dim0=0, dim1=1)
            plan.tensor(f"{ours}.conv.weight", f"{theirs}.0.weight", make=swapped)
    if config.encoder == "voxels":

        def by_height(weight: Tensor) -> Tensor:
            return (
                weight.unflatten(1, (config.voxels.channels[-1], -1)).transpose(1, 2).flatten(1, 2)
            )

        theirs = f"{names.blocks}.0.{names.first_conv}.weight"
        plan.tensor("neck.blocks.0.0.conv.weight", theirs, make=by_height)


def _head(names: Names, plan: Plan, model: CenterPoint) -> None:
    groups = range(len(model.config.groups))
    conv, norm = names.unit
    heat = [f"{names.groups}.{g}.{names.branches[0]}" for g in groups]
    kinds = names.branches[1 : 1 + len(model.coder.widths)]
    boxes = [f"{names.groups}.{g}.{kind}" for g in groups for kind in kinds]

    def joined(*tensors: Tensor) -> Tensor:
        return torch.cat(tensors)

    def by_taps(*weights: Tensor) -> Tensor:
        return torch.cat(weights).flatten(2).mT

    def units(
        weight: str, ours: str, theirs: Sequence[str], make: Callable[..., Tensor] = joined
    ) -> None:
        """Side by side. A bias before a norm moves that norm's mean."""
        plan.tensor(weight, *(f"{unit}.{conv}.weight" for unit in theirs), make=make)
        for field in "weight", "bias", "running_mean", "running_var":
            plan.tensor(f"{ours}.{field}", *(f"{u}.{norm}.{field}" for u in theirs), make=joined)
        if f"{theirs[0]}.{conv}.bias" in plan.theirs:
            pairs = (n for u in theirs for n in (f"{u}.{norm}.running_mean", f"{u}.{conv}.bias"))
            plan.tensor(
                f"{ours}.running_mean", *pairs, make=lambda *t: joined(*t[::2]) - joined(*t[1::2])
            )

    def by_group(rows: Tensor) -> Tensor:
        rows = rows.unflatten(0, (len(groups), -1)).clone()
        rows[:, 6:8] = rows[:, 6:8].flip(1) if names.cosine_first else rows[:, 6:8].clone()
        return rows

    units("head.shared.conv.weight", "head.shared.norm", [names.shared])
    units("head.heat_hidden.conv.weight", "head.heat_hidden.norm", [f"{b}.0" for b in heat])
    units("head.boxes.hidden", "head.boxes.norm", [f"{b}.0" for b in boxes], by_taps)
    for field in "weight", "bias":
        plan.tensor(f"head.heat.{field}", *(f"{b}.1.{field}" for b in heat), make=joined)
    weights, biases = ([f"{b}.1.{field}" for b in boxes] for field in ("weight", "bias"))
    gain = model.config.box_gain
    plan.tensor("head.boxes.weight", *weights, make=lambda *t: by_group(by_taps(*t)) / gain)
    plan.tensor("head.boxes.bias", *biases, make=lambda *t: by_group(joined(*t)))
