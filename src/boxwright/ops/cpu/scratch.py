"""Scratch memory inside a kernel, and places in it. NumPy's own forms take longer to compile."""

import numba
import numpy as np
from numba.extending import register_jitable

from boxwright.geometry import Array

LINE = 16  # float32 numbers in a line of the cache


@register_jitable
def whole(count: int, step: int) -> int:
    """Rounded up to a multiple of `step`."""
    return (count + step - 1) // step * step


@numba.njit
def progression(first: int, step: int, count: int) -> Array:
    places = np.empty(count, np.int64)
    for i in range(count):
        places[i] = first + i * step
    return places


@register_jitable
def aligned(size: int, like: Array) -> Array:
    """Unfilled, and starting on a line of the cache."""
    block = np.empty(size + LINE, like.dtype)
    return block[-np.int64(block.ctypes.data) % (4 * LINE) // like.itemsize :]


@numba.njit
def clear(scratch: Array, first: int, stop: int) -> None:
    for i in range(np.uint64(first), np.uint64(stop)):
        scratch[i] = 0


@numba.njit
def distance(start: Array, other: Array) -> int:
    """The place of `other`'s first number, counted from `start`'s."""
    return int(np.int64(other.ctypes.data) - np.int64(start.ctypes.data)) // start.itemsize
