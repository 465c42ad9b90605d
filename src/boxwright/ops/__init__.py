"""Operations on boxes and points: Numba for arrays and CPU tensors, Triton for GPU tensors.

Results come back as the kind of array that went in. Given NumPy arrays, nothing imports PyTorch.
"""

from typing import TYPE_CHECKING, Any

from boxwright.ops.assignment import assign
from boxwright.ops.iou import iou_3d, iou_bev
from boxwright.ops.nms import nms_circle, nms_rotated
from boxwright.ops.points import points_in_boxes

if TYPE_CHECKING:
    from boxwright.ops.aggregation import Pyramid, aggregate

__all__ = [
    "Pyramid",
    "aggregate",
    "assign",
    "iou_3d",
    "iou_bev",
    "nms_circle",
    "nms_rotated",
    "points_in_boxes",
]


def __getattr__(name: str) -> Any:
    if name not in ("Pyramid", "aggregate"):
        raise AttributeError(f"module 'boxwright.ops' has no attribute {name!r}")
    from boxwright.ops import aggregation  # which needs PyTorch

    return getattr(aggregation, name)
