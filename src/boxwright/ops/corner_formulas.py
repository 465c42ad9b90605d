"""SMOKE's three corner errors and their derivatives, for both devices as `formulas` are.

Each error is the L1 distance between a label's eight corners and those of the box that has the
predicted heading, size or position, and the label's other two. A box is a camera box, and a code
is (δz, δu, δv, δl, δh, δw, sin, cos); `models/smoke/coder.py` explains both.
"""

from typing import Any

import numpy as xp
from numba.extending import register_jitable

type Real = Any  # a scalar or a tile, or a tuple of them


@register_jitable
def sign(value: Real) -> Real:
    return 1.0 * (value > 0) - 1.0 * (value < 0)


@register_jitable
def spread(p: Real, q: Real) -> Real:
    """The sum of |±p/2 ± q/2| over eight corners, and its derivatives by p and q."""
    both, one = sign(p + q), sign(p - q)
    return 2 * (xp.abs(p + q) + xp.abs(p - q)), 2 * (both + one), 2 * (both - one)


@register_jitable
def side(code: Real, mean: Real, size_range: Real) -> Real:
    """A decoded side, and its derivative by its code."""
    share = 1 / (1 + xp.exp(-code))
    value = mean * xp.exp((share - 0.5) * size_range)
    return value, value * size_range * share * (1 - share)


@register_jitable
def heading_error(sin: Real, cos: Real, box: Real) -> Real:
    """With its derivatives by the two codes. A pair of no length is (0, 1), and has none."""
    sound = 1.0 * (sin * sin + cos * cos > 1e-12)
    sin, cos = sin * sound, cos * sound + (1 - sound)
    square = sin * sin + cos * cos
    # The pair is the direction of alpha + π/2, and the heading is alpha plus the ray's angle.
    length = xp.sqrt(square * (box[0] * box[0] + box[2] * box[2]))
    found_cos = (sin * box[2] + cos * box[0]) / length
    found_sin = (sin * box[0] - cos * box[2]) / length
    gap_cos, gap_sin = found_cos - xp.cos(box[6]), found_sin - xp.sin(box[6])
    x, x_by_cos, x_by_sin = spread(box[3] * gap_cos, box[5] * gap_sin)
    z, z_by_cos, z_by_sin = spread(box[5] * gap_cos, box[3] * gap_sin)
    by_cos, by_sin = box[3] * x_by_cos + box[5] * z_by_cos, box[5] * x_by_sin + box[3] * z_by_sin
    turn = sound * (by_sin * found_cos - by_cos * found_sin) / square
    return x + z, turn * cos, -turn * sin


@register_jitable
def size_error(length: Real, height: Real, width: Real, box: Real) -> Real:
    """With its derivatives by the three sides."""
    cos, sin = xp.cos(box[6]), xp.sin(box[6])
    x, x_by_length, x_by_width = spread((length - box[3]) * cos, (width - box[5]) * sin)
    z, z_by_width, z_by_length = spread((width - box[5]) * cos, (length - box[3]) * sin)
    return (
        x + z + 4 * xp.abs(height - box[4]),
        x_by_length * cos + z_by_length * sin,
        4 * sign(height - box[4]),
        x_by_width * sin + z_by_width * cos,
    )


@register_jitable
def position_error(u: Real, v: Real, z: Real, height: Real, matrix: Real, box: Real) -> Real:
    """For a middle that the flat (3, 4) `matrix` projects to (u, v), at depth z. With its
    derivatives by those three and by the height.
    """
    a0, b0, c0 = matrix[0] - u * matrix[8], matrix[1] - u * matrix[9], matrix[2] - u * matrix[10]
    a1, b1, c1 = matrix[4] - v * matrix[8], matrix[5] - v * matrix[9], matrix[6] - v * matrix[10]
    e0, e1 = c0 * z + (matrix[3] - u * matrix[11]), c1 * z + (matrix[7] - v * matrix[11])
    determinant = a0 * b1 - a1 * b0
    x, y = (b0 * e1 - b1 * e0) / determinant, (a1 * e0 - a0 * e1) / determinant
    dx, dy, dz = x - box[0], y + height / 2 - box[1], z - box[2]
    by_e0 = 8 * (sign(dy) * a1 - sign(dx) * b1) / determinant
    by_e1 = 8 * (sign(dx) * b0 - sign(dy) * a0) / determinant
    depth = matrix[8] * x + matrix[9] * y + matrix[10] * z + matrix[11]
    return (
        8 * (xp.abs(dx) + xp.abs(dy) + xp.abs(dz)),
        -by_e0 * depth,
        -by_e1 * depth,
        by_e0 * c0 + by_e1 * c1 + 8 * sign(dz),
        4 * sign(dy),
    )


@register_jitable
def corner_errors(
    code: Real, column: Real, row: Real, prior: Real, size_range: Real, matrix: Real, box: Real
) -> Real:
    """The heading's, size's and position's errors; the derivative by each code of the error that
    it is for; and the position's derivative by δh.

    `prior` is the depth's mean and deviation, and the mean length, height and width.
    """
    length, length_slope = side(code[3], prior[2], size_range)
    height, height_slope = side(code[4], prior[3], size_range)
    width, width_slope = side(code[5], prior[4], size_range)
    heading, by_sin, by_cos = heading_error(code[6], code[7], box)
    size, by_length, by_height, by_width = size_error(length, height, width, box)
    position, by_u, by_v, by_z, lowering = position_error(
        column + code[1], row + code[2], prior[0] + code[0] * prior[1], height, matrix, box
    )
    return (
        heading, size, position,
        by_z * prior[1], by_u, by_v,
        by_length * length_slope, by_height * height_slope, by_width * width_slope,
        by_sin, by_cos, lowering * height_slope,
    )  # fmt: skip
