"""SparseDrive's detection branch and Sparse4D v3, which differ only in where the head lies."""

from itertools import count

import torch

from boxwright.deploy.checkpoints.plan import Plan
from boxwright.errors import require
from boxwright.models.sparsedrive.model import SparseDrive

_BRANCHES = {  # ours, and the place of each in their sequences
    "box_body": "layers",
    "box": "layers.10",
    "class_body": "cls_layers",
    "classes": "cls_layers.6",
    "quality_body": "quality_layers",
    "quality_out": "quality_layers.6",
}


def plan_sparsedrive(head: str, plan: Plan, model: SparseDrive, config_text: str) -> None:
    config = model.config
    require(not config.head.polar, "the recipe must not set model.head.polar")
    plan.ignore("head.map_head.", "head.motion_plan_head.")
    plan.module("backbone.stages", "img_backbone")
    for k in range(len(config.strides)):
        plan.module(f"pyramid.laterals.{k}", f"img_neck.lateral_convs.{k}.conv")
        plan.module(f"pyramid.outputs.{k}", f"img_neck.fpn_convs.{k}.conv")
    plan.module("depth.layers", "depth_branch.depth_layers")

    plan.tensor("head.anchors", f"{head}.instance_bank.anchor")
    blank = torch.zeros(config.queries, config.channels)
    plan.expect(f"{head}.instance_bank.instance_feature", blank)
    fixed = model.get_buffer("head.layers.0.aggregation.fixed")
    plan.expect(f"{head}.instance_bank.anchor_handler.fix_scale", fixed[:1])
    for k, part in enumerate(("pos", "size", "yaw", "vel")):
        plan.module(f"head.embedding.parts.{k}", f"{head}.anchor_encoder.{part}_fc")
    plan.module("head.widen", f"{head}.fc_before")
    plan.module("head.narrow", f"{head}.fc_after")

    steps = (f"{head}.layers.{k}" for k in count())  # theirs are one flat list
    for k in range(config.head.layers):
        ours = f"head.layers.{k}"
        if k:
            for kind, theirs in zip(("temporal", "mutual"), steps, strict=False):
                plan.module(f"{ours}.{kind}.out", f"{theirs}.attn.out_proj")
                for field in "weight", "bias":
                    plan.tensor(f"{ours}.{kind}.inputs.{field}", f"{theirs}.attn.in_proj_{field}")
            plan.module(f"{ours}.norm", next(steps))
        reads, feeds, norm, refines = (next(steps) for _ in range(4))
        plan.expect(f"{reads}.kps_generator.fix_scale", fixed)
        for part, theirs in {
            "aggregation.points": f"{reads}.kps_generator.learnable_fc",
            "aggregation.camera": f"{reads}.camera_encoder",
            "aggregation.weights": f"{reads}.weights_fc",
            "aggregation.out": f"{reads}.output_proj",
            "feed_forward.before": f"{feeds}.pre_norm",
            "feed_forward.skip": f"{feeds}.identity_fc",
            "feed_forward.body.0": f"{feeds}.layers.0.0",
            "feed_forward.body.3": f"{feeds}.layers.1",
            "feed_forward.after": norm,
            **{f"refinement.{own}": f"{refines}.{other}" for own, other in _BRANCHES.items()},
        }.items():
            plan.module(f"{ours}.{part}", theirs)
        plan.tensor(f"{ours}.refinement.gain", f"{refines}.layers.11.scale")
