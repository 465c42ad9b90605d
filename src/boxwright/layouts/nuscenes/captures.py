"""The sensors' files and poses, by their rows in the index."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from boxwright.data.io.cache import MappedArrays
from boxwright.data.io.scans import ScanFormat
from boxwright.data.io.sensors import image_size
from boxwright.errors import require
from boxwright.geometry import Array, Camera, pose_matrices

COLUMNS = "x", "y", "z", "intensity", "ring"

_SAMPLED_SCANS = 256


class Captures(NamedTuple):
    """Small when pickled, since the index is mapped from files."""

    table: MappedArrays
    root: Path

    def path(self, capture: int) -> Path:
        return self.root / self.table["capture_file"][capture].decode()

    def some_scans(self) -> list[Path]:
        keys = self.table["sample_scan"]
        return list(map(self.path, keys[:: len(keys) // _SAMPLED_SCANS + 1]))

    def world_from(self, captures: Array) -> Array:
        """The sensors' poses, each at the time of its own capture."""
        rigs = self.table["rig_pose"][self.table["capture_rig"][captures]]
        both = np.stack([self.table["capture_ego"][captures], rigs])
        world_from_ego, ego_from_sensor = pose_matrices(both[..., :3], both[..., 3:])
        return world_from_ego @ ego_from_sensor

    def images(self, sample: int) -> Array:
        captures = np.arange(*self.table["sample_captures"][sample : sample + 2])
        return captures[self.table["rig_is_camera"][self.table["capture_rig"][captures]]]

    def camera(self, capture: int, cam_from_lidar: Array) -> Camera:
        intrinsic = self.table["rig_intrinsic"][self.table["capture_rig"][capture]]
        path = self.path(capture)
        width, height = self.table["capture_size"][capture].tolist()
        size = (width, height) if width or not path.is_file() else image_size(path)
        return Camera(intrinsic, cam_from_lidar, size, path)

    def sweeps(self, sample: int, count: int) -> Array:
        require(count >= 1, f"sweeps must be 1 or more, not {count}")
        captures = [self.table["sample_scan"][sample]]
        while len(captures) < count and (earlier := self.table["capture_prev"][captures[-1]]) >= 0:
            captures.append(earlier)
        return np.array(captures)

    def read_points(
        self, form: ScanFormat, sample: int, sweeps: int, drop_near: bool, fields: Sequence[str]
    ) -> Array:
        from boxwright.layouts.nuscenes.sweeps import merge  # Numba is slow to import

        own = tuple(name for name in fields if name != "age")
        if form.stored == COLUMNS and set(own) <= set(COLUMNS):
            own = COLUMNS  # which is read with no copy
        captures = self.sweeps(sample, sweeps)
        scans = [form.read(self.path(capture), own) for capture in captures]
        columns = np.array([-1 if name == "age" else own.index(name) for name in fields[3:]], int)
        poses = self.world_from(captures)
        times = self.table["capture_time"][captures]
        key_from_scans = np.linalg.inv(poses[0]) @ poses
        key_from_scans[0] = np.eye(4)
        return merge(scans, columns, key_from_scans, 1e-6 * (times[0] - times), drop_near)
