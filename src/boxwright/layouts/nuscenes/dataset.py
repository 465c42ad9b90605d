"""nuScenes' tables and sensor files, read as they are."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Self

import numpy as np

from boxwright.data.dataset import MOST_TILT, NO_SENSOR, TILTED, Dataset
from boxwright.data.frame import Frame
from boxwright.data.io.clouds import require_rows
from boxwright.data.io.description import NAME, find_description
from boxwright.data.io.scans import Scans, is_bin
from boxwright.data.listing import Listing
from boxwright.errors import InputError, require
from boxwright.geometry import Array, Boxes, quaternion_yaws, rotation_matrices
from boxwright.layouts.nuscenes import official
from boxwright.layouts.nuscenes.captures import COLUMNS, Captures
from boxwright.layouts.nuscenes.index import load_index
from boxwright.layouts.nuscenes.splits import Splits, pick_version, table_folders
from boxwright.layouts.nuscenes.tables import KINDS, strings, table_path
from boxwright.omissions import Reason, record

_NO_VELOCITY = Reason(
    "no-velocity",
    "labels in tracks have no velocity, since their neighbours are over 1.5 seconds away",
    f"If they are nearer, mend the timestamps, or give their time_unit in {NAME}.",
    notable=0.5,
)
_UNKNOWN_MEMBERS = Reason(
    "unpaired", "names in a split are not in the tables", "Mend the list, or add their scenes."
)


class NuScenesDataset(Dataset):
    """The keyframes of one split. Sensor files are read only when their contents are used.

    nuScenes' categories go by the names of its ten detection classes, and any other by its own.
    """

    def __init__(self, root: Path, split: str | None = None) -> None:
        self.folder = pick_version(table_folders(root), split).resolve()
        # The sensor files are beside the tables' folder, or in Lyft's layout one level further up.
        homes = [self.folder.parent]
        if self._nested(root):
            homes.append(self.folder.parent.parent)
        description, self._toml = find_description(*homes[::-1], self.folder)
        self.index = index = load_index(self.folder, description, self._toml)
        inner = Path(*strings(index["capture_file"][index["sample_scan"][:1]])).parts[:1]
        self.root = next((home for home in homes if home.joinpath(*inner).exists()), homes[0])
        self._captures = Captures(index, self.root)
        self.scans = Scans(self._captures.some_scans, description, self._toml, COLUMNS)

        self.scene_names = strings(index["scene_name"])
        self._splits = Splits(self.folder, homes, self.scene_names)
        default = "val" if self.has_split("val") else "test" if self.has_split("test") else "all"
        self.split = self._splits.official_name(split or default)
        self.samples = np.flatnonzero(self._chosen(split or default))
        self.ids = strings(index["sample_token"][self.samples])

        categories = strings(index["category_names"])
        names = [official.CLASS_OF_CATEGORY.get(name, name) for name in categories]
        others = {name for name in categories if name not in official.CLASS_OF_CATEGORY}
        self.background_classes = official.UNSCORED if names != categories else ()
        self.is_official = names != categories and others <= set(official.UNSCORED)
        self._name_categories(names, official.CLASSES if self.is_official else ())
        self.attributes = strings(index["attribute_names"])

    @staticmethod
    def recognises(root: Path) -> bool:
        return bool(table_folders(root))

    @property
    def scored_classes(self) -> tuple[str, ...]:
        """The ten of the benchmark, or all of a dataset that has categories of its own."""
        return tuple(name for name in self.classes if name not in self.background_classes)

    def renamed(self, names: Mapping[str, str]) -> Self:
        """With each class in `names`, in any letter case, under its new name."""
        changes = {old.casefold(): new for old, new in names.items()}
        other = copy.copy(self)
        spellings = {name.casefold(): name for name in self.classes}
        new = [changes.get(name.casefold(), name) for name in self.classes]
        new = [spellings.get(name.casefold(), name) for name in new]
        other._name_categories([new[label] for label in self._labels], new)
        return other

    def _name_categories(self, names: list[str], first: Iterable[str]) -> None:
        self.classes = tuple(dict.fromkeys([*first, *names]))
        self._labels = np.array([self.classes.index(name) for name in names], np.int64)

    @property
    def point_fields(self) -> tuple[str, ...]:
        return *(name for name in super().point_fields if name != "age"), "age"

    @property
    def stored_fields(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*super().stored_fields, "age"]))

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

    def has_labels(self, index: int) -> bool:
        return self.is_labelled

    def frame(self, index: int) -> Frame:
        sample, table, form = self.samples[index], self.index, self.scans.format
        captures = self._captures.images(sample)
        poses = self._captures.world_from(np.append(table["sample_scan"][sample], captures))
        cameras = map(self._captures.camera, captures.tolist(), np.linalg.inv(poses[1:]) @ poses[0])
        channels = strings(table["rig_channel"][table["capture_rig"][captures]])
        return Frame(
            self.ids[index],
            partial(self._captures.read_points, form, sample),
            self._boxes(index, poses[0]) if self.is_labelled else None,
            dict(sorted(zip(channels, cameras, strict=True), key=lambda named: named[0])),
            self.scene_names[table["sample_scene"][sample]],
            1e-6 * float(table["sample_time"][sample]),
            poses[0],
            self.point_fields,
            form.declared_scale,
            form.intensities,
        )

    def all_ids(self) -> list[str]:
        """The token of every sample in the tables, in any split."""
        return strings(self.index["sample_token"])

    def instance_token(self, track_id: int) -> str:
        """The token of the instance that a label's track id stands for."""
        return self.index["instance_token"][track_id].decode()

    def world_from_lidar(self, index: int) -> Array:
        return self._captures.world_from(self.index["sample_scan"][self.samples[index]])

    def boxes(self, index: int) -> Boxes:
        self._require_labels()
        return self._boxes(index, self.world_from_lidar(index))

    def _boxes(self, index: int, world_from_lidar: Array) -> Boxes:
        rows = self._rows(index)
        source = f"sample {self.ids[index]}"
        ups = (
            rotation_matrices(self.index["label_pose"][rows, 3:])[..., 2] @ world_from_lidar[:3, 2]
        )
        record(TILTED, source, (ups < np.cos(MOST_TILT)).sum(), len(ups))
        speeds = self.index["label_velocity"][rows][self.index["label_linked"][rows], 0]
        record(_NO_VELOCITY, source, np.isnan(speeds).sum(), len(speeds))
        return self._world_boxes(rows).to_frame(world_from_lidar)

    def listing(self) -> tuple[Listing, Array]:
        """Every frame's labels in world coordinates, and their (N, 4) whole rotations."""
        self._require_labels()
        starts = self.index["sample_labels"][self.samples]
        counts = self.index["sample_labels"][self.samples + 1] - starts
        rows = np.arange(counts.sum()) + np.repeat(starts - counts.cumsum() + counts, counts)
        frames = np.repeat(np.arange(len(self)), counts)
        return Listing(frames, self._world_boxes(rows)), self.index["label_pose"][rows, 3:]

    def label_record(self, index: int) -> str:
        rows = self._rows(index)
        names = ("label_pose", "label_size")
        return sha256(b"".join(self.index[name][rows].tobytes() for name in names)).hexdigest()

    def sensor_path(self, index: int, sensor: str) -> Path | None:
        sample = self.samples[index]
        scan = [self.index["sample_scan"][sample]]
        captures = scan if sensor == "lidar" else self._captures.images(sample).tolist()
        return self._captures.path(captures[0]) if captures else None

    def check_scans(self, index: int, sweeps: int) -> None:
        for path in map(self._captures.path, self._captures.sweeps(self.samples[index], sweeps)):
            require(path.is_file(), f"{path}: no such scan")
            if is_bin(path):
                require_rows(path, self.scans.format.columns)

    def sources(self) -> list[Path]:
        scans = map(self._captures.path, self.index["sample_scan"][self.samples])
        return [*(table_path(self.folder, kind) for kind in KINDS), self._toml, *scans]

    def owns(self, paths: Sequence[Path]) -> list[Path]:
        """Also the tables that are never read."""
        unread = [
            self.folder / f"{name}.json" for name in ("log", "map", "visibility", "attribute")
        ]
        return super().owns(paths) + [path for path in paths if path in unread]

    def subset(self, indices: Iterable[int]) -> Self:
        indices = list(indices)
        part = super().subset(indices)
        part.samples = self.samples[indices]
        return part

    def trainable(self) -> Self:
        self._require_labels()
        return self

    def present(self, sensor: str) -> Self:
        """A scene is left out only if it has none of them."""
        paths = [self.sensor_path(index, sensor) for index in range(len(self))]
        scenes = self.scenes
        kept = np.isin(scenes, scenes[[bool(path and path.is_file()) for path in paths]])
        names = [self.scene_names[scene] for scene in np.unique(scenes[~kept])]
        record(NO_SENSOR, self.split, (~kept).sum(), len(self), names)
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
        record(_UNKNOWN_MEMBERS, f"{source} {split}", len(unknown), len(set(names)), unknown)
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
