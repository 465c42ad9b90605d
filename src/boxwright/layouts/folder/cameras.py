"""A folder's cameras: `camera/NAME/ID.jpg`, calibrated by `calib/camera/NAME.json`."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from boxwright.data.io.sensors import IMAGE_SUFFIXES, image_size
from boxwright.errors import require
from boxwright.files import files_in, read_json
from boxwright.geometry import Array, Camera
from boxwright.omissions import Reason, record

_UNCALIBRATED = Reason(
    "calibration",
    "cameras are left out, since they have no calibration",
    "Give each its calib/camera/NAME.json.",
)
_DISTORTED = Reason(
    "calibration",
    "calibrations have a lens distortion, which is not applied",
    "Undistort the images, and take it out.",
)

_DISTORTION = re.compile(r"dist(ortion|_?coef|$)|d$", re.IGNORECASE)  # as OpenCV and ROS name it
_Rows = list[float | list[float]]


class _Calibration(Struct):
    intrinsic: _Rows
    extrinsic: _Rows = []
    lidar_to_camera: _Rows = []
    camera_to_lidar: _Rows = []
    rect: _Rows = []  # KITTI's rectification, which follows the extrinsic matrix


def image_path(home: Path, camera: str, stem: str) -> Path | None:
    paths = (home / "camera" / camera / f"{stem}{suffix}" for suffix in IMAGE_SUFFIXES)
    return next(filter(Path.is_file, paths), None)


def camera_names(home: Path) -> list[str]:
    """Those that have a calibration."""
    names = [path.name for path in files_in(home / "camera") if path.is_dir()]
    calibrated = {path.name.removesuffix(".json") for path in files_in(home / "calib/camera")}
    others = set(names) - calibrated
    record(_UNCALIBRATED, home, len(others), len(names), others)
    return [name for name in names if name in calibrated]


def read_camera(home: Path, name: str, image: Path) -> Camera:
    """`calib/camera/NAME/ID.json`, if it is there, is for that frame alone."""
    own = home / "calib/camera" / name / f"{image.stem}.json"
    path = own if own.is_file() else home / "calib/camera" / f"{name}.json"
    require(path.is_file(), f"{own}: no such calibration, and no {path.name} for every frame")
    given = read_json(path, _Calibration)
    lens_keys = read_json(path, dict[str, Any]).items()
    record(_DISTORTED, path, any(_distorts(v) for k, v in lens_keys if _DISTORTION.match(k)), 1)
    lens, pose = _flat(given.intrinsic), _flat(given.extrinsic or given.lidar_to_camera)
    inverted, rect = not len(pose), _flat(given.rect) if given.rect else np.eye(3).ravel()
    pose = _flat(given.camera_to_lidar) if inverted else pose
    require(len(rect) in (9, 16), f"{path}: rect has {len(rect)} numbers, not 3×3 or 4×4")
    require(len(lens) in (9, 12), f"{path}: intrinsic has {len(lens)} numbers, not 3×3 or 3×4")
    require(len(pose) in (12, 16), f"{path}: extrinsic has {len(pose)} numbers, not 4×4 or 3×4")
    image_from_cam = np.zeros((3, 4))
    cam_from_lidar = np.eye(4)
    image_from_cam[:, : len(lens) // 3] = lens.reshape(3, -1)
    cam_from_lidar[: len(pose) // 4] = pose.reshape(-1, 4)
    for key, matrix, last in (
        ("intrinsic", image_from_cam[:, :3], 2),
        ("extrinsic", cam_from_lidar, 3),
    ):
        require(
            np.allclose(matrix[-1], np.eye(last + 1)[-1], atol=1e-6)
            and 1e-9 < abs(np.linalg.det(matrix)) < 1e18,
            f"{path}: {key} must be invertible and written by rows, ending in {'0 ' * last}1",
        )
    if inverted:
        cam_from_lidar[:] = np.linalg.inv(cam_from_lidar)
    cam_from_lidar[:3] = rect.reshape(round(len(rect) ** 0.5), -1)[:3, :3] @ cam_from_lidar[:3]
    require(abs(np.linalg.det(cam_from_lidar)) > 1e-9, f"{path}: rect must be invertible")
    return Camera(image_from_cam, cam_from_lidar, image_size(image), image)


def _distorts(value: Any) -> bool:
    """Whether a coefficient is not 0, in a list, a matrix or a table of them."""
    if isinstance(value, dict):
        value = value.get("data", list(value.values()))
    if isinstance(value, list):
        return any(map(_distorts, value))
    return isinstance(value, int | float) and value != 0


def _flat(rows: _Rows) -> Array:
    return np.concatenate([[], *map(np.atleast_1d, rows)])
