"""Exact IoU of rotated boxes."""

from boxwright.errors import require
from boxwright.ops.dispatch import Data, as_floats, empty, is_tensor, require_rows, run


def iou_bev(a: Data, b: Data, aligned: bool = False) -> Data:
    """Bird's-eye IoU of (N, 7) and (M, 7) boxes -> (N, M), without gradients.

    With `aligned`, row i meets only row i: (N, 7), (N, 7) -> (N,), differentiable for tensors.
    A box with a side of zero or less overlaps nothing. Columns after the seventh are ignored.
    """
    return _iou(a, b, aligned, flat=True)


def iou_3d(a: Data, b: Data, aligned: bool = False) -> Data:
    """Volume IoU, with the shapes and rules of `iou_bev`."""
    return _iou(a, b, aligned, flat=False)


def _iou(a: Data, b: Data, aligned: bool, flat: bool) -> Data:
    a, b = as_floats(a, b)
    require_rows("a", a, 7)
    require_rows("b", b, 7)
    if aligned:
        require(len(a) == len(b), f"aligned IoU needs equal counts, not {len(a)} and {len(b)}")
    if aligned and is_tensor(a):
        from boxwright.ops.iou_autograd import AlignedIoU

        return AlignedIoU.apply(a, b, flat)
    out = empty(a, (len(a),) if aligned else (len(a), len(b)))
    run("iou_aligned" if aligned else "iou_pairwise", a, b, flat, out)
    return out
