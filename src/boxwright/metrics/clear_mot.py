"""CLEAR MOT association: which prediction follows each label, frame after frame."""

from typing import NamedTuple

import numpy as np

from boxwright.geometry import Array
from boxwright.ops.cpu.compiling import kernel

_UNPAIRED = 1e4  # above any sum of distances, so that the number of pairs comes first


class Tracks(NamedTuple):
    """One class's boxes, ordered by frame. A track's id is used in one scene only."""

    frames: Array
    ids: Array  # from 0
    centres: Array  # (N, 2)
    scores: Array


class Pairs(NamedTuple):
    """Every label and prediction of one frame that are close enough to match, label by label."""

    starts: Array  # (labels + 1,)
    found: Array
    distances: Array


@kernel
def close_pairs(truth: Tracks, found: Tracks, limit: float) -> Pairs:
    starts = np.zeros(len(truth.frames) + 1, np.int64)
    rows = [0][:0]
    distances = [0.0][:0]
    firsts = np.searchsorted(found.frames, truth.frames)
    for i in range(len(truth.frames)):
        j = firsts[i]
        while j < len(found.frames) and found.frames[j] == truth.frames[i]:
            x = truth.centres[i, 0] - found.centres[j, 0]
            y = truth.centres[i, 1] - found.centres[j, 1]
            if np.sqrt(x * x + y * y) < limit:
                rows.append(j)
                distances.append(np.sqrt(x * x + y * y))
            j += 1
        starts[i + 1] = len(rows)
    return Pairs(starts, np.array(rows), np.array(distances))


@kernel
def associate(truth: Tracks, found: Tracks, pairs: Pairs, threshold: float) -> tuple[Array, Array]:
    """Each label's pair or -1, and whether it switches to another track there.

    Predictions scoring below `threshold` are left out. A label keeps the track that it last had
    while that is near. The others get as many partners as possible, at the least total distance.
    """
    count = len(truth.frames)
    chosen = np.full(count, -1)
    switched = np.zeros(count, np.bool_)
    followed = np.full(count, -1)
    free = found.scores >= threshold
    waiting = np.empty(count, np.int64)
    columns = np.full(len(free), -1)
    size = 0
    for i in range(count):
        options = 0
        for pair in range(pairs.starts[i], pairs.starts[i + 1]):
            j = pairs.found[pair]
            options += free[j]
            if free[j] and found.ids[j] == followed[truth.ids[i]]:
                chosen[i], free[j] = pair, False
                break
        if options and chosen[i] < 0:
            waiting[size] = i
            size += 1
        if size and (i + 1 == count or truth.frames[i + 1] != truth.frames[i]):
            _pair_up(waiting[:size], pairs, free, columns, chosen)
            for row in waiting[:size]:
                if chosen[row] >= 0:
                    track, before = found.ids[pairs.found[chosen[row]]], followed[truth.ids[row]]
                    switched[row] = before >= 0 and before != track
                    followed[truth.ids[row]] = track
            size = 0
    return chosen, switched


@kernel
def _pair_up(labels: Array, pairs: Pairs, free: Array, columns: Array, chosen: Array) -> None:
    """Set `chosen` for these labels of one frame. `columns` numbers the predictions on offer."""
    width = 0
    for i in labels:
        for j in pairs.found[pairs.starts[i] : pairs.starts[i + 1]]:
            if free[j] and columns[j] < 0:
                columns[j] = width
                width += 1
    costs = np.full((len(labels), max(width, len(labels))), _UNPAIRED)
    for row, i in enumerate(labels):
        for pair in range(pairs.starts[i], pairs.starts[i + 1]):
            if free[pairs.found[pair]]:
                costs[row, columns[pairs.found[pair]]] = pairs.distances[pair]
    owners = cheapest_assignment(costs)
    for row, i in enumerate(labels):
        for pair in range(pairs.starts[i], pairs.starts[i + 1]):
            if free[pairs.found[pair]] and owners[columns[pairs.found[pair]]] == row:
                chosen[i] = pair


@kernel
def cheapest_assignment(costs: Array) -> Array:
    """Finite (rows, columns) costs, with no fewer columns -> each column's row, or -1.

    Rows join one at a time along a shortest augmenting path. The extra last column is its start.
    """
    rows, width = costs.shape
    owners = np.full(width + 1, -1)
    row_prices = np.zeros(rows)
    prices = np.zeros(width + 1)
    for row in range(rows):
        slack = np.full(width + 1, np.inf)
        before = np.empty(width + 1, np.int64)
        reached = np.zeros(width + 1, np.bool_)
        column = width
        owners[width] = row
        while owners[column] >= 0:
            reached[column], owner, step, nearest = True, owners[column], np.inf, 0
            for j in range(width):
                if not reached[j]:
                    cost = costs[owner, j] - row_prices[owner] - prices[j]
                    if cost < slack[j]:
                        slack[j], before[j] = cost, column
                    if slack[j] < step:
                        step, nearest = slack[j], j
            for j in range(width + 1):
                if reached[j]:
                    row_prices[owners[j]] += step
                    prices[j] -= step
                else:
                    slack[j] -= step
            column = nearest
        while column != width:
            owners[column] = owners[before[column]]
            column = before[column]
    return owners[:width]
