"""Merging a LiDAR's recent scans into one cloud."""

from collections.abc import Sequence

import numpy as np

from boxwright.geometry import Array
from boxwright.ops.cpu.compiling import kernel

_NEAR = 1.0  # metres in x and y: the vehicle's own roof


def merge(
    scans: Sequence[Array], columns: Array, key_from_scans: Array, ages: Array, drop_near: bool
) -> Array:
    """(N, 3+) scans, the keyframe's first -> x, y and z in its frame, and then these `columns` of
    theirs, where -1 stands for the age.
    """
    cloud = np.empty((sum(map(len, scans)), 3 + len(columns)), np.float32)
    count = 0
    for number, (scan, matrix, age) in enumerate(zip(scans, key_from_scans, ages, strict=True)):
        near = _NEAR if drop_near or number > 0 else 0.0
        count += _append(scan, columns, matrix, age, near, cloud[count:])
    return cloud[:count]


@kernel
def _append(scan: Array, columns: Array, matrix: Array, age: float, near: float, out: Array) -> int:
    count = np.uint64(0)
    for i in range(len(scan)):
        x, y, z = scan[i, 0], scan[i, 1], scan[i, 2]
        for k in range(3):
            out[count, k] = matrix[k, 0] * x + matrix[k, 1] * y + matrix[k, 2] * z + matrix[k, 3]
        for k in range(len(columns)):
            out[count, 3 + k] = age if columns[k] < 0 else scan[i, np.uint64(columns[k])]
        count += np.uint64((abs(x) >= near) | (abs(y) >= near))
    return np.int64(count)  # type: ignore[return-value]
