"""Assignment by shortest augmenting paths: a program for each problem, a lane for each query."""

import triton
import triton.language as tl
from torch import Tensor

from boxwright.ops.gpu.formulas import MOST_WARPS, Value

_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _load(costs: Value, label: Value, labels: Value, queries: Value, lane: Value) -> Value:
    exists = (label < labels) & (lane < queries)
    return tl.load(costs + label.to(tl.int64) * queries + lane, exists, _INFINITY)


@triton.jit
def _widened(row: Value, barred: Value) -> Value:
    """Costs in float64, with `barred` for pairs that are ruled out."""
    return tl.where(tl.abs(row) < _INFINITY, row.to(tl.float64), barred)


@triton.jit
def _at(values: Value, lane: Value, place: Value) -> Value:
    return tl.sum(tl.where(lane == place, values, 0))


@triton.jit
def _nearest(distances: Value, owners: Value, lane: Value) -> Value:
    """The least distance, its lane and that lane's owner. Of equals, a free lane comes first."""
    least = tl.min(distances)
    both = tl.min(tl.where(distances == least, (owners + 1) << 15 | lane, 1 << 30))
    return least, both & 0x7FFF, (both >> 15) - 1


@triton.jit(do_not_specialize=["labels", "queries"])
def _assign(
    costs: Value, out: Value, labels: Value, queries: Value, ROWS: tl.constexpr, LANES: tl.constexpr
) -> None:
    problem, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    costs, out = costs + problem * labels * queries, out + problem * labels
    tl.store(out + lane, -1, lane < labels)
    # A pair that is ruled out costs more than any set of real pairs. So do the spare lanes, which
    # give every label somewhere to go.
    largest = tl.zeros([ROWS, LANES], costs.dtype.element_ty)
    for start in range(0, labels, ROWS):
        some = start + tl.arange(0, ROWS)[:, None]
        sizes = tl.abs(_load(costs, some, labels, queries, lane[None, :]))
        largest = tl.maximum(largest, tl.where(sizes < _INFINITY, sizes, 0.0))
    barred = 2 * (labels + 1) * tl.max(largest).to(tl.float64)
    barred = tl.where(barred > 0, barred, 1.0)

    prices, owners = tl.full([LANES], 0, tl.float64), tl.full([LANES], -1, tl.int32)
    label = tl.full([], 0, tl.int32)
    row = _load(costs, label, labels, queries, lane)
    while label < labels:
        distances = _widened(row, barred) - prices
        row = _load(costs, label + 1, labels, queries, lane)  # arrives while this one is placed
        least, column, owner = _nearest(distances, owners, lane)
        if owner < 0:
            owners = tl.where(lane == tl.where(least < barred, column, -1), label, owners)
        else:
            before, reached = tl.full([LANES], -1, tl.int32), lane < 0
            while owner >= 0:
                reached |= lane == column
                onward = _widened(_load(costs, owner, labels, queries, lane), barred) - prices
                onward += least - _at(onward, lane, column)
                shorter = (onward < distances) & ~reached
                distances = tl.where(shorter, onward, distances)
                before = tl.where(shorter, column, before)
                least, column, owner = _nearest(
                    tl.where(reached, _INFINITY, distances), owners, lane
                )
            prices = tl.where(reached, prices + distances - least, prices)
            while column >= 0:
                earlier = _at(before, lane, column)
                mover = tl.where(earlier >= 0, _at(owners, lane, earlier), label)
                owners, column = tl.where(lane == column, mover, owners), earlier
        label += 1

    owned = (owners >= 0) & (lane < queries)
    cost = tl.load(costs + owners.to(tl.int64) * queries + lane, owned, _INFINITY)
    tl.debug_barrier()  # other threads wrote the -1
    tl.store(out + owners, lane.to(tl.int64), owned & (tl.abs(cost) < _INFINITY))


def assign(costs: Tensor, out: Tensor) -> None:
    problems, labels, queries = costs.shape
    if out.numel():
        lanes = max(32, triton.next_power_of_2(max(labels, queries)))
        rows, warps = min(max(8192 // lanes, 1), 16), min(max(lanes // 256, 1), MOST_WARPS)
        _assign[(problems,)](costs, out, labels, queries, rows, lanes, num_warps=warps)
