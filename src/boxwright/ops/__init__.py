"""Operations on boxes and points: Numba for arrays and CPU tensors, Triton for GPU tensors.

Results come back as the kind of array that went in. Given NumPy arrays, nothing imports PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from boxwright.ops.assignment import assign
from boxwright.ops.iou import iou_3d, iou_bev
from boxwright.ops.nms import nms_circle, nms_rotated
from boxwright.ops.points import points_in_boxes

if TYPE_CHECKING:
    from boxwright.ops.aggregation import Pyramid, aggregate
    from boxwright.ops.convolution import sparse_conv
    from boxwright.ops.sites import Sites, Window, strided, submanifold
    from boxwright.ops.voxels import voxelize

__all__ = [
    "Pyramid",
    "Sites",
    "Window",
    "aggregate",
    "assign",
    "iou_3d",
    "iou_bev",
    "nms_circle",
    "nms_rotated",
    "points_in_boxes",
    "sparse_conv",
    "strided",
    "submanifold",
    "voxelize",
]

# These need PyTorch, so they load on first use.
_HOMES = {
    **dict.fromkeys(("Pyramid", "aggregate"), "aggregation"),
    **dict.fromkeys(("Sites", "Window", "strided", "submanifold"), "sites"),
    "sparse_conv": "convolution",
    "voxelize": "voxels",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'boxwright.ops' has no attribute {name!r}")
    return getattr(import_module(f"boxwright.ops.{_HOMES[name]}"), name)
