"""A folder's cameras: `camera/NAME/ID.jpg`, calibrated by `calib/camera/NAME.json`."""

from pathlib import Path

import numpy as np
from msgspec import Struct

from boxwright.data.sensors import IMAGE_SUFFIXES, image_size
from boxwright.errors import require
from boxwright.files import read_json
from boxwright.geometry import Array, Camera


class _Calibration(Struct):
    intrinsic: list[float | list[float]]
    extrinsic: list[float | list[float]]


def image_path(home: Path, camera: str, stem: str) -> Path | None:
    paths = (home / "camera" / camera / f"{stem}{suffix}" for suffix in IMAGE_SUFFIXES)
    return next(filter(Path.is_file, paths), None)


def camera_names(home: Path) -> list[str]:
    """Those that have a calibration."""
    folders = (path for path in sorted(home.glob("camera/*")) if path.is_dir())
    calibrated = {path.name.removesuffix(".json") for path in home.glob("calib/camera/*")}
    return [folder.name for folder in folders if folder.name in calibrated]


def read_camera(home: Path, name: str, image: Path) -> Camera:
    """`calib/camera/NAME/ID.json`, if it is there, is for that frame alone."""
    own = home / "calib/camera" / name / f"{image.stem}.json"
    path = own if own.is_file() else home / "calib/camera" / f"{name}.json"
    require(path.is_file(), f"{own}: no such calibration, and no {path.name} for every frame")
    given = read_json(path, _Calibration)
    lens, pose = _flat(given.intrinsic), _flat(given.extrinsic)
    require(len(lens) in (9, 12), f"{path}: intrinsic has {len(lens)} numbers, not 3×3 or 3×4")
    require(len(pose) in (12, 16), f"{path}: extrinsic has {len(pose)} numbers, not 4×4 or 3×4")
    image_from_cam, cam_from_lidar = np.zeros((3, 4)), np.eye(4)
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
    return Camera(image_from_cam, cam_from_lidar, image_size(image), image)


def _flat(rows: list[float | list[float]]) -> Array:
    return np.concatenate([[], *map(np.atleast_1d, rows)])
