"""A linear layer, ReLU and layer norm. A program takes 16 rows, with all of their outputs."""

import triton
import triton.language as tl
from torch import Tensor

from boxwright.ops.gpu.formulas import Value, lanes, product


@triton.jit(do_not_specialize=["rows"])
def _dense(
    x: Value, weight: Value, bias: Value, gain: Value, shift: Value, out: Value, rows: Value,
    EPS: tl.constexpr, STRIDE: tl.constexpr, C: tl.constexpr, K: tl.constexpr,
    DEEP: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    i, k = lanes(tl.program_id(0), 16)[:, None], tl.arange(0, WIDE)[None, :]
    total = tl.zeros([16, WIDE], tl.float32)
    for step in range((C + DEEP - 1) // DEEP):
        c = step * DEEP + tl.arange(0, DEEP)
        a = tl.load(x + i * STRIDE + c[None, :], (i < rows) & (c[None, :] < C), 0.0)
        b = tl.load(weight + k * C + c[:, None], (k < K) & (c[:, None] < C), 0.0)
        total = product(a, b, total)
    total += tl.load(bias + k, k < K, 0.0).to(tl.float32)
    total = tl.where((total < 0) | (k >= K), 0.0, total)
    if gain is not None:
        centred = tl.where(k < K, total - tl.sum(total, 1, keep_dims=True) / K, 0.0)
        total = centred / tl.sqrt(tl.sum(centred * centred, 1, keep_dims=True) / K + EPS)
        total *= tl.load(gain + k, k < K, 0.0).to(tl.float32)
        total += tl.load(shift + k, k < K, 0.0).to(tl.float32)
    tl.store(out + i * K + k, total, (i < rows) & (k < K))


def dense(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    eps: float,
    out: Tensor,
) -> None:
    if rows := len(x):
        outputs, inputs = weight.shape
        deep, wide = 64 // x.element_size(), max(16, triton.next_power_of_2(outputs))
        sizes = rows, eps, x.stride(0), inputs, outputs, deep, wide
        _dense[(triton.cdiv(rows, 16),)](x, weight, bias, gain, shift, out, *sizes)
