"""Greedy non-maximum suppression, seen from above."""

from boxwright.errors import require
from boxwright.ops.dispatch import Data, as_floats, empty, exportable, namespace, require_rows, run


def nms_rotated(boxes: Data, scores: Data, threshold: float) -> Data:
    """(N, 7) boxes and (N,) scores -> the indices kept, by falling score.

    A box is dropped if its bird's-eye IoU with a kept box is above `threshold`. Of equal scores
    the earlier box comes first. A box with a NaN score is dropped.
    """
    return _nms(boxes, scores, threshold, circle=False)


def nms_circle(boxes: Data, scores: Data, radius: float) -> Data:
    """As `nms_rotated`, but drop a box whose centre is within `radius` metres of a kept one's."""
    return _nms(boxes, scores, radius, circle=True)


@exportable
def suppress(boxes: Data, valid: Data, limits: Data, keep: int, circle: bool = False) -> Data:
    """Suppression with fixed shapes, for use inside a model: it never waits for the host.

    Takes G independent groups of K candidates, each sorted by falling score: contiguous `boxes`
    (G, K, 7+), `valid` (G, K) and each group's IoU threshold or radius, `limits` (G,).
    Returns the positions of the first `keep` survivors, (G, keep), filled out with -1.
    """
    kept = empty(boxes, (len(boxes), keep), "int64")
    run("suppress", boxes, valid, limits, circle, kept)
    return kept


def _nms(boxes: Data, scores: Data, limit: float, circle: bool) -> Data:
    boxes, scores = as_floats(boxes, scores)
    require_rows("boxes", boxes, 7)
    require(scores.shape == (len(boxes),), f"{len(boxes)} boxes need as many scores, in one row")
    require(limit >= 0, f"the {'radius' if circle else 'threshold'} must not be negative")
    xp = namespace(boxes)
    order = xp.argsort(-scores, stable=True)
    limits = xp.full((1,), limit, dtype=boxes.dtype, device=boxes.device)
    kept = suppress(boxes[order][None], ~xp.isnan(scores[order])[None], limits, len(boxes), circle)
    return order[kept[kept >= 0]]
