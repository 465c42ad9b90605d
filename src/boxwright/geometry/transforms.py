"""Transforms are plain matrices, named destination first: `cam_from_lidar`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from boxwright.errors import InputError, require

type Array = NDArray[Any]


def as_array(values: Any, name: str) -> Array:
    """A caller's array, list or tensor on any device. `name` is for the message."""
    if type(values) is np.ndarray:
        return values
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.itemsize < 4 else values
    try:
        return np.asarray(values)
    except ValueError:
        raise InputError(f"{name} must have rows of one length") from None


def as_matrix(values: Any, name: str, *shapes: tuple[int, int]) -> Array:
    """As `as_array`, for numbers in one of these shapes."""
    matrix = as_array(values, name)
    if matrix.shape not in shapes or matrix.dtype.kind not in "fiu":
        wanted = " or ".join(map(str, shapes))
        raise InputError(f"{name} must be numbers of shape {wanted}, not {matrix.shape}")
    return matrix


def as_pose(values: Any, name: str) -> Array:
    """(4, 4), from that or from its top three rows."""
    matrix = as_matrix(values, name, (4, 4), (3, 4))
    if len(matrix) == 3:
        return np.vstack([matrix, [0, 0, 0, 1]])
    if abs(matrix[3, :3]).max() > 1e-6:
        raise InputError(f"{name} must be written by rows, and end in 0 0 0 1")
    return matrix


def chosen_rows(index: Any, count: int) -> Array:
    """The rows that a number, a slice, numbers or a mask selects of so many."""
    if isinstance(index, slice):
        return np.arange(count)[index]
    if isinstance(index, tuple) and len(index) == 1:  # as `where` gives it
        return chosen_rows(index[0], count)
    require(not isinstance(index, tuple), "select along one axis: by numbers, a slice or a mask")
    rows = as_array(index, "an index")
    if rows.dtype == bool:
        if rows.shape != (count,):
            raise InputError(f"a mask for {count} must have shape ({count},), not {rows.shape}")
        return np.flatnonzero(rows)
    if rows.ndim > 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise InputError(
            f"select by whole numbers in one row, a slice or a mask, not {index!r:.60}"
        )
    return np.atleast_1d(rows).astype(np.int64, copy=False)


def rotation_z(angle: float) -> Array:
    """The (3, 3) turn by `angle` radians, counter-clockwise seen from above."""
    cos = np.cos(angle)
    sin = np.sin(angle)
    return np.array([[cos, -sin, 0.0], [sin, cos, 0.0], [0.0, 0.0, 1.0]])


def rotation_matrices(quaternions: Array) -> Array:
    """(..., 4) quaternions as w, x, y, z, of any length but 0 -> (..., 3, 3)."""
    w, x, y, z = np.moveaxis(quaternions / np.linalg.norm(quaternions, axis=-1)[..., None], -1, 0)
    rows = [
        [0.5 - y * y - z * z, x * y - w * z, x * z + w * y],
        [x * y + w * z, 0.5 - x * x - z * z, y * z - w * x],
        [x * z - w * y, y * z + w * x, 0.5 - x * x - y * y],
    ]
    return 2 * np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def pose_matrices(translations: Array, quaternions: Array) -> Array:
    """(..., 3) and (..., 4) -> the (..., 4, 4) transforms that turn a point and then shift it."""
    matrices = np.zeros((*translations.shape[:-1], 4, 4))
    matrices[..., :3, :3], matrices[..., :3, 3] = rotation_matrices(quaternions), translations
    matrices[..., 3, 3] = 1
    return matrices


def quaternion_yaws(quaternions: Array) -> Array:
    """(..., 4) -> the direction, seen from above, in which each turns the x axis."""
    w, x, y, z = np.moveaxis(quaternions, -1, 0)
    return np.arctan2(2 * (x * y + w * z), w * w + x * x - y * y - z * z)


def yaw_quaternions(yaws: Array) -> Array:
    """The inverse of `quaternion_yaws`, for turns about z."""
    zeros = np.zeros_like(yaws)
    return np.stack([np.cos(yaws / 2), zeros, zeros, np.sin(yaws / 2)], axis=-1)


def transform_points(matrix: Array, points: Array) -> Array:
    """Apply the top three rows of a (3, 4) or (4, 4) matrix to (..., 3) points."""
    # einsum stays on the calling thread; a BLAS product would wake a pool that then spins
    # against PyTorch's own.
    return np.einsum("ij,...j->...i", matrix[:3, :3], points) + matrix[:3, 3]
