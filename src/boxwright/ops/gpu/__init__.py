"""The GPU kernels, in Triton. `ops.cpu` has the same functions with the same arguments, but for
those of `dense` and `norms`, whose work PyTorch does elsewhere.

No launch reads a value back to the host, so all of them can be captured in a CUDA graph. Counts
that change from call to call are not specialised on, so that each kernel compiles once.
"""

from boxwright.ops.gpu.aggregation import aggregate, aggregate_gradient
from boxwright.ops.gpu.assignment import assign
from boxwright.ops.gpu.boxes import iou_aligned, iou_gradients, iou_pairwise, points_in_boxes
from boxwright.ops.gpu.convolution import convolve_sites, convolve_sites_gradient
from boxwright.ops.gpu.corners import corner_errors
from boxwright.ops.gpu.deformable import deform_columns, deform_gradient
from boxwright.ops.gpu.dense import dense
from boxwright.ops.gpu.nms import suppress
from boxwright.ops.gpu.norms import (
    scale_rows,
    scale_rows_gradient,
    standardise,
    standardise_gradient,
    sum_rows,
)
from boxwright.ops.gpu.peaks import draw_peaks
from boxwright.ops.gpu.pillars import group_points, pool_max, pool_max_gradient
from boxwright.ops.gpu.sites import link_sites, mark_sites, rank_sites, voxel_keys, voxel_means

__all__ = [
    "aggregate",
    "aggregate_gradient",
    "assign",
    "convolve_sites",
    "convolve_sites_gradient",
    "corner_errors",
    "deform_columns",
    "deform_gradient",
    "dense",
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
    "scale_rows",
    "scale_rows_gradient",
    "standardise",
    "standardise_gradient",
    "sum_rows",
    "suppress",
    "voxel_keys",
    "voxel_means",
]
