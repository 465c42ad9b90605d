"""A folder of scans and label files, read as it is."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from boxwright.console import note
from boxwright.data.clouds import SUFFIXES, count_columns, read_cloud, usual_columns
from boxwright.data.folder.cameras import camera_names, image_path, read_camera
from boxwright.data.folder.rows import read_boxes
from boxwright.data.folder.sequence import Moment, read_moments
from boxwright.data.folder.tools import read_labelcloud, read_sustechpoints
from boxwright.data.frame import Frame
from boxwright.data.listed import ListedDataset, read_ids
from boxwright.data.sensors import IMAGE_SUFFIXES
from boxwright.errors import require
from boxwright.files import files_in, read_toml
from boxwright.geometry import Array, Boxes
from boxwright.settings import Positive, Settings

_HELD_OUT = 5  # one in this many frames or scenes, if no split is listed


class _Kind(NamedTuple):
    scans: str
    labels: str
    suffix: str
    read: Callable[[Path], Boxes]


_PLAIN = _Kind("points", "labels", ".txt", read_boxes)
_SUSTECHPOINTS = _Kind("lidar", "label", ".json", read_sustechpoints)
_LABELCLOUD = _Kind("pointclouds", "labels", ".json", read_labelcloud)


class Description(Settings, frozen=True):
    """`dataset.toml`, for what the files cannot say."""

    columns: tuple[str, ...] = ()
    intensity_scale: Positive | None = None
    frame_rate: Positive | None = None


class _Entry(NamedTuple):
    home: Path
    stem: str
    scan: Path | None
    moment: Moment = Moment()


class FolderDataset(ListedDataset):
    """Without lists in `ImageSets`, `val` is the last fifth of the labelled frames or scenes."""

    layout = "folder"

    def __init__(self, root: Path, split: str | None = None) -> None:
        self.root = self.folder = root
        self._kind, homes = _homes(root)
        file = root / "dataset.toml"
        self.description = read_toml(file, Description) if file.is_file() else Description()
        self._cameras = {home: camera_names(home) for home in homes}
        self._entries = self._timed({k: v for home in homes for k, v in self._found(home).items()})
        self.split = split or ("val" if self.has_split("val") else "all")
        self.ids = self._ids(self.split)

    @staticmethod
    def recognises(root: Path) -> bool:
        return bool(_homes(root)[1])

    @property
    def scenes(self) -> Array:
        moments = [self._entries[name].moment for name in self.ids]
        if any(moment.timestamp is None for moment in moments):
            return np.arange(len(self))
        return np.unique([moment.scene or "" for moment in moments], return_inverse=True)[1]

    @cached_property
    def point_fields(self) -> tuple[str, ...]:  # type: ignore[override]
        require(
            self._scans, f"{self.root / self._kind.scans}: holds no scans ({', '.join(SUFFIXES)})"
        )
        return read_cloud(self._scans[0], self._columns(self._scans[0])).fields

    def has_split(self, split: str) -> bool:
        return super().has_split(split) or (split in ("train", "val") and bool(self._held_out))

    def __getitem__(self, index: int) -> Frame:
        entry = self._entries[self.ids[index]]
        images = {n: image_path(entry.home, n, entry.stem) for n in self._cameras[entry.home]}
        return Frame(
            self.ids[index],
            partial(self._read_points, index),
            self.boxes(index) if self.has_labels(index) else None,
            {name: read_camera(entry.home, name, path) for name, path in images.items() if path},
            *entry.moment,
            self.point_fields if entry.scan else (),
            self.description.intensity_scale,
        )

    def moment(self, index: int) -> Moment:
        return self._entries[self.ids[index]].moment

    def boxes(self, index: int) -> Boxes:
        path = self.label_path(index)
        require(path.is_file(), f"{path}: no such file; a frame with no objects has an empty one")
        return self._kind.read(path)

    def label_record(self, index: int) -> str:
        boxes = self.boxes(index)
        return repr([boxes.names, boxes.geometry.round(6).tolist()])

    def check_scans(self, index: int, sweeps: int) -> None:
        self._read_points(index, sweeps, False)

    def present(self, sensor: str) -> Self:
        if sensor == "lidar":
            return self
        entries = [self._entries[name] for name in self.ids]
        whole = [
            bool(names := self._cameras[e.home])
            and all(image_path(e.home, n, e.stem) for n in names)
            for e in entries
        ]
        if not all(whole):
            note(
                f"Leaving out {whole.count(False)} of the {len(self)} frames of {self.split!r}, "
                f"such as {self.ids[whole.index(False)]}, which lack a calibrated camera's image."
            )
        return self.subset(np.flatnonzero(whole))

    def scan_path(self, index: int) -> Path:
        entry = self._entries[self.ids[index]]
        return entry.scan or entry.home / self._kind.scans / f"{entry.stem}.*"

    def label_path(self, index: int) -> Path:
        return self._label_of(self._entries[self.ids[index]])

    def has_image(self, index: int) -> bool:
        entry = self._entries[self.ids[index]]
        return any(image_path(entry.home, n, entry.stem) for n in self._cameras[entry.home])

    def label_files(self) -> list[Path]:
        folders = (home / self._kind.labels for home in self._cameras)
        files = (path for folder in folders for path in files_in(folder, ""))
        return [path for path in files if path.is_file() and path.name != "_classes.json"]

    def sources(self) -> list[Path]:
        paths = [path(i) for i in range(len(self)) for path in (self.scan_path, self.label_path)]
        others = self.root / "dataset.toml", self.root / "labels/_classes.json"
        return paths + [path for path in others if path.is_file()]

    def _label_of(self, entry: _Entry) -> Path:
        return entry.home / self._kind.labels / f"{entry.stem}{self._kind.suffix}"

    @cached_property
    def _scans(self) -> list[Path]:
        return [entry.scan for entry in self._entries.values() if entry.scan]

    @cached_property
    def _counted_columns(self) -> Sequence[str]:
        largest = max(
            (p for p in self._scans[:9] if p.suffix.lower() == ".bin"),
            key=lambda p: p.stat().st_size,
            default=None,
        )
        require(
            largest and (count := count_columns(largest)),
            f"{largest or self.root}: its values do not show its columns. Name them in "
            f'{self.root / "dataset.toml"}, as in columns = ["x", "y", "z", "intensity"]',
        )
        return usual_columns(count or 0)

    def _columns(self, scan: Path) -> Sequence[str]:
        headerless = scan.suffix.lower() == ".bin"
        return self.description.columns or (self._counted_columns if headerless else ())

    def _read_points(self, index: int, sweeps: int, drop_near: bool) -> Array:
        points, fields = read_cloud(path := self.scan_path(index), self._columns(path))
        require(
            fields == self.point_fields,
            f"{path}: has the fields {', '.join(fields)}, but {self._scans[0].name} has "
            f"{', '.join(self.point_fields)}",
        )
        return points

    def _found(self, home: Path) -> dict[str, _Entry]:
        """The frames that have a scan, or with no scans at all, an image."""
        scene, entries = (None if home == self.root else home.name), dict[str, _Entry]()
        scans = [p for p in files_in(home / self._kind.scans, "") if p.suffix.lower() in SUFFIXES]
        images = (p for n in self._cameras[home][:1] for p in files_in(home / "camera" / n, ""))
        for path in sorted(
            scans or (p for p in images if p.suffix in IMAGE_SUFFIXES), key=_natural
        ):
            name = f"{scene}_{path.stem}" if scene else path.stem
            require(name not in entries, f"{path}: frame {name} has two such files")
            entries[name] = _Entry(home, path.stem, path if scans else None, Moment(scene))
        return entries

    def _timed(self, entries: dict[str, _Entry]) -> dict[str, _Entry]:
        """With their moments, and each scene's in the order of time."""
        path, rate = self.root / "frames.txt", self.description.frame_rate
        moments = read_moments(path) if path.is_file() else {}
        for number, (name, entry) in enumerate(entries.items()):
            require(name in moments or not path.is_file(), f"{path}: has no row for frame {name}")
            moment = moments.get(name, entry.moment)
            if rate and moment.timestamp is None:
                moment = Moment(moment.scene or "", number / rate, np.eye(4))
            entries[name] = entry._replace(moment=moment)
        firsts = {
            s: k for k, s in enumerate(dict.fromkeys(e.moment.scene for e in entries.values()))
        }
        order = sorted(
            entries.items(), key=lambda e: (firsts[e[1].moment.scene], e[1].moment.timestamp or 0)
        )
        return dict(order)

    @cached_property
    def _held_out(self) -> list[str]:
        """The made-up `val`: the last labelled frames, in whole scenes if there are enough."""
        if any(self.split_file(split).is_file() for split in ("train", "val")):
            return []
        scenes = {
            n: e.moment.scene for n, e in self._entries.items() if self._label_of(e).is_file()
        }
        names = list(dict.fromkeys(scenes.values()))
        if len(names) >= _HELD_OUT:
            last = set(names[-(len(names) // _HELD_OUT) :])
            return [name for name, scene in scenes.items() if scene in last]
        return list(scenes)[len(scenes) - len(scenes) // _HELD_OUT :]

    def _ids(self, split: str) -> list[str]:
        if (file := self.split_file(split)).is_file():
            listed = read_ids(file, spaces=True)
            for name, line in listed.items():
                require(name in self._entries, f"{file}, line {line}: no frame has the id {name!r}")
            return [name for name in self._entries if name in listed]
        require(
            split in ("all", "train", "trainval") or self.has_split(split),
            f"{file}: no such file; it would list the frames of split {split!r}",
        )
        if split == "val":
            return self._held_out
        held_out = set(self._ids("val") if split == "train" and self.has_split("val") else [])
        return [name for name in self._entries if name not in held_out]


def _homes(root: Path) -> tuple[_Kind, list[Path]]:
    """The kind of folder, and where its frames lie: in it, or in a folder for each scene."""
    for kind in _PLAIN, _SUSTECHPOINTS, _LABELCLOUD:
        if (root / kind.scans).is_dir():
            return kind, [root]
    if (root / "camera").is_dir() and (root / "calib/camera").is_dir():
        return _PLAIN, [root]
    return _SUSTECHPOINTS, sorted((path.parent for path in root.glob("*/lidar/")), key=_natural)


def _natural(path: Path) -> list[str | int]:
    """So that frame 10 follows frame 9."""
    return [int(p) if k % 2 else p for k, p in enumerate(re.split(r"(\d+)", path.name))]
