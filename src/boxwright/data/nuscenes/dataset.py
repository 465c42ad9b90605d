"""nuScenes' tables and sensor files, read as they are."""

from collections.abc import Iterable
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Self

import numpy as np

from boxwright.console import note
from boxwright.data.dataset import Dataset
from boxwright.data.frame import Frame
from boxwright.data.listing import Listing
from boxwright.data.nuscenes import official
from boxwright.data.nuscenes.index import load_index
from boxwright.data.nuscenes.splits import Splits, pick_version, table_folders
from boxwright.data.nuscenes.tables import KINDS, strings, table_path
from boxwright.data.sensors import image_size, read_scan, require_scan
from boxwright.errors import InputError, require
from boxwright.geometry import Array, Boxes, Camera, pose_matrices, quaternion_yaws

_STORED_FIELDS = ("x", "y", "z", "intensity", "ring")


class NuScenesDataset(Dataset):
    """The keyframes of one split. Sensor files are read only when their contents are used.

    nuScenes' categories go by the names of its ten detection classes, and any other by its own.
    """

    layout = "nuscenes"
    point_fields = ("x", "y", "z", "intensity", "age")

    def __init__(self, root: Path, split: str | None = None) -> None:
        self.folder = pick_version(table_folders(root), split).resolve()
        self.index = index = load_index(self.folder)
        # The sensor files are beside the tables' folder, or in Lyft's layout one level further up.
        homes = [self.folder.parent, *[self.folder.parent.parent] * self._nested(root)]
        inner = Path(*strings(index["capture_file"][index["sample_scan"][:1]])).parts[:1]
        self.root = next((home for home in homes if home.joinpath(*inner).exists()), homes[0])

        self.scene_names = strings(index["scene_name"])
        self._splits = Splits(self.folder, homes, self.scene_names)
        default = "val" if self.has_split("val") else "test" if self.has_split("test") else "all"
        self.split = self._splits.official_name(split or default)
        self.samples = np.flatnonzero(self._chosen(split or default))
        self.ids = strings(index["sample_token"][self.samples])

        categories = strings(index["category_names"])
        names = [official.CLASS_OF_CATEGORY.get(name, name) for name in categories]
        self.is_official = names != categories
        self.classes = tuple(dict.fromkeys([*official.CLASSES * self.is_official, *names]))
        self._labels = np.array([self.classes.index(name) for name in names], np.int64)
        self.attributes = strings(index["attribute_names"])

    @staticmethod
    def recognises(root: Path) -> bool:
        return bool(table_folders(root))

    @property
    def scored_classes(self) -> tuple[str, ...]:
        """The ten of the benchmark, or every category of a dataset that has its own."""
        return official.CLASSES if self.is_official else self.classes

    @property
    def tracked_classes(self) -> tuple[str, ...]:
        left_out = official.UNTRACKED * self.is_official
        return tuple(sorted(name for name in self.scored_classes if name not in left_out))

    @property
    def is_labelled(self) -> bool:
        return len(self.index["label_pose"]) > 0

    @property
    def scenes(self) -> Array:
        """Each frame's scene, as an index into `scene_names`."""
        return self.index["sample_scene"][self.samples]

    @property
    def microseconds(self) -> Array:
        return self.index["sample_time"][self.samples]

    @property
    def ego_positions(self) -> Array:
        """(frames, 3): where the vehicle was at each LiDAR keyframe."""
        return self.index["capture_ego"][self.index["sample_scan"][self.samples], :3]

    def __getitem__(self, index: int) -> Frame:
        sample, table = self.samples[index], self.index
        captures = self._cameras(sample)
        poses = self._world_from(np.append(table["sample_scan"][sample], captures))
        cameras = map(self._camera, captures.tolist(), np.linalg.inv(poses[1:]) @ poses[0])
        channels = strings(table["rig_channel"][table["capture_rig"][captures]])
        return Frame(
            self.ids[index],
            partial(self._read_points, sample),
            self._world_boxes(self._rows(index)).to_frame(poses[0]) if self.is_labelled else None,
            dict(sorted(zip(channels, cameras, strict=True), key=lambda named: named[0])),
            self.scene_names[table["sample_scene"][sample]],
            1e-6 * float(table["sample_time"][sample]),
            poses[0],
            self.point_fields,
        )

    def all_ids(self) -> list[str]:
        """The token of every sample in the tables, in any split."""
        return strings(self.index["sample_token"])

    def instance_token(self, track_id: int) -> str:
        """The token of the instance that a label's track id stands for."""
        return self.index["instance_token"][track_id].decode()

    def world_from_lidar(self, index: int) -> Array:
        return self._world_from(self.index["sample_scan"][self.samples[index]])

    def boxes(self, index: int) -> Boxes:
        self._require_labels()
        return self._world_boxes(self._rows(index)).to_frame(self.world_from_lidar(index))

    def listing(self) -> tuple[Listing, Array]:
        """Every frame's labels in world coordinates, and their (N, 4) whole rotations."""
        self._require_labels()
        starts = self.index["sample_labels"][self.samples]
        counts = self.index["sample_labels"][self.samples + 1] - starts
        rows = np.arange(counts.sum()) + np.repeat(starts - counts.cumsum() + counts, counts)
        frames = np.repeat(np.arange(len(self)), counts)
        return Listing(frames, self._world_boxes(rows)), self.index["label_pose"][rows, 3:]

    def label_record(self, index: int) -> str:
        rows, names = self._rows(index), ("label_pose", "label_size")
        return sha256(b"".join(self.index[name][rows].tobytes() for name in names)).hexdigest()

    def has_scan(self, index: int) -> bool:
        return self._path(self.index["sample_scan"][self.samples[index]]).is_file()

    def check_scans(self, index: int, sweeps: int) -> None:
        for capture in self._sweeps(self.samples[index], sweeps):
            require_scan(self._path(capture), _STORED_FIELDS)

    def sources(self) -> list[Path]:
        scans = map(self._path, self.index["sample_scan"][self.samples])
        return [*(table_path(self.folder, kind) for kind in KINDS), *scans]

    def subset(self, indices: Iterable[int]) -> Self:
        indices = list(indices)
        part = super().subset(indices)
        part.samples = self.samples[indices]
        return part

    def trainable(self) -> Self:
        self._require_labels()
        return self

    def present(self, sensor: str) -> Self:
        captures = self.index["sample_scan"][self.samples]
        if sensor == "camera":
            captures = [
                np.append(self._cameras(s), c)[0]
                for s, c in zip(self.samples.tolist(), captures, strict=True)
            ]  # type: ignore[assignment]
        paths = list(map(self._path, captures))
        scenes = self.scenes
        kept = np.isin(scenes, scenes[[path.is_file() for path in paths]])
        if not kept.all():
            note(
                f"Leaving out {len(set(scenes[~kept]))} scenes of split {self.split!r} that have "
                f"none of their {sensor} files, such as {paths[kept.argmin()]}."
            )
        return self.subset(np.flatnonzero(kept))

    def has_split(self, split: str) -> bool:
        return self._splits.members(split) is not None

    @property
    def split_hint(self) -> str:
        return f'write {{"val": [scene names]}} to {self._splits.file}'

    def _nested(self, root: Path) -> bool:
        return self.folder.parent.name == self.folder.name or self.folder.parents[1:2] == (
            root.resolve(),
        )

    def _chosen(self, split: str) -> Array:
        """Whether each sample of the tables is in the split."""
        everything = np.ones(len(self.index["sample_scene"]), bool)
        members = self._splits.members(split)
        if members is None and split in ("all", "trainval"):
            return everything
        if members is None and split == "train":
            return ~self._chosen("val") if self.has_split("val") else everything
        source, names = members or ("", [name.strip() for name in split.split(",")])
        tokens = self.index["sample_token"]
        if unknown := set(names) - set(self.scene_names):
            unknown -= set(self.all_ids())
        if unknown and not source:
            known = ["all", *(name for name in official.SPLITS if self.has_split(name))]
            raise InputError(
                f"{self.folder}: has no split or scene {min(unknown)!r}. Give one of "
                f"{', '.join(known)}, scene names with commas, or a key of {self._splits.file.name}"
            )
        require(
            len(unknown) < max(len(set(names)), 1),
            f"{source}: split {split!r} lists no scene or sample of {self.folder}",
        )
        if unknown:
            note(f"{source}: {len(unknown)} names are not in the tables, such as {min(unknown)!r}.")
        scenes = np.isin(self.scene_names, names)[self.index["sample_scene"]]
        return scenes | np.isin(tokens, [name.encode() for name in names])

    def _require_labels(self) -> None:
        require(self.is_labelled, f"{self.folder / 'sample_annotation.json'}: holds no labels")

    def _rows(self, index: int) -> slice:
        return slice(*self.index["sample_labels"][self.samples[index] :][:2])

    def _world_boxes(self, rows: slice | Array) -> Boxes:
        table, pose = self.index, self.index["label_pose"][rows]
        sizes, instances = table["label_size"][rows][:, [1, 0, 2]], table["label_instance"][rows]
        levels = strings(table["visibility_names"])
        return Boxes(
            np.column_stack([pose[:, :3], sizes, quaternion_yaws(pose[:, 3:])]),
            self._labels[table["instance_category"][instances]],
            self.classes,
            velocities=table["label_velocity"][rows].copy(),
            track_ids=instances.astype(np.int64),
            attributes=np.array([*self.attributes, ""], object)[table["label_attribute"][rows]],
            visibility=np.array([*levels, ""], object)[table["label_visibility"][rows]],
            lidar_points=table["label_lidar_points"][rows].copy(),
            radar_points=table["label_radar_points"][rows].copy(),
        )

    def _world_from(self, captures: Array) -> Array:
        """The sensors' poses, each at the time of its own capture."""
        rigs = self.index["rig_pose"][self.index["capture_rig"][captures]]
        both = np.stack([self.index["capture_ego"][captures], rigs])
        world_from_ego, ego_from_sensor = pose_matrices(both[..., :3], both[..., 3:])
        return world_from_ego @ ego_from_sensor

    def _cameras(self, sample: int) -> Array:
        captures = np.arange(*self.index["sample_captures"][sample : sample + 2])
        return captures[self.index["rig_is_camera"][self.index["capture_rig"][captures]]]

    def _path(self, capture: int) -> Path:
        return self.root / self.index["capture_file"][capture].decode()

    def _camera(self, capture: int, cam_from_lidar: Array) -> Camera:
        intrinsic = self.index["rig_intrinsic"][self.index["capture_rig"][capture]]
        path, (width, height) = self._path(capture), self.index["capture_size"][capture].tolist()
        size = (width, height) if width or not path.is_file() else image_size(path)
        return Camera(np.hstack([intrinsic, np.zeros((3, 1))]), cam_from_lidar, size, path)

    def _sweeps(self, sample: int, count: int) -> Array:
        require(count >= 1, f"sweeps must be 1 or more, not {count}")
        captures = [self.index["sample_scan"][sample]]
        while len(captures) < count and (earlier := self.index["capture_prev"][captures[-1]]) >= 0:
            captures.append(earlier)
        return np.array(captures)

    def _read_points(self, sample: int, sweeps: int, drop_near: bool) -> Array:
        from boxwright.data.nuscenes.sweeps import merge  # Numba is slow to import

        captures = self._sweeps(sample, sweeps)
        scans = [read_scan(self._path(capture), _STORED_FIELDS) for capture in captures]
        poses, times = self._world_from(captures), self.index["capture_time"][captures]
        key_from_scans = np.linalg.inv(poses[0]) @ poses
        key_from_scans[0] = np.eye(4)
        return merge(scans, key_from_scans, 1e-6 * (times[0] - times), drop_near)
