"""One step's gradients and losses for each case. As a program, it is one of several processes."""

import sys
from pathlib import Path
from unittest.mock import patch

import torch
from support import TINY, TINY_CAMERA, TINY_MONO

from boxwright.detectors.kinds import method_for
from boxwright.detectors.recipes import load_recipe
from boxwright.engine.distributed.world import ALONE, joined
from boxwright.engine.training.batches import flattened
from boxwright.engine.training.splits import training_split
from boxwright.engine.training.step import TrainStep
from boxwright.ops import assign

SYNCED = "train.sync_norms=true"
VOXELS = [*TINY[2:], "model.pillar_size=0.4", "model.point_range=[0, -19.2, -3, 38.4, 19.2, 1]"]
CASES = {
    "centerpoint": ("centerpoint-nuscenes", [*TINY, "data.sweeps=2", "train.sync_norms=false"]),
    "second stage": ("centerpoint-kitti-small", [*TINY, "model.second_stage.enabled=true"]),
    "smoke": ("smoke-kitti", TINY_MONO),
    "sparsedrive": ("sparsedrive-nuscenes", TINY_CAMERA),
    "synced pillars": ("centerpoint-kitti-small", [*TINY, SYNCED]),
    "synced voxels": ("centerpoint-kitti-voxel", [*VOXELS, SYNCED]),
    "synced images": ("smoke-kitti", [*TINY_MONO, SYNCED, "model.norm=batch"]),
}


def spread_out(boxes, labels):
    """Takes away each label that is near an earlier one. Under an L1 cost, two labels that want
    the same query often tie exactly, and a CPU's rounding would then choose the assignment.
    """
    for centres, own in zip(boxes[..., :2], labels, strict=True):
        for k in range(1, len(own)):
            if ((centres[:k] - centres[k]).norm(dim=1) < 30)[own[:k] >= 0].any():
                own[k] = -1


def assign_without_ties(cost):
    queries, generator = assign(cost), torch.Generator().manual_seed(0)
    for _ in range(4):
        jitter = 1e-4 * torch.randn(cost.shape, generator=generator)
        assert torch.equal(assign(cost + jitter), queries)
        assert torch.equal(assign(cost - jitter), queries)
    return queries


def gradients(case, streets, drives, world=ALONE, *changes):
    """Of the second step, which has a memory. Dropout, noise and unsynced norms are held fixed."""
    name, own = CASES[case]
    recipe = load_recipe(name, [*own, f"train.batch_size={4 // world.size}", *changes])
    dataset = training_split(drives if "nuscenes" in name else streets, recipe)
    torch.manual_seed(0)
    method = method_for(recipe, recipe.data.fields_of(dataset))
    model = method.start(dataset, 0).train(recipe.train.sync_norms)
    batches = method.batches(dataset, 0, world, torch.device("cpu"))
    step = TrainStep(method.objective(model, torch.float32), recipe.train, 2, world)
    with (
        patch("torch.rand", lambda *shape, **_: torch.full(shape, 0.7)),
        patch("torch.rand_like", torch.zeros_like),
        patch("boxwright.ops.assign", assign_without_ties),
    ):
        for batch in map(batches.batch, (0, 1)):
            if case == "sparsedrive":
                spread_out(batch.boxes, batch.labels)
            batch = flattened(batch)
            sides = world.all_reduce_max([side for tensor in batch for side in tensor.shape])
            terms = step.differentiate(*batches.padded(batch, sides))
    running = {key: values for key, values in model.named_buffers() if ".running_" in key}
    assert running or not recipe.train.sync_norms
    return terms, torch.cat([p.grad.ravel() for p in step.model.parameters()]), running


if __name__ == "__main__":
    streets, drives, out = map(Path, sys.argv[1:])
    with joined("cpu") as (world, _):
        found = {case: gradients(case, streets, drives, world) for case in CASES}
    torch.save(found, out / f"{world.rank}.pt")
