"""Labels beside predictions in any dataset, and the pairs that lie near each other."""

from typing import NamedTuple

import numpy as np

from boxwright.data.listing import Listing
from boxwright.geometry import Array, Boxes
from boxwright.ops.cpu.compiling import kernel

NEAR = 3.0  # tolerances within which a prediction is a miss of that label, and not background
_FARTHEST = 4.0  # metres: the greatest distance that any score matches at


class Comparison(NamedTuple):
    """Both have the same classes, in a frame with z up and the sensor at x = y = 0."""

    truth: Listing
    found: Listing
    scored: tuple[str, ...]  # the classes whose labels should be found


class Pairs(NamedTuple):
    """Ordered by the prediction, whose rows here go by falling score."""

    found: Array
    truth: Array
    distances: Array


def tolerances(geometry: Array) -> Array:
    """How far a centre may be from each label's: a quarter of its diagonal, or at least 0.5 m."""
    return np.maximum(np.hypot(geometry[:, 3], geometry[:, 4]) / 4, 0.5)


def ranked(comparison: Comparison) -> tuple[Comparison, Pairs]:
    """With the predictions by falling score, and every pair that could overlap or match."""
    truth, found, scored = comparison
    own = found.boxes
    assert own.scores is not None
    truth = truth.where(np.argsort(truth.frames, kind="stable"))
    bare = found._replace(boxes=Boxes(own.geometry, own.labels, own.classes, own.scores))
    found = bare.where(np.argsort(-own.scores, kind="stable"))
    reach = np.maximum(NEAR * tolerances(truth.boxes.geometry), _FARTHEST)
    spans = np.searchsorted(truth.frames, np.arange(found.frames.max(initial=0) + 2))
    spans = spans[np.stack([found.frames, found.frames + 1])]
    boxes = (np.ascontiguousarray(side.boxes.geometry, np.float64) for side in (truth, found))
    return Comparison(truth, found, scored), Pairs(*_near(*boxes, *spans, reach.astype(np.float64)))


@kernel
def _near(
    truth: Array, found: Array, starts: Array, stops: Array, reach: Array
) -> tuple[Array, Array, Array]:
    rows, labels, distances = [0][:0], [0][:0], [0.0][:0]
    for i in range(len(found)):
        own = (abs(found[i, 3]) + abs(found[i, 4])) / 2
        for j in range(starts[i], stops[i]):
            x, y = found[i, 0] - truth[j, 0], found[i, 1] - truth[j, 1]
            if x * x + y * y <= (reach[j] + own) ** 2:
                rows.append(i)
                labels.append(j)
                distances.append(np.sqrt(x * x + y * y))
    return np.array(rows), np.array(labels), np.array(distances)


@kernel
def greedy(pairs: Pairs, costs: Array, predictions: int, labels: int) -> Array:
    """Each prediction's label or -1. In turn, each takes the free one of least finite cost."""
    partners = np.full(predictions, -1)
    taken = np.zeros(labels, np.bool_)
    least = np.inf
    for k, row in enumerate(pairs.found):
        if costs[k] < least and not taken[pairs.truth[k]]:
            partners[row], least = pairs.truth[k], costs[k]
        if k + 1 == len(costs) or pairs.found[k + 1] != row:
            if partners[row] >= 0:
                taken[partners[row]] = True
            least = np.inf
    return partners
