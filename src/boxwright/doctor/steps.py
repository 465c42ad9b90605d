"""A few training steps and predictions of each detector, checked and timed."""

import time
from collections.abc import Callable
from statistics import median

import torch

from boxwright.data import Dataset
from boxwright.detectors.kinds import method_for
from boxwright.detectors.recipes import load_recipe
from boxwright.doctor.outcome import Outcome
from boxwright.engine import devices
from boxwright.engine.distributed.world import ALONE
from boxwright.engine.graphs.replay import Replayed, why_no_graphs
from boxwright.engine.inference.detector import RunOptions
from boxwright.engine.training.batches import flattened
from boxwright.engine.training.step import TrainStep

_NO_PASTING, _NO_DOWNLOAD = "augment.paste={}", "model.backbone.pretrained=false"
RECIPES = {
    "centerpoint-kitti-small": [_NO_PASTING],
    "centerpoint-kitti-voxel": [_NO_PASTING, "model.point_range=[0, -16, -3, 32, 16, 1]"],
    "smoke-kitti-small": [_NO_DOWNLOAD],
    "sparsedrive-tiny": ['model.classes=["Car", "Pedestrian", "Cyclist"]'],
}

_WARMING, _TIMED = 3, 3  # calls; a graph is captured and checked in the second


def check(name: str, dataset: Dataset, device: torch.device) -> Outcome:
    recipe = load_recipe(name, [*RECIPES[name], "train.batch_size=2"])
    fields = dataset.point_fields if "lidar" in recipe.sensors else ()
    method = method_for(recipe, fields)
    with devices.own_generator(device):
        torch.manual_seed(0)
        model = method.start(dataset, 0).to(device)
        objective = method.objective(model, devices.pick_dtype("auto", device))
        step = TrainStep(objective, recipe.train, 1000)
        batch = [
            tensor.to(device)
            for tensor in flattened(method.batches(dataset, 0, ALONE, device).batch(0))
        ]
        training = step.replayed(device)
        step_ms = _milliseconds(lambda: training(*batch)[0].cpu())
        training.release()
    detector = method.detector(model, RunOptions(device))
    frame = dataset[0]
    frame_ms = _milliseconds(lambda: detector.detect(frame))

    times = f"a step of 2 frames {step_ms:.1f} ms, a prediction {frame_ms:.1f} ms"
    if skipped := int(step.state["skipped"]):
        return Outcome(f"{times}; {skipped} steps were not finite", failed=True)
    if not devices.is_gpu(device) or why_no_graphs(device):
        return Outcome(times)
    assert isinstance(detector.run, Replayed)
    for work, replayed in {"training": training, "prediction": detector.run}.items():
        if replayed.why_eager or not replayed.replays:
            return Outcome(f"{times}; no graph in {work}: {replayed.why_eager}", failed=True)
    return Outcome(f"{times}; replays equal the eager steps")


def _milliseconds(call: Callable[[], object]) -> float:
    """The call must wait for its result."""
    times = []
    for _ in range(_WARMING + _TIMED):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * median(times[_WARMING:])
