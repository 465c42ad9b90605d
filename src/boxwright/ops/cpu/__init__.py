"""The CPU kernels, in Numba. `ops.gpu` has the same functions with the same arguments.

Each fills arrays that its caller made. They release the GIL and keep no thread pool, which would
compete with PyTorch's and is not safe to fork. Inner loops index whole arrays with unsigned
numbers, because row views and the check for negative indices keep them from being vectorised.
"""

from boxwright.ops.cpu.aggregation import aggregate, aggregate_gradient
from boxwright.ops.cpu.assignment import assign
from boxwright.ops.cpu.boxes import (
    iou_aligned,
    iou_gradients,
    iou_pairwise,
    points_in_boxes,
    suppress,
)
from boxwright.ops.cpu.convolution import convolve_sites, convolve_sites_gradient
from boxwright.ops.cpu.corners import corner_errors
from boxwright.ops.cpu.deformable import deform_columns, deform_gradient
from boxwright.ops.cpu.peaks import draw_peaks
from boxwright.ops.cpu.pillars import group_points, pool_max, pool_max_gradient
from boxwright.ops.cpu.sites import link_sites, mark_sites, rank_sites, voxel_keys, voxel_means

__all__ = [
    "aggregate",
    "aggregate_gradient",
    "assign",
    "convolve_sites",
    "convolve_sites_gradient",
    "corner_errors",
    "deform_columns",
    "deform_gradient",
    "draw_peaks",
    "group_points",
    "iou_aligned",
    "iou_gradients",
    "iou_pairwise",
    "link_sites",
    "mark_sites",
    "points_in_boxes",
    "pool_max",
    "pool_max_gradient",
    "rank_sites",
    "suppress",
    "voxel_keys",
    "voxel_means",
]
