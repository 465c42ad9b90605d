"""Which points lie in which boxes."""

from boxwright.ops.dispatch import Data, as_floats, empty, require_rows, run


def points_in_boxes(points: Data, boxes: Data) -> Data:
    """(N, 3+) points and (M, 7) boxes -> (M, N) booleans. A point on a face is inside."""
    points, boxes = as_floats(points, boxes)
    require_rows("points", points, 3)
    require_rows("boxes", boxes, 7)
    out = empty(points, (len(boxes), len(points)), "bool")
    run("points_in_boxes", points, boxes, out)
    return out
