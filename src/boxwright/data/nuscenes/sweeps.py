"""Merging a LiDAR's recent scans into one cloud."""

from collections.abc import Sequence

import numpy as np

from boxwright.geometry import Array
from boxwright.ops.cpu.compiling import kernel

_NEAR = 1.0  # metres in x and y: the vehicle's own roof


def merge(scans: Sequence[Array], key_from_scans: Array, ages: Array, drop_near: bool) -> Array:
    """(N, 4+) scans, the keyframe's first -> (M, 5): x, y, z in its frame, intensity and age."""
    cloud, count = np.empty((sum(map(len, scans)), 5), np.float32), 0
    for number, (scan, matrix, age) in enumerate(zip(scans, key_from_scans, ages, strict=True)):
        count += _append(scan, matrix, age, _NEAR * (drop_near or number > 0), cloud[count:])
    return cloud[:count]


@kernel
def _append(scan: Array, matrix: Array, age: float, near: float, out: Array) -> int:
    count = np.uint64(0)
    for i in range(len(scan)):
        x, y, z = scan[i, 0], scan[i, 1], scan[i, 2]
        for k in range(3):
            out[count, k] = matrix[k, 0] * x + matrix[k, 1] * y + matrix[k, 2] * z + matrix[k, 3]
        out[count, 3], out[count, 4] = scan[i, 3], age
        count += np.uint64((abs(x) >= near) | (abs(y) >= near))
    return np.int64(count)  # type: ignore[return-value]
