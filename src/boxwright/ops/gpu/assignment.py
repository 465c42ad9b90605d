"""Assignment by shortest augmenting paths: a program for each problem, a lane for each query."""

import triton
import triton.language as tl
from torch import Tensor

from boxwright.ops.gpu.formulas import MOST_WARPS, Value

_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _row(costs: Value, label: Value, queries: Value, lane: Value, otherwise: Value) -> Value:
    """A label's costs in float64, with `otherwise` for pairs that are ruled out."""
    row = tl.load(costs + label.to(tl.int64) * queries + lane, lane < queries, _INFINITY)
    return tl.where(tl.abs(row) < _INFINITY, row.to(tl.float64), otherwise)


@triton.jit
def _at(values: Value, lane: Value, place: Value) -> Value:
    return tl.sum(tl.where(lane == place, values, 0))


@triton.jit(do_not_specialize=["labels", "queries"])
def _assign(costs: Value, out: Value, labels: Value, queries: Value, LANES: tl.constexpr) -> None:
    problem, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    costs, out = costs + problem * labels * queries, out + problem * labels
    # A pair that is ruled out costs more than any set of real pairs. So do the spare lanes, which
    # give every label somewhere to go.
    largest, label = tl.full([LANES], 0, tl.float64), tl.full([], 0, tl.int32)
    while label < labels:
        largest = tl.maximum(largest, tl.abs(_row(costs, label, queries, lane, 0.0)))
        label += 1
    barred = 2 * (labels + 1) * tl.max(largest)
    barred = tl.where(barred > 0, barred, 1.0)

    prices, owners = tl.full([LANES], 0, tl.float64), tl.full([LANES], -1, tl.int32)
    label = tl.full([], 0, tl.int32)
    while label < labels:
        row = _row(costs, label, queries, lane, barred)
        if tl.min(row) < barred:
            distances, before = row - prices, tl.full([LANES], -1, tl.int32)
            reached = lane < 0
            least, column = tl.min(distances, 0, return_indices=True)
            owner = _at(owners, lane, column)
            while owner >= 0:
                reached |= lane == column
                onward = _row(costs, owner, queries, lane, barred) - prices
                onward += least - _at(onward, lane, column)
                shorter = (onward < distances) & ~reached
                distances = tl.where(shorter, onward, distances)
                before = tl.where(shorter, column, before)
                open_ = tl.where(reached, _INFINITY, distances)
                least, column = tl.min(open_, 0, return_indices=True)
                owner = _at(owners, lane, column)
            prices = tl.where(reached, prices + distances - least, prices)
            while column >= 0:
                earlier = _at(before, lane, column)
                mover = tl.where(earlier >= 0, _at(owners, lane, earlier), label)
                owners, column = tl.where(lane == column, mover, owners), earlier
        label += 1

    owned = (owners >= 0) & (lane < queries)
    cost = tl.load(costs + owners.to(tl.int64) * queries + lane, owned, _INFINITY)
    tl.store(out + owners, lane.to(tl.int64), owned & (tl.abs(cost) < _INFINITY))


def assign(costs: Tensor, out: Tensor) -> None:
    problems, labels, queries = costs.shape
    out.fill_(-1)
    if costs.numel():
        lanes = max(32, triton.next_power_of_2(max(labels, queries)))
        warps = min(max(lanes // 256, 1), MOST_WARPS)
        _assign[(problems,)](costs, out, labels, queries, lanes, num_warps=warps)
