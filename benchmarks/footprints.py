"""The memory that each built-in recipe's training would take on a GPU."""

from functools import cache

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.tracing import GPU, Trace
from boxwright.detectors.centerpoint.batches import capacity_inputs
from boxwright.detectors.kinds import method_for
from boxwright.detectors.recipes import load_recipe
from boxwright.engine.devices import pick_dtype
from boxwright.engine.training.batches import point_bucket
from boxwright.engine.training.step import TrainStep
from boxwright.models.lidar.voxels import VoxelBackbone

GROWTH = 0.7, 0.8, 0.9, 1.0  # of the largest batch's points, voxels and labels
_MARGIN = 1.25  # over the points and voxels of the scans at hand, for pasting and denser scenes
_LABELS = 256  # in the fullest frame


@cache
def _scan(sweeps):
    """Ten sweeps of nuScenes, or a whole KITTI scan."""
    if sweeps:
        return torch.tensor(workloads.cloud(np.random.default_rng(0)))[None]
    path = workloads.real("kitti-small") / "training/velodyne/000000.bin"
    return torch.from_numpy(np.fromfile(path, np.float32).reshape(1, -1, 4))


def batch_shapes(recipe, scan, share):
    """A step's tensors, unfilled and on the host."""
    config, frames = recipe.model, recipe.train.process_batch
    slots = _LABELS if share == 1 else _LABELS // 2

    def empty(*shape, dtype=torch.float32):
        return torch.empty(frames, *shape, dtype=dtype)

    labels = empty(slots, dtype=torch.int64)
    if recipe.kind == "centerpoint":
        points = empty(point_bucket(int(share * _MARGIN * scan.shape[1])), scan.shape[2])
        at_once = max(rows.stop - rows.start for rows in recipe.train.passes(frames))
        needed = VoxelBackbone.rows_needed(scan, config) if config.encoder == "voxels" else []
        capacity = capacity_inputs([int(share * _MARGIN * at_once * rows) for rows in needed])
        return points, empty(slots, 9), labels, *capacity
    width, height = config.image_size
    if recipe.kind == "smoke":
        views = empty(height, width, 3, dtype=torch.uint8), empty(3, 4), empty(3, 4)
        return *views, empty(slots, 7), labels, empty(dtype=torch.bool)
    views = empty(6, height, width, 3, dtype=torch.uint8), empty(6, 3, 4), empty(6, 3, 4)
    depths = empty(6, height // config.strides[0], width // config.strides[0]), empty(6)
    masks = empty(width, dtype=torch.bool), empty(height, dtype=torch.bool)
    return *views, *depths, *masks, empty(4, 4), empty(), empty(slots, 9), labels, labels


def peak(recipe, dtype, scan, shares, steps=2):
    """The allocator's most bytes, over so many steps at each share of the largest shapes. The first
    step runs eagerly, and the second captures, replays and checks.
    """
    batches = [batch_shapes(recipe, scan, share) for share in shares]
    model = method_for(recipe, tuple("xyzit"[: scan.shape[2]])).build()
    with Trace().installed() as trace:
        objective = method_for(recipe).objective(model.to(GPU), dtype)
        step = TrainStep(objective, recipe.train, 1000).replayed(GPU)
        for batch in batches:
            for _ in range(steps):
                step(*(tensor.to(GPU) for tensor in batch))
        assert not step.why_eager, step.why_eager
    return trace.most_needed


def recipe_for(name):
    """`centerpoint-auto` is the largest that it chooses, but for very long objects."""
    largest = [
        *("model.point_range=[-51.2, -51.2, -3, 51.2, 51.2, 1]", "model.pillar_size=0.2"),
        *("model.encoder_channels=[64]", "model.head_channels=64", "train.batch_size=4"),
        "model.neck={channels=[64, 128, 128], depths=[2, 4, 3], resampled_channels=64}",
    ]
    return load_recipe(name, largest if name == "centerpoint-auto" else [])


def scan_for(name):
    return _scan(sweeps="kitti" not in name and name != "centerpoint-auto")


def card_for(name):
    """In GB."""
    return 6 if name.endswith(("small", "tiny", "auto")) else 24


def usable_gib(card):
    """A card of 24 GB has 22.5 GiB or more, of which CUDA's own context and a desktop take one."""
    return card * 22.5 / 24 - 1


def measured(name, device):
    """The GiB that PyTorch holds for one step, and at most as shapes grow, on a real GPU that is
    limited to the recipe's card. The trials in which cuDNN picks its kernels are left out.
    """
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(usable_gib(card_for(name)) * 2**30 / total, 1.0))
    recipe, scan = recipe_for(name), scan_for(name)
    model = method_for(recipe, tuple("xyzit"[: scan.shape[2]])).build().to(device)
    step = TrainStep(
        method_for(recipe).objective(model, pick_dtype("auto", device)), recipe.train, 1000
    )
    replayed = step.replayed(device)

    def held(function, batch):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        function(*batch)
        return torch.cuda.max_memory_reserved(device) / 2**30

    peaks = []
    for share in GROWTH:
        batch = [torch.zeros_like(t, device=device) for t in batch_shapes(recipe, scan, share)]
        replayed(*batch)
        peaks.append(held(replayed, batch))
    assert not replayed.why_eager, replayed.why_eager
    replayed.release()
    return held(step, batch), max(peaks)
