"""SMOKE as mmdetection3d stores it."""

import re

import torch
from torch import Tensor

from boxwright.deploy.checkpoints.plan import Plan
from boxwright.errors import require
from boxwright.models.smoke.model import Smoke

# KITTI's usual camera: its focal length as a share of the width, and how far its centre of
# projection lies behind the labels' frame, which is where these weights count depth from.
_FOCAL_SHARE, _SETBACK = 721.5377 / 1242, 0.002746


def plan_smoke(plan: Plan, model: Smoke, config_text: str) -> None:
    config, code = model.config, model.config.code
    require(
        config.neck == "deformable" and config.norm == "group",
        "the recipe must have the deformable neck and group norms",
    )
    require(
        code.sizes.keys() == code.depths.keys() == set(config.classes),
        "the recipe must give model.code.sizes and model.code.depths for each class, "
        "since the checkpoint does not hold them",
    )
    for name in plan.ours:
        if name.startswith("backbone."):
            theirs = re.sub(r"\.bn(\d?)\.", r".norm\1.", name.replace(".stages", "", 1))
            plan.tensor(name, theirs)
    plan.ignore("backbone.level3.project.", "backbone.level4.project.")  # never used

    merges = [
        (f"neck.rounds.{k}.{n}", f"neck.dla_up.ida_{k}", n)
        for k in range(len(config.strides) - 1)
        for n in range(k + 1)
    ] + [(f"neck.final.{n}", "neck.ida_up", n) for n in range(len(config.strides) - 2)]
    for ours, theirs, n in merges:
        plan.module(f"{ours}.up", f"{theirs}.ups.{n}")
        for unit, kind in ("before", "projs"), ("after", "nodes"):
            plan.module(f"{ours}.{unit}.0.conv", f"{theirs}.{kind}.{n}.conv")
            plan.module(f"{ours}.{unit}.0.steer", f"{theirs}.{kind}.{n}.conv.conv_offset")
            plan.module(f"{ours}.{unit}.1", f"{theirs}.{kind}.{n}.gn")

    def in_our_order(rows: Tensor) -> Tensor:
        sides = [5, 4, 3] if code.size_order == "whl" else [3, 4, 5]
        return torch.cat([rows[:3], rows[sides], rows[6:]]).squeeze()

    for ours, theirs in ("heat", "conv_cls_prev.0"), ("code", "conv_reg_prevs.0.0"):
        plan.module(f"head.{ours}_hidden.0", f"bbox_head.{theirs}.conv")
        plan.module(f"head.{ours}_hidden.1", f"bbox_head.{theirs}.gn")
    plan.module("head.heat", "bbox_head.conv_cls")
    for field in "weight", "bias":
        plan.tensor(f"head.code.{field}", f"bbox_head.conv_regs.0.{field}", make=in_our_order)

    sizes, depths = (
        torch.tensor([v[c] for c in config.classes]) for v in (code.sizes, code.depths)
    )
    focal_length = torch.tensor(_FOCAL_SHARE * config.map_shape[1])
    plan.tensor("coder.sizes", make=lambda: sizes)
    plan.tensor("coder.depths", make=lambda: depths - torch.tensor([_SETBACK, 0]))
    plan.tensor("coder.focal_length", make=lambda: focal_length)
