"""3D object detection from raw files to official scores.

The public names load on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from boxwright import losses, ops
    from boxwright.data import Frame
    from boxwright.detectors.model_file import load
    from boxwright.engine.inference.detector import Detector
    from boxwright.errors import InputError
    from boxwright.geometry import Boxes, Camera
    from boxwright.jobs.evaluate import evaluate
    from boxwright.jobs.train import train
    from boxwright.layouts import open_dataset
    from boxwright.tracking import Tracker

__all__ = [
    "Boxes",
    "Camera",
    "Detector",
    "Frame",
    "InputError",
    "Tracker",
    "evaluate",
    "load",
    "losses",
    "open_dataset",
    "ops",
    "train",
]

_HOMES = {
    "Boxes": "geometry",
    "Camera": "geometry",
    "Detector": "engine.inference.detector",
    "Frame": "data",
    "InputError": "errors",
    "Tracker": "tracking",
    "evaluate": "jobs.evaluate",
    "load": "detectors.model_file",
    "open_dataset": "layouts",
    "train": "jobs.train",
}


def __getattr__(name: str) -> Any:
    if name in ("losses", "ops"):
        return import_module(f"boxwright.{name}")
    if name in _HOMES:
        return getattr(import_module(f"boxwright.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'boxwright' has no attribute {name!r}")
