"""Suppression: sort the boxes, mark every clashing pair as a bit, and sweep over the survivors."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from boxwright.ops.gpu.formulas import (
    Value,
    any_set,
    iou,
    lanes,
    load_box,
    lowest_bit,
    may_overlap,
    pack,
    within,
)


@triton.jit
def _key(scores: Value, i: Value, n: Value) -> Value:
    score = tl.load(scores + i, i < n, float("-inf"))
    return tl.where(score == score, score, float("-inf"))


@triton.jit(do_not_specialize=["n"])
def _sort(
    boxes: Value, scores: Value, order: Value, in_order: Value, valid: Value, n: Value,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A box's place is the count of those before it: one launch, and less work than marking."""
    i = lanes(tl.program_id(0), ROWS)[:, None]
    own, ahead = _key(scores, i, n), tl.zeros([ROWS, COLUMNS], tl.int32)
    for start in range(0, n, COLUMNS):
        j = start + tl.arange(0, COLUMNS)[None, :]
        other = _key(scores, j, n)
        ahead += ((other > own) | ((other == own) & (j < i))).to(tl.int32)
    place, score = tl.sum(ahead, 1, keep_dims=True).to(tl.int64), tl.load(scores + i, i < n)
    tl.store(order + place, i, i < n)
    tl.store(valid + place, score == score, i < n)
    k = tl.arange(0, 8)[None, :]
    exists = (i < n) & (k < 7)
    tl.store(in_order + place * 7 + k, tl.load(boxes + i * WIDTH + k, exists), exists)


@triton.jit(do_not_specialize=["n", "words"])
def _mark(
    boxes: Value, valid: Value, limits: Value, marks: Value, n: Value, words: Value,
    WIDTH: tl.constexpr, CIRCLE: tl.constexpr,
) -> None:  # fmt: skip
    tile, group = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row_block, word = tile // words, tile % words
    i, j = lanes(row_block, 32), lanes(word, 32)[None, :]
    has_i = tl.load(valid + group * n + i, i < n, 0) != 0
    # The sweep reads only the rows of valid boxes, and only their bits for later boxes matter.
    if (word >= row_block) & any_set(has_i):
        boxes += group * n * WIDTH
        limit = tl.load(limits + group)
        rows = load_box(boxes + i[:, None] * WIDTH, has_i[:, None], True)
        columns = load_box(boxes + j * WIDTH, j < n, True)
        # A box marks itself, which takes it off the list once it is kept.
        bits = pack(i[:, None] == j)
        if CIRCLE:
            bits |= pack(within(rows, columns, limit))
        else:
            later = has_i[:, None] & (i[:, None] < j) & (j < n)
            waiting = pack(later & may_overlap(rows, columns))
            first = load_box(boxes + i * WIDTH, has_i, True)
            while any_set(waiting):
                other = word.to(tl.int64) * 32 + lowest_bit(waiting)
                second = load_box(boxes + other * WIDTH, waiting != 0, True)
                bits |= tl.where(iou(first, second) > limit, waiting & -waiting, 0)
                waiting &= waiting - 1
        tl.store(marks + (group * n + i) * words + word, bits, has_i)


@triton.jit
def _first_set(alive: Value, word: Value) -> Value:
    """The position of the first set bit in a row of words, or 2**30 if there is none."""
    return tl.min(tl.where(alive != 0, word * 32 + lowest_bit(alive), 1 << 30))


@triton.jit(do_not_specialize=["n", "words", "keep"])
def _sweep(
    valid: Value, marks: Value, order: Value, kept: Value, n: Value, words: Value, keep: Value,
    WORDS: tl.constexpr,
) -> None:  # fmt: skip
    """With an `order`, it writes the numbers that the boxes had before, and then their count."""
    group, word = tl.program_id(0).to(tl.int64), tl.arange(0, WORDS)
    index = word[:, None] * 32 + tl.arange(0, 32)[None, :]
    alive = pack(tl.load(valid + group * n + index, index < n, 0) != 0)
    best, count = _first_set(alive, word), 0
    while (best < n) & (count < keep):
        written = (word >= best // 32) & (word < words)
        clashes = tl.load(marks + (group * n + best) * words + word, written, 0)
        tl.store(kept + group * keep + count, best if order is None else tl.load(order + best))
        alive &= ~clashes
        best = _first_set(alive, word)
        count += 1
    if order is not None:
        tl.store(kept + keep, count)


def suppress(boxes: Tensor, valid: Tensor, limits: Tensor, circle: bool, kept: Tensor) -> None:
    kept.fill_(-1)
    if boxes.numel():
        _mark_and_sweep(boxes, valid, limits, circle, None, kept, kept.shape[1])


def nms(boxes: Tensor, scores: Tensor, limit: float, circle: bool, kept: Tensor) -> None:
    n, width = boxes.shape
    if not n:
        kept.zero_()
        return
    order, in_order = torch.empty_like(kept), boxes.new_empty(1, n, 7)
    valid = boxes.new_empty(n, dtype=torch.bool)
    _sort[(triton.cdiv(n, 16),)](boxes, scores, order, in_order, valid, n, width, 16, 256)
    _mark_and_sweep(in_order, valid, boxes.new_full((1,), limit), circle, order, kept, n)


def _mark_and_sweep(
    boxes: Tensor,
    valid: Tensor,
    limits: Tensor,
    circle: bool,
    order: Tensor | None,
    kept: Tensor,
    keep: int,
) -> None:
    groups, n, width = boxes.shape
    words = triton.cdiv(n, 32)
    marks = boxes.new_empty(groups, n, words, dtype=torch.int32)
    _mark[(words * words, groups)](
        boxes, valid, limits, marks, n, words, width, circle, num_warps=1
    )
    # Up to 128 words fit one warp, whose reductions need no barrier.
    padded = max(32, triton.next_power_of_2(words))
    warps = min(8, triton.cdiv(padded, 128))
    _sweep[(groups,)](valid, marks, order, kept, n, words, keep, padded, num_warps=warps)
