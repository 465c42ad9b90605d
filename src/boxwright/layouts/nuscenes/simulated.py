"""Writing simulated drives in nuScenes' layout."""

import os
from collections import defaultdict
from functools import partial
from hashlib import md5
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from PIL import Image

from boxwright import ops
from boxwright.console import progress
from boxwright.data.simulator.camera import render
from boxwright.data.simulator.drive import Drive
from boxwright.data.simulator.lidar import AROUND, scan
from boxwright.data.simulator.output import new_dataset
from boxwright.errors import require
from boxwright.files import read_ahead
from boxwright.geometry import (
    Array,
    Camera,
    pose_matrices,
    transform_points,
    yaw_quaternions,
)
from boxwright.layouts.nuscenes import official

Tables = dict[str, list[dict[str, Any]]]

_CATEGORIES = {
    "Car": "vehicle.car",
    "Van": "vehicle.car",
    "Truck": "vehicle.truck",
    "Bus": "vehicle.bus.rigid",
    "Trailer": "vehicle.trailer",
    "Digger": "vehicle.construction",
    "Pedestrian": "human.pedestrian.adult",
    "Motorcyclist": "vehicle.motorcycle",
    "Cyclist": "vehicle.bicycle",
    "Cone": "movable_object.trafficcone",
    "Barrier": "movable_object.barrier",
}
_LEVELS = {"v0-40": 0, "v40-60": 0.4, "v60-80": 0.6, "v80-100": 0.8}
_FRAME, _SWEEP = 500_000, 50_000  # microseconds
_IMAGE_SIZE = (400, 225)
_LABEL_RANGE = 60.0  # metres
_LOOSE = np.array([0, 0, 0.025, 0.1, 0.1, 0.05, 0])  # labels hold the points on a thing's surface


class _Mount(NamedTuple):
    position: tuple[float, float, float]  # on the vehicle
    heading: float  # degrees
    pitch: float  # degrees about the sensor's own x axis
    focal_length: float = 0  # in image widths; 0 for the LiDAR
    delay: int = 0  # microseconds after the LiDAR's keyframe

    @property
    def rotation(self) -> Array:
        """The quaternion of the pitch, followed by the turn to the heading."""
        half = np.radians([self.heading - 90, self.pitch]) / 2
        c, cp = np.cos(half)
        s, sp = np.sin(half)
        return np.array([c * cp, c * sp, s * sp, s * cp])

    @property
    def intrinsic(self) -> Array:
        (width, height), focal = _IMAGE_SIZE, self.focal_length * _IMAGE_SIZE[0]
        return np.array([[focal, 0, width / 2], [0, focal, height * 0.54], [0, 0, 1]])


# As on nuScenes' vehicles, the LiDAR's y points forwards, and each camera fires as it passes.
_RIG = {
    "LIDAR_TOP": _Mount((0.94, 0, 1.84), 0, 1.0),
    "CAM_FRONT_LEFT": _Mount((1.52, 0.49, 1.5), 55, -90, 0.79, -43_000),
    "CAM_FRONT": _Mount((1.7, 0, 1.5), 0, -90, 0.79, -35_000),
    "CAM_FRONT_RIGHT": _Mount((1.55, -0.49, 1.5), -55, -90, 0.79, -27_000),
    "CAM_BACK_RIGHT": _Mount((1.0, -0.48, 1.56), -110, -90, 0.79, -20_000),
    "CAM_BACK": _Mount((0.03, 0, 1.58), 180, -90, 0.5, -10_000),
    "CAM_BACK_LEFT": _Mount((1.0, 0.48, 1.56), 110, -90, 0.79, -1_000),
}


def simulate_nuscenes(
    out: Path,
    train: int,
    val: int,
    seed: int = 0,
    force: bool = False,
    *,
    scene_frames: int = 10,
    sweeps: int = 10,
) -> None:
    """Write `train` and `val` keyframes, in scenes that bear the names of the official splits.

    The same seed gives the same files. A keyframe has `sweeps` scans, its own included, and a
    scene's first has half as many.
    """
    jobs = []
    for split, total in {"train": train, "val": val}.items():
        names = official.SPLITS[split]
        starts = range(0, total, scene_frames)
        require(
            len(starts) <= len(names),
            f"{total} frames need over the {len(names)} scenes of {split}; raise --scene-frames",
        )
        jobs += [
            (name, min(scene_frames, total - s)) for name, s in zip(names, starts, strict=False)
        ]
    with new_dataset(out, force) as root:
        for folder in "maps", "v1.0-trainval", "sweeps/LIDAR_TOP", *(f"samples/{c}" for c in _RIG):
            (root / folder).mkdir(parents=True)
        Image.new("L", (1, 1)).save(root / "maps/blank.png")
        tables = _fixed_tables()
        write = partial(_write_scene, root, seed, sweeps)
        for scene in progress(
            read_ahead(write, jobs, os.cpu_count() or 1), "Simulating", len(jobs)
        ):
            for name, rows in scene.items():
                tables[name] += rows
        for name, rows in tables.items():
            (root / f"v1.0-trainval/{name}.json").write_bytes(msgspec.json.encode(rows))


def _token(*key: object) -> str:
    return md5("/".join(map(str, key)).encode(), usedforsecurity=False).hexdigest()


def _fixed_tables() -> Tables:
    def named(names: Any) -> list[dict[str, Any]]:
        return [{"token": _token(name), "name": name, "description": ""} for name in names]

    log = {"logfile": "simulated", "vehicle": "", "date_captured": "", "location": "simulated"}
    blank = {"category": "semantic_prior", "filename": "maps/blank.png"}
    return {
        "attribute": named(official.ATTRIBUTES),
        "category": named(dict.fromkeys(_CATEGORIES.values())),
        "visibility": [
            {"token": str(k), "level": level, "description": ""}
            for k, level in enumerate(_LEVELS, 1)
        ],
        "log": [{"token": _token("log"), **log}],
        "map": [{"token": _token("map"), "log_tokens": [_token("log")], **blank}],
        "sensor": [
            {"token": _token(c), "channel": c, "modality": "camera" if m.focal_length else "lidar"}
            for c, m in _RIG.items()
        ],
        "calibrated_sensor": [
            {
                "token": _token("calibrated", channel),
                "sensor_token": _token(channel),
                "translation": mount.position,
                "rotation": mount.rotation.tolist(),
                "camera_intrinsic": mount.intrinsic.tolist() if mount.focal_length else [],
            }
            for channel, mount in _RIG.items()
        ],
    } | {
        name: []
        for name in ("scene", "sample", "sample_data", "ego_pose", "instance", "sample_annotation")
    }


def _write_scene(root: Path, seed: int, sweeps: int, job: tuple[str, int]) -> Tables:
    scene = _Scene(root, seed, *job)
    for frame in range(job[1]):
        scene.add_sample(frame * _FRAME, sweeps if frame else max(sweeps // 2, 1))
    return scene.tables()


def _linked(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    rows = [row | {"prev": "", "next": ""} for row in rows]
    for earlier, later in pairwise(rows):
        earlier["next"], later["prev"] = later["token"], earlier["token"]
    return rows


class _Scene:
    """Writes one drive's sensor files and gathers its rows. Times are microseconds into it."""

    def __init__(self, root: Path, seed: int, name: str, frames: int) -> None:
        number = int(name.removeprefix("scene-"))
        self.root = root
        self.name = name
        self.token = partial(_token, seed, name)
        self.rng = np.random.default_rng([seed, number])
        self.start = (150_000 + number) * 10**10
        self.drive = Drive(self.rng, 1e-6 * _FRAME * (frames - 1))
        self.samples: list[dict[str, Any]] = []
        self.poses: list[dict[str, Any]] = []
        self.captures: Tables = defaultdict(list)
        self.labels: dict[int, list[dict[str, Any]]] = defaultdict(list)

    def add_sample(self, time: int, sweeps: int) -> None:
        stamp = {"timestamp": self.start + time, "scene_token": self.token()}
        self.samples.append({"token": self.token(time), **stamp})
        for age in reversed(range(sweeps)):
            points, visibility = self._scan(time - age * _SWEEP, key=age == 0)
        self._label(time, points, visibility)
        for channel, mount in _RIG.items():
            if mount.focal_length:
                path, pose = self._capture(channel, time + mount.delay, key=True)
                street = self.drive.street(1e-6 * (time + mount.delay), pose[:3, 3], 0)
                turn = np.eye(4)
                turn[:3, :3] = pose[:3, :3].T
                camera = Camera(mount.intrinsic @ np.eye(3, 4), turn, _IMAGE_SIZE)
                Image.fromarray(render(street, camera, pose[:2, 3], self.rng)).save(
                    path, quality=90
                )

    def _capture(self, channel: str, time: int, key: bool) -> tuple[Path, Array]:
        """Record a sensor's row. Returns its file, and its pose in the world."""
        mount = _RIG[channel]
        token = self.token(channel, time)
        stamp = self.start + time
        position, heading = self.drive.ego(1e-6 * time)
        rotation = yaw_quaternions(np.array(heading))
        pose = {"translation": position.tolist(), "rotation": rotation.tolist()}
        self.poses.append({"token": token, "timestamp": stamp, **pose})
        camera = bool(mount.focal_length)
        name = f"{self.name}__{channel}__{stamp}.{'jpg' if camera else 'pcd.bin'}"
        file = f"{'samples' if key else 'sweeps'}/{channel}/{name}"
        row = {
            **{"token": token, "ego_pose_token": token, "timestamp": stamp, "is_key_frame": key},
            "sample_token": self.samples[-1]["token"],
            "calibrated_sensor_token": _token("calibrated", channel),
            "filename": file,
            "fileformat": "jpg" if camera else "pcd",
            **{"width": _IMAGE_SIZE[0] * camera, "height": _IMAGE_SIZE[1] * camera},
        }
        self.captures[channel].append(row)
        ego_from_sensor = pose_matrices(np.array(mount.position), mount.rotation)
        return self.root / file, pose_matrices(position, rotation) @ ego_from_sensor

    def _scan(self, time: int, key: bool) -> tuple[Array, Array]:
        """Write a scan. Returns its points in the world, and how much of each thing it sees."""
        path, pose = self._capture("LIDAR_TOP", time, key)
        street = self.drive.street(1e-6 * time, pose[:3, 3], np.arctan2(pose[1, 0], pose[0, 0]))
        seen = scan(street, self.rng, AROUND, np.radians(_RIG["LIDAR_TOP"].pitch))
        stored = np.column_stack([seen.points[:, :3], np.rint(255 * seen.points[:, 3]), seen.beams])
        stored.astype("<f4").tofile(path)
        return transform_points(pose, stored[: len(stored) * key, :3]), seen.visibility

    def _label(self, time: int, points: Array, visibility: Array) -> None:
        boxes = self.drive.boxes(1e-6 * time) + _LOOSE
        ego, _ = self.drive.ego(1e-6 * time)
        named = np.isin([thing.name for thing in self.drive.things], list(_CATEGORIES))
        near = np.flatnonzero(named & (np.hypot(*(boxes[:, :2] - ego[:2]).T) < _LABEL_RANGE))
        for i, count in zip(near, ops.points_in_boxes(points, boxes[near]).sum(1), strict=True):
            name = official.CLASS_OF_CATEGORY[_CATEGORIES[self.drive.things[i].name]]
            usual = official.USUAL_ATTRIBUTES.get(name)
            moving = int(self.drive.moving[i])
            row = {
                "token": self.token("label", i, time),
                "sample_token": self.token(time),
                "instance_token": self.token("instance", i),
                "visibility_token": str(np.digitize(visibility[i], list(_LEVELS.values()))),
                "attribute_tokens": [_token(usual[moving or "cycle" in name])] if usual else [],
                "translation": boxes[i, :3].tolist(),
                "size": boxes[i, [4, 3, 5]].tolist(),
                "rotation": yaw_quaternions(boxes[i, 6]).tolist(),
                **{"num_lidar_pts": int(count), "num_radar_pts": 0},
            }
            self.labels[int(i)].append(row)

    def tables(self) -> Tables:
        def ends(rows: list[dict[str, Any]], kind: str) -> dict[str, Any]:
            first, last = rows[0]["token"], rows[-1]["token"]
            return {
                f"first_{kind}_token": first,
                f"last_{kind}_token": last,
                f"nbr_{kind}s": len(rows),
            }

        scene = {"token": self.token(), "name": self.name, "log_token": _token("log")}
        return {
            "scene": [scene | {"description": "Simulated"} | ends(self.samples, "sample")],
            "sample": _linked(self.samples),
            "ego_pose": self.poses,
            "sample_data": [row for rows in self.captures.values() for row in _linked(rows)],
            "sample_annotation": [row for rows in self.labels.values() for row in _linked(rows)],
            "instance": [
                {
                    "token": self.token("instance", i),
                    "category_token": _token(_CATEGORIES[self.drive.things[i].name]),
                    **ends(rows, "annotation"),
                }
                for i, rows in self.labels.items()
            ],
        }
