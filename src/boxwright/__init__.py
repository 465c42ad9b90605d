"""3D object detection from raw files to official scores.

The public names load on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from boxwright import losses, ops
    from boxwright.data import Frame, open_dataset
    from boxwright.engine.inference.detector import Detector
    from boxwright.detectors.model_file import load
    from boxwright.errors import InputError
    from boxwright.geometry import Boxes, Camera
    from boxwright.tracking import Tracker

__all__ = [
    "Boxes",
    "Camera",
    "Detector",
    "Frame",
    "InputError",
    "Tracker",
    "load",
    "losses",
    "open_dataset",
    "ops",
]

_HOMES = {
    "Boxes": "geometry",
    "Camera": "geometry",
    "Detector": "engine.detector",
    "Frame": "data",
    "InputError": "errors",
    "Tracker": "tracking",
    "load": "engine.model_file",
    "open_dataset": "data",
}


def __getattr__(name: str) -> Any:
    if name in ("losses", "ops"):
        return import_module(f"boxwright.{name}")
    if name in _HOMES:
        return getattr(import_module(f"boxwright.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'boxwright' has no attribute {name!r}")
