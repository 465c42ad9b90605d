"""Transforms are plain matrices, named destination first: `cam_from_lidar`."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]


def rotation_z(angle: float) -> Array:
    """The (3, 3) turn by `angle` radians, counter-clockwise seen from above."""
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, -sin, 0.0], [sin, cos, 0.0], [0.0, 0.0, 1.0]])


def transform_points(matrix: Array, points: Array) -> Array:
    """Apply the top three rows of a (3, 4) or (4, 4) matrix to (..., 3) points."""
    # einsum stays on the calling thread; a BLAS product would wake a pool that then spins
    # against PyTorch's own.
    return np.einsum("ij,...j->...i", matrix[:3, :3], points) + matrix[:3, 3]
