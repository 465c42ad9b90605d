"""One step's gradients and losses for each case. As a program, it is one of several processes."""

import sys
from pathlib import Path
from unittest.mock import patch

import torch
from support import TINY, TINY_CAMERA, TINY_MONO

from boxwright.engine.methods import batches_for, objective_for, starting_model
from boxwright.engine.ranks import ALONE, joined
from boxwright.engine.recipe import load_recipe
from boxwright.engine.splits import training_split
from boxwright.engine.step import TrainStep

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


def gradients(case, streets, drives, ranks=ALONE, *changes):
    """Of the second step, which has a memory. Dropout, noise and unsynced norms are held fixed."""
    name, own = CASES[case]
    recipe = load_recipe(name, [*own, f"train.batch_size={4 // ranks.count}", *changes])
    dataset = training_split(drives if "nuscenes" in name else streets, recipe)
    torch.manual_seed(0)
    model = starting_model(recipe, dataset, 0).train(recipe.train.sync_norms)
    batches = batches_for(recipe, dataset, 0, torch.device("cpu"), ranks)
    step = TrainStep(objective_for(model, recipe, torch.float32), recipe.train, 2, ranks)
    with (
        patch("torch.rand", lambda *shape, **_: torch.full(shape, 0.7)),
        patch("torch.rand_like", torch.zeros_like),
    ):
        for batch in map(batches.batch, (0, 1)):
            sides = ranks.greatest([side for tensor in batch for side in tensor.shape])
            terms = step.differentiate(*batches.padded(batch, sides))
    running = {key: values for key, values in model.named_buffers() if ".running_" in key}
    assert running or not recipe.train.sync_norms
    return terms, torch.cat([p.grad.ravel() for p in step.model.parameters()]), running


if __name__ == "__main__":
    streets, drives, out = map(Path, sys.argv[1:])
    with joined("cpu") as (ranks, _):
        found = {case: gradients(case, streets, drives, ranks) for case in CASES}
    torch.save(found, out / f"{ranks.own}.pt")
