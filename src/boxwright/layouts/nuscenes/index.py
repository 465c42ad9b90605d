"""The tables as flat arrays, joined by row number. They are built once and then mapped.

Samples are ordered by scene and then by time. A name's prefix says what its rows are:

- `scene_`, `sample_`, `instance_`, `rig_` (calibrated sensors), and `*_names` for the small tables
- `capture_`: the main LiDAR's scans and the cameras' keyframes, ordered by sample
- `label_`: the annotations, ordered by sample
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from boxwright.console import note
from boxwright.data.io.cache import Chunks, MappedArrays, cached
from boxwright.data.io.clock import SECONDS, time_unit
from boxwright.data.io.description import Description
from boxwright.errors import InputError, require
from boxwright.geometry import Array
from boxwright.layouts.nuscenes import tables as t
from boxwright.layouts.nuscenes.tables import Table, column, look_up, poses, texts

_VERSION = 2
_MAX_GAP = 1.5  # seconds to a neighbouring annotation, beyond which a velocity is unknown


def load_index(folder: Path, description: Description, toml: Path) -> MappedArrays:
    """Its times are microseconds. `description` is from the file `toml`."""
    paths = [t.table_path(folder, kind) for kind in t.KINDS]
    for path in paths:
        require(path.is_file(), f"{path}: no such table")

    def build() -> Chunks:
        if sum(path.stat().st_size for path in paths) > 3e8:
            note(f"Indexing the tables in {folder}. Later commands reuse the index.")
        return _Builder(folder, description, toml).chunks()

    identity = _VERSION, folder.resolve(), description.time_unit, description.lidar
    return cached("nuscenes", identity, paths, build)


class _Builder:
    def __init__(self, folder: Path, description: Description, toml: Path) -> None:
        self.folder = folder
        self.scenes = Table(folder, t.Scene)
        rows = Table(folder, t.Sample).rows
        scenes = self.scenes.find(rows, "scene_token")
        times = column(rows, "timestamp")
        order = np.lexsort((times, scenes))
        self.samples = Table(folder, t.Sample, [rows[i] for i in order])
        self.lidar = description.lidar
        self.toml = toml
        table = t.table_path(folder, t.Sample)
        unit = description.time_unit or time_unit(times, scenes, "us", table, toml)
        self.scene_of, self.times = scenes[order], SECONDS[unit] / SECONDS["us"] * times[order]

        # Tables may hold only part of a scene. Links within it may then lead to the other part.
        known = {"", *self.samples.places}
        ends = ((row.first_sample_token, row.last_sample_token) for row in self.scenes.rows)
        cut = np.array([not known.issuperset(pair) for pair in ends], bool)
        cut[scenes[[row.prev not in known or row.next not in known for row in rows]]] = True
        self.in_cut_scene = cut[self.scene_of]

    def chunks(self) -> Iterator[dict[str, Array]]:
        yield {
            "scene_name": texts(row.name for row in self.scenes.rows),
            "sample_token": texts(self.samples.places),
            "sample_scene": self.scene_of,
            "sample_time": self.times,
        }
        yield self._captures()
        yield self._labels()

    def _starts(self, samples: Array) -> Array:
        return np.searchsorted(samples, np.arange(len(self.times) + 1))

    def _links(
        self, kind: type[t.Row], places: dict[str, int], field: str, to: list[str], samples: Array
    ) -> Array:
        """Where each row's `prev` or `next` is among the table's own rows, or -1."""
        found = look_up(places, to)
        for i in np.flatnonzero((found == t.OUTSIDE) & ~self.in_cut_scene[samples])[:1]:
            row = next(token for token, place in places.items() if place == i)
            raise t.dangling(t.table_path(self.folder, kind), kind.table, row, field, to[i])
        return np.maximum(found, -1)

    def _microseconds(self, times: Array, keyframes: Array) -> Array:
        """Of captures, whose unit is the one that puts the keyframes at their samples' times."""
        factors = sorted((s / SECONDS["us"] for s in SECONDS.values()), key=lambda f: f != 1)
        return times * min(factors, key=lambda f: abs(f * times[keyframes] - self.times).sum())

    def _main_lidar(self, lidars: list[str]) -> str:
        if not self.lidar and len(lidars) < 2:
            return lidars[0] if lidars else "LIDAR_TOP"
        main = self.lidar or "LIDAR_TOP"
        require(
            main in lidars,
            f"{self.folder}: has the LiDARs {', '.join(lidars)}, of which one is read. Name it in "
            f'{self.toml}, as in lidar = "{min(lidars, default=main)}"',
        )
        return main

    def _captures(self) -> dict[str, Array]:
        sensors, rigs = Table(self.folder, t.Sensor), Table(self.folder, t.Calibration)
        mounted = [sensors.rows[i] for i in sensors.find(rigs.rows, "sensor_token")]
        main = self._main_lidar(sorted({r.channel for r in mounted if r.modality == "lidar"}))
        is_lidar = np.array([row.channel == main for row in mounted], bool)
        is_camera = np.array([row.modality == "camera" for row in mounted], bool)
        intrinsics = np.zeros((len(mounted), 3, 3))
        for i in np.flatnonzero(is_camera):
            matrix = rigs.rows[i].camera_intrinsic or []
            where = f"{rigs.path}: row {rigs.rows[i].token}"
            require(len(matrix) == 3, f"{where} is a camera with no 3×3 camera_intrinsic")
            intrinsics[i] = matrix

        rows: list[t.Capture] = []
        for batch in t.read_batches(self.folder, t.Capture):
            rig = rigs.find(batch, "calibrated_sensor_token")
            wanted = is_lidar[rig] | (is_camera[rig] & column(batch, "is_key_frame", bool))
            rows.extend(batch[i] for i in np.flatnonzero(wanted).tolist())
        samples = self.samples.find(rows, "sample_token")
        order = np.argsort(samples, kind="stable")
        rows = [rows[i] for i in order.tolist()]
        samples = samples[order]
        rig = rigs.find(rows, "calibrated_sensor_token")
        earlier = [
            row.prev * lidar for row, lidar in zip(rows, is_lidar[rig].tolist(), strict=True)
        ]
        places = Table(self.folder, t.Capture, rows).places

        keys = np.flatnonzero(is_lidar[rig] & column(rows, "is_key_frame", bool))
        scans = np.full(len(self.times), -1)
        scans[samples[keys]] = keys
        for i in np.flatnonzero(scans < 0)[:1]:
            path = t.table_path(self.folder, t.Capture)
            token = self.samples.rows[i].token
            raise InputError(f"{path}: has no {main} keyframe for sample {token}")
        return {
            "rig_channel": texts(row.channel for row in mounted),
            "rig_is_camera": is_camera,
            "rig_pose": poses(self.folder, rigs.rows),
            "rig_intrinsic": intrinsics,
            "sample_scan": scans,
            "sample_captures": self._starts(samples),
            "capture_rig": rig,
            "capture_time": self._microseconds(column(rows, "timestamp"), scans),
            "capture_file": texts(row.filename for row in rows),
            "capture_size": np.array([(r.width or 0, r.height or 0) for r in rows], np.int32),
            "capture_prev": self._links(t.Capture, places, "prev", earlier, samples),
            "capture_ego": self._ego_poses(rows),
        }

    def _ego_poses(self, captures: list[t.Capture]) -> Array:
        wanted = {row.ego_pose_token for row in captures}
        batches = t.read_batches(self.folder, t.Pose)
        table = Table(self.folder, t.Pose, [r for b in batches for r in b if r.token in wanted])
        return poses(self.folder, table.rows)[table.find(captures, "ego_pose_token")]

    def _labels(self) -> dict[str, Array]:
        folder = self.folder
        instances = Table(self.folder, t.Instance)
        categories, attributes = Table(folder, t.Category), Table(folder, t.Attribute)
        levels = Table(folder, t.Visibility)
        batches = []
        places = dict[str, int]()
        links: dict[str, list[str]] = {"prev": [], "next": []}
        for rows in t.read_batches(folder, t.Annotation):
            firsts = [row.attribute_tokens[0] if row.attribute_tokens else "" for row in rows]
            batches.append(
                {
                    "sample": self.samples.find(rows, "sample_token"),
                    "instance": instances.find(rows, "instance_token"),
                    "attribute": attributes.resolve(rows, "attribute", firsts, optional=True),
                    "visibility": levels.find(rows, "visibility_token", optional=True),
                    "pose": poses(folder, rows),
                    "size": column(rows, "size", width=3),
                    "lidar_points": column(rows, "num_lidar_pts", np.int64),
                    "radar_points": column(rows, "num_radar_pts", np.int64),
                }
            )
            places.update((row.token, i) for i, row in enumerate(rows, len(links["prev"])))
            links["prev"].extend(row.prev for row in rows)
            links["next"].extend(row.next for row in rows)
        labels = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        samples = labels.pop("sample")
        path = t.table_path(folder, t.Annotation)
        require(len(places) == len(samples), f"{path}: a token is on more than one row")
        for i in np.flatnonzero((labels["size"] <= 0).any(axis=1))[:1]:
            raise InputError(f"{path}: row {list(places)[i]} has a size of 0 or less")
        before, after = (
            self._links(t.Annotation, places, *link, samples) for link in links.items()
        )
        labels["velocity"] = _velocities(labels["pose"], 1e-6 * self.times[samples], before, after)
        if not (labels["lidar_points"].any() or labels["radar_points"].any()):
            labels["lidar_points"][:] = -1  # as converters write that do not count
        labels["linked"] = (before >= 0) | (after >= 0)
        order = np.argsort(samples, kind="stable")
        return {f"label_{name}": values[order] for name, values in labels.items()} | {
            "sample_labels": self._starts(samples[order]),
            "instance_token": texts(instances.places),
            "instance_category": categories.find(instances.rows, "category_token"),
            "category_names": texts(row.name for row in categories.rows),
            "attribute_names": texts(row.name for row in attributes.rows),
            "visibility_names": texts(row.level for row in levels.rows),
        }


def _velocities(positions: Array, seconds: Array, before: Array, after: Array) -> Array:
    """The motion from each label's previous to its next, one-sided at the ends of a track."""
    own = np.arange(len(positions))
    first, last = np.where(before < 0, own, before), np.where(after < 0, own, after)
    span = seconds[last] - seconds[first]
    known = (span != 0) & (span <= _MAX_GAP * (1 + ((before >= 0) & (after >= 0))))
    return (positions[last, :2] - positions[first, :2]) / np.where(known, span, np.nan)[:, None]
