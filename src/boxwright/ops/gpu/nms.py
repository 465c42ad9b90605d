"""Suppression in two kernels: mark every clashing pair as a bit, then sweep over the survivors."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from boxwright.ops.gpu.formulas import Value, iou, lanes, load_box, within


@triton.jit
def _pack(flags: Value) -> Value:
    """(R, 32) booleans -> (R,) words, with column k as bit k."""
    return tl.sum(flags.to(tl.int32) << tl.arange(0, 32)[None, :], axis=1)


@triton.jit(do_not_specialize=["n", "words"])
def _mark(
    boxes: Value, valid: Value, limits: Value, marks: Value, n: Value, words: Value,
    WIDTH: tl.constexpr, CIRCLE: tl.constexpr,
) -> None:  # fmt: skip
    tile, group = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row_block, word = tile // words, tile % words
    i, j = lanes(row_block, 32), lanes(word, 32)
    has_i = tl.load(valid + group * n + i, i < n, 0) != 0
    # The sweep reads only the rows of valid boxes, and only their bits for later boxes matter.
    if (word >= row_block) & (tl.max(has_i.to(tl.int32)) > 0):
        boxes += group * n * WIDTH
        first = load_box(boxes + i[:, None] * WIDTH, has_i[:, None], True)
        second = load_box(boxes + j[None, :] * WIDTH, j[None, :] < n, True)
        limit = tl.load(limits + group)
        clash = within(first, second, limit) if CIRCLE else iou(first, second) > limit
        # A box marks itself, which takes it off the list once it is kept.
        bits = _pack(clash | (i[:, None] == j[None, :]))
        tl.store(marks + (group * n + i) * words + word, bits, has_i)


@triton.jit
def _first_set(alive: Value, word: Value) -> Value:
    """The position of the first set bit in a row of words, or 2**30 if there is none."""
    lowest = (alive & -alive).to(tl.float32).to(tl.int32, bitcast=True)
    bit = ((lowest >> 23) & 0xFF) - 127
    return tl.min(tl.where(alive != 0, word * 32 + bit, 1 << 30))


@triton.jit(do_not_specialize=["n", "words", "keep"])
def _sweep(
    valid: Value, marks: Value, kept: Value, n: Value, words: Value, keep: Value,
    WORDS: tl.constexpr,
) -> None:  # fmt: skip
    group, word = tl.program_id(0).to(tl.int64), tl.arange(0, WORDS)
    index = word[:, None] * 32 + tl.arange(0, 32)[None, :]
    alive = _pack(tl.load(valid + group * n + index, index < n, 0) != 0)
    best, count = _first_set(alive, word), 0
    while (best < n) & (count < keep):
        tl.store(kept + group * keep + count, best)
        written = (word >= best // 32) & (word < words)
        alive &= ~tl.load(marks + (group * n + best) * words + word, written, 0)
        best = _first_set(alive, word)
        count += 1


def suppress(boxes: Tensor, valid: Tensor, limits: Tensor, circle: bool, kept: Tensor) -> None:
    groups, n, width = boxes.shape
    kept.fill_(-1)
    if not boxes.numel():
        return
    words = triton.cdiv(n, 32)
    marks = boxes.new_empty(groups, n, words, dtype=torch.int32)
    _mark[(words * words, groups)](boxes, valid, limits, marks, n, words, width, circle)
    # Up to 128 words fit one warp, whose reductions need no barrier.
    padded = max(32, triton.next_power_of_2(words))
    _sweep[(groups,)](
        valid, marks, kept, n, words, kept.shape[1], padded, num_warps=min(8, -(-padded // 128))
    )
