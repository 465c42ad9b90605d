"""The arithmetic of the kernels, written once for both devices.

The functions use no branches and only names that NumPy and Triton share, through `xp`. As they
stand they compile under Numba, on scalars. `ops.gpu.formulas` rebinds `xp` to Triton's language
and compiles the same source on tiles.

A box is the tuple (x, y, z, length, width, height, cos yaw, sin yaw).
"""

from typing import Any

import numpy as xp
from numba.extending import register_jitable

type Real = Any  # a scalar or a tile
type Box = Any


@register_jitable
def clamp(value: Real, limit: Real) -> Real:
    return xp.minimum(xp.maximum(value, -limit), limit)


@register_jitable
def make_box(x: Real, y: Real, z: Real, size: Real, yaw: Real) -> Box:
    """A side below zero counts as zero."""
    length, width = xp.maximum(size[0], 0.0), xp.maximum(size[1], 0.0)
    return x, y, z, length, width, xp.maximum(size[2], 0.0), xp.cos(yaw), xp.sin(yaw)


@register_jitable
def to_local(box: Box, x: Real, y: Real) -> Real:
    """A point's position along and across the box's heading, from its centre."""
    dx, dy = x - box[0], y - box[1]
    return box[6] * dx + box[7] * dy, box[6] * dy - box[7] * dx


@register_jitable
def contains(box: Box, x: Real, y: Real, z: Real) -> Real:
    along, across = to_local(box, x, y)
    level = 2 * xp.abs(z - box[2]) <= box[5]
    return (2 * xp.abs(along) <= box[3]) & (2 * xp.abs(across) <= box[4]) & level


@register_jitable
def within(a: Box, b: Box, radius: Real) -> Real:
    """Whether the centres are at most `radius` apart, seen from above."""
    dx, dy = a[0] - b[0], a[1] - b[1]
    return dx * dx + dy * dy <= radius * radius


@register_jitable
def relative_pose(a: Box, b: Box) -> Real:
    """The centre of `b`, and the cosine and sine of its yaw, in the frame of `a`."""
    x, y = to_local(a, b[0], b[1])
    return x, y, a[6] * b[6] + a[7] * b[7], a[6] * b[7] - a[7] * b[6]


@register_jitable
def edge_integral(x: Real, y: Real, dx: Real, dy: Real, a: Real, b: Real) -> Real:
    """The integral of clamp(x, a) d clamp(y, b) from (x - dx, y - dy) to (x + dx, y + dy)."""
    start, end = clamp(y - dy, b), clamp(y + dy, b)
    slope = dx * dy / xp.maximum(dy * dy, 1e-30)
    first, last = clamp((start - y) * slope, xp.abs(dx)), clamp((end - y) * slope, xp.abs(dx))
    low, high = x + xp.minimum(first, last), x + xp.maximum(first, last)
    # The mean of clamp(x, a) on [low, high]: the middle of the part inside, pulled towards each
    # limit by the share that lies beyond it.
    middle = (clamp(low, a) + clamp(high, a)) / 2
    below = xp.maximum(xp.minimum(high, -a) - low, 0.0)
    above = xp.maximum(high - xp.maximum(low, a), 0.0)
    pull = (above * (a - middle) - below * (a + middle)) / xp.maximum(high - low, 1e-30)
    return (end - start) * (middle + pull)


@register_jitable
def shared_area(a: Box, b: Box) -> Real:
    """The area common to two footprints: a line integral around `b`, in the frame of `a`."""
    x, y, cos, sin = relative_pose(a, b)
    al, aw, bl, bw = a[3] / 2, a[4] / 2, b[3] / 2, b[4] / 2
    ux, uy, vx, vy = cos * bl, sin * bl, -sin * bw, cos * bw
    area = edge_integral(x + ux, y + uy, vx, vy, al, aw)
    area += edge_integral(x + vx, y + vy, -ux, -uy, al, aw)
    area += edge_integral(x - ux, y - uy, -vx, -vy, al, aw)
    area += edge_integral(x - vx, y - vy, ux, uy, al, aw)
    # Rounding would leave a trace of area between disjoint boxes; a separating axis removes it.
    cos_abs, sin_abs = xp.abs(cos), xp.abs(sin)
    meet = (
        (xp.abs(x) < al + cos_abs * bl + sin_abs * bw)
        & (xp.abs(y) < aw + sin_abs * bl + cos_abs * bw)
        & (xp.abs(cos * x + sin * y) < bl + cos_abs * al + sin_abs * aw)
        & (xp.abs(cos * y - sin * x) < bw + sin_abs * al + cos_abs * aw)
    )
    return xp.minimum(xp.maximum(area, 0.0), xp.minimum(a[3] * a[4], b[3] * b[4])) * meet


@register_jitable
def shared_height(a: Box, b: Box) -> Real:
    reach = (a[5] + b[5]) / 2 - xp.abs(a[2] - b[2])
    return xp.maximum(xp.minimum(reach, xp.minimum(a[5], b[5])), 0.0)


@register_jitable
def union(a: Box, b: Box, shared: Real) -> Real:
    return xp.maximum(a[3] * a[4] * a[5] + b[3] * b[4] * b[5] - shared, 1e-30)


@register_jitable
def iou(a: Box, b: Box) -> Real:
    """3D IoU. Boxes loaded with z = 0 and height 1 give the bird's-eye IoU."""
    shared = shared_area(a, b) * shared_height(a, b)
    return xp.minimum(shared / union(a, b, shared), 1.0)


@register_jitable
def slab(centre: Real, step: Real, limit: Real) -> Real:
    """The ends of the range of t for which |centre + t * step| <= limit."""
    step += 1e-12 * (xp.abs(step) < 5e-13)
    reach = xp.abs(limit / step)
    return -centre / step - reach, -centre / step + reach


@register_jitable
def edge_inside(x: Real, y: Real, dx: Real, dy: Real, half: Real, box: Box) -> Real:
    """Length and first moment of the stretch of an edge that lies in the box's footprint.

    The edge is centred on (x, y) in the box's frame and runs `half` each way along (dx, dy).
    """
    x_in, x_out = slab(x, dx, box[3] / 2)
    y_in, y_out = slab(y, dy, box[4] / 2)
    start, end = clamp(xp.maximum(x_in, y_in), half), clamp(xp.minimum(x_out, y_out), half)
    length = xp.maximum(end - start, 0.0)
    return length, length * (start + end) / 2


@register_jitable
def iou_gradient(a: Box, b: Box) -> Real:
    """The derivatives of `iou(a, b)` by the seven parameters of `b`.

    The shared area grows by the outward motion of those parts of b's edges that lie inside `a`.
    """
    x, y, cos, sin = relative_pose(a, b)
    bl, bw = b[3] / 2, b[4] / 2
    front, front_moment = edge_inside(x + cos * bl, y + sin * bl, -sin, cos, bw, a)
    left, left_moment = edge_inside(x - sin * bw, y + cos * bw, -cos, -sin, bl, a)
    back, back_moment = edge_inside(x - cos * bl, y - sin * bl, sin, -cos, bw, a)
    right, right_moment = edge_inside(x + sin * bw, y - cos * bw, cos, sin, bl, a)
    top = 1.0 * (2 * xp.abs(b[2] - a[2] + b[5] / 2) < a[5])
    bottom = 1.0 * (2 * xp.abs(b[2] - a[2] - b[5] / 2) < a[5])

    area, height = shared_area(a, b), shared_height(a, b)
    total = union(a, b, area * height)
    by_volume = -area * height / total / total
    by_shared = 1 / total - by_volume
    by_area, by_height = by_shared * height, by_shared * area
    return (
        by_area * (b[6] * (front - back) - b[7] * (left - right)),
        by_area * (b[7] * (front - back) + b[6] * (left - right)),
        by_height * (top - bottom),
        by_area * (front + back) / 2 + by_volume * b[4] * b[5],
        by_area * (left + right) / 2 + by_volume * b[3] * b[5],
        by_height * (top + bottom) / 2 + by_volume * b[3] * b[4],
        -by_area * (front_moment + left_moment + back_moment + right_moment),
    )


@register_jitable
def gaussian(dx: Real, dy: Real, radius: Real) -> Real:
    """A heat-map peak (dx, dy) cells from its centre. The deviation is a sixth of its window."""
    window = 2.0 * radius + 1
    return xp.exp(-18.0 * (dx * dx + dy * dy) / (window * window))


@register_jitable
def in_image(u: Real, v: Real) -> Real:
    """Whether shares of an image's width and height lie strictly inside it. NaN does not."""
    return (u > 0) & (u < 1) & (v > 0) & (v < 1)


@register_jitable
def bilinear_tap(x: Real, y: Real, rows: Real, columns: Real, corner: Real) -> Real:
    """One of the four cells, numbered 0 to 3, that a point on a map is read from.

    Returns its row and column, whether the map has it, its weight, and that weight's derivatives
    by x and y.
    """
    right, down = corner % 2, corner // 2
    column, row = xp.floor(x) + right, xp.floor(y) + down
    on_map = (column >= 0) & (column < columns) & (row >= 0) & (row < rows)
    along, below = 1 - xp.abs(x - column), 1 - xp.abs(y - row)
    return row, column, on_map, along * below, (2 * right - 1) * below, (2 * down - 1) * along


@register_jitable
def image_tap(u: Real, v: Real, rows: Real, columns: Real, corner: Real) -> Real:
    """`bilinear_tap` for a point given as shares of the map's sides."""
    tap = bilinear_tap(u * columns - 0.5, v * rows - 0.5, rows, columns, corner)
    return tap[0], tap[1], tap[2], tap[3], tap[4] * columns, tap[5] * rows


@register_jitable
def tap_position(row: Real, column: Real, tap: Real, down: Real, right: Real) -> Real:
    """The x and y that one of a 3×3 kernel's taps reads for a pixel, once it is shifted."""
    return (column + tap % 3 - 1) + right, (row + tap // 3 - 1) + down


@register_jitable
def reached(place: Real, tap: Real, stride: Real, padding: Real, size: Real) -> Real:
    """Along one axis: the output whose window has this input at this tap, and whether one has."""
    shifted = place + padding - tap
    out = shifted // stride
    return out, (shifted >= 0) & (out * stride == shifted) & (out < size)


@register_jitable
def bit_count(word: Real, lowest: Real) -> Real:
    """How many bits of a 32-bit word, held in 64, are set from bit `lowest` upwards."""
    bits = (word & 0xFFFFFFFF) >> lowest
    bits = bits - ((bits >> 1) & 0x55555555)
    bits = (bits & 0x33333333) + ((bits >> 2) & 0x33333333)
    return (((bits + (bits >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24) & 0xFF
