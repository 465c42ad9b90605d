"""Operations on boxes and points: Numba for arrays and CPU tensors, Triton for GPU tensors.

Results come back as the kind of array that went in. Given NumPy arrays, nothing imports PyTorch.
"""

from boxwright.ops.iou import iou_3d, iou_bev
from boxwright.ops.nms import nms_circle, nms_rotated
from boxwright.ops.points import points_in_boxes

__all__ = ["iou_3d", "iou_bev", "nms_circle", "nms_rotated", "points_in_boxes"]
