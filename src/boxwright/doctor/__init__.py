"""`boxwright doctor`: what this machine has, whether Boxwright is right on it, and how fast."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from boxwright.console import first_line
from boxwright.data import Dataset
from boxwright.doctor import kernels, steps, system
from boxwright.doctor.outcome import Outcome
from boxwright.engine.devices import named_device, pick_device
from boxwright.layouts import open_dataset
from boxwright.layouts.kitti.simulated import simulate_kitti


def examine(device: str | None = None) -> Iterator[tuple[str, Outcome]]:
    """Each check's name and outcome, as it ends. One that raises fails, and the rest go on."""
    yield from ((name, Outcome(text)) for name, text in system.versions().items())
    named_device(device or "cpu")
    gpu = _attempt(partial(system.gpu, device))
    yield "GPU", gpu
    target = torch.device("cpu") if gpu.failed else pick_device(device)
    yield "Device", system.runtime(target)
    yield "Kernels", system.kernels(target)
    for name in kernels.CASES:
        yield name, _attempt(partial(kernels.check, name, target))
    with TemporaryDirectory() as scratch:
        for name in steps.RECIPES:
            yield name, _attempt(partial(_on_streets, name, Path(scratch), target))


def _on_streets(name: str, folder: Path, device: torch.device) -> Outcome:
    return steps.check(name, _streets(folder), device)


def _streets(folder: Path) -> Dataset:
    if not any(folder.iterdir()):
        simulate_kitti(folder, train=2, val=0, seed=0)
    return open_dataset(folder, "train")


def _attempt(check: Callable[[], Outcome]) -> Outcome:
    try:
        return check()
    except Exception as error:  # whatever it is, it belongs in the report
        return Outcome(f"{type(error).__name__}: {first_line(error)}", failed=True)
