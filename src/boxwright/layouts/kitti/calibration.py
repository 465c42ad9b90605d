"""Calibration files."""

from pathlib import Path

import numpy as np

from boxwright.errors import InputError, require
from boxwright.files import read_lines, uncommented
from boxwright.geometry import Array, Camera
from boxwright.layouts.kitti.rows import numbers

_COLUMNS = {"P2": 4, "R0_rect": 3, "Tr_velo_to_cam": 4}
_KEYS = {key.casefold(): key for key in _COLUMNS}
_KEYS |= {"r_rect": "R0_rect", "tr_velo_cam": "Tr_velo_to_cam"}  # as the tracking set spells them
_LOOKING_AHEAD = np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])


def read_calibration(path: Path, lidar: bool = True, lens: bool = True) -> tuple[Array, Array]:
    """The left colour camera's `image_from_cam` (3, 4) and `cam_from_lidar` (4, 4).

    Without `lidar`, only P2 is needed: a missing LiDAR is put at the camera, looking the same way.
    Without `lens`, P2 is not needed.
    """
    require(path.is_file(), f"{path}: the frame's calibration is missing")
    found: dict[str, Array] = {}
    for line, text in read_lines(path):
        name, *fields = uncommented(text).replace(":", " ").split() or [""]
        if (key := _KEYS.get(name.casefold())) is None:
            continue
        try:
            if len(fields) != (count := 3 * _COLUMNS[key]):
                raise ValueError(f"{key} needs {count} numbers; it has {len(fields)}")
            matrix = np.eye(4)
            matrix[:3, : _COLUMNS[key]] = np.reshape(numbers(fields), (3, -1))
            if key == "P2" and not matrix[:3].any():  # a dataset that has no camera
                matrix = np.eye(4)
            if key == "P2" and not _is_lens(matrix) and _is_lens(matrix[:3].reshape(4, 3).T):
                raise ValueError("P2 is written by columns; write it by rows")
            if abs(np.linalg.det(matrix)) < 1e-6:
                raise ValueError(f"{key} cannot be inverted")
            if not np.array_equal(found.setdefault(key, matrix), matrix):
                raise ValueError(f"{key} is given twice, with different values")
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    if not lidar:
        found = {"R0_rect": np.eye(4), "Tr_velo_to_cam": _LOOKING_AHEAD} | found
    if not lens:
        found = {"P2": np.eye(4)} | found
    for key in _COLUMNS:
        require(key in found, f"{path}: there is no {key} row")
    return found["P2"][:3], found["R0_rect"] @ found["Tr_velo_to_cam"]


def _is_lens(matrix: Array) -> bool:
    return bool(np.allclose(matrix[2, :3], [0, 0, 1]) and matrix[0, 0] and matrix[1, 1])


def calibration_text(camera: Camera) -> str:
    """A whole calibration file for a rig with this one camera."""
    matrices = {f"P{i}": camera.image_from_cam for i in range(4)}
    matrices["R0_rect"] = np.eye(3)
    matrices["Tr_velo_to_cam"] = camera.cam_from_lidar[:3]
    matrices["Tr_imu_to_velo"] = np.eye(4)[:3]
    return "".join(
        f"{key}: {' '.join(f'{value:.12e}' for value in matrix.ravel())}\n"
        for key, matrix in matrices.items()
    )
