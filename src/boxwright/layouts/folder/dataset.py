"""A folder of scans and label files, read as it is."""

import copy
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from boxwright.data.dataset import Moment
from boxwright.data.frame import Frame
from boxwright.data.io.clouds import SUFFIXES
from boxwright.data.io.description import find_description
from boxwright.data.io.rows import read_boxes
from boxwright.data.io.scans import ScanFormat, Scans, scan_files
from boxwright.data.io.sensors import IMAGE_SUFFIXES
from boxwright.data.listed import ListedDataset, read_ids
from boxwright.errors import require
from boxwright.files import files_in, spelt
from boxwright.geometry import Boxes
from boxwright.layouts.folder.cameras import camera_names, image_path, read_camera
from boxwright.layouts.folder.sequence import in_order, read_moments, require_rate
from boxwright.layouts.folder.tools import read_labelcloud, read_sustechpoints

_HELD_OUT = 5  # one in this many frames or scenes, if no split is listed


class _Kind(NamedTuple):
    scans: str
    labels: str
    suffixes: tuple[str, ...]  # of labels, the usual one first
    read: Callable[[Path], Boxes]


_PLAIN = _Kind("points", "labels", (".txt", ".csv"), read_boxes)
_SUSTECHPOINTS = _Kind("lidar", "label", (".json",), read_sustechpoints)
_LABELCLOUD = _Kind("pointclouds", "labels", (".json", ".txt"), read_labelcloud)


class _Entry(NamedTuple):
    home: Path
    stem: str
    scan: Path | None
    moment: Moment = Moment()


class FolderDataset(ListedDataset):
    """Without lists in `ImageSets`, `val` is the last fifth of the labelled frames or scenes."""

    time_hint = "times in frames.txt or a frame_rate in dataset.toml"

    def __init__(self, root: Path, split: str | None = None) -> None:
        self.root = self.folder = root
        self._kind, homes = _homes(root)
        self.description, self._toml = find_description(root, root / self._kind.scans)
        self._cameras = {home: camera_names(home) for home in homes}
        self._entries = self._timed({k: v for home in homes for k, v in self._found(home).items()})
        scans = [entry.scan for entry in self._entries.values() if entry.scan]
        self.scans = Scans(scans.copy, self.description, self._toml)
        self._has_scans = bool(scans)
        self.split = split or ("val" if self.has_split("val") else "all")
        self.ids = self._ids(self.split)

    @staticmethod
    def recognises(root: Path) -> bool:
        return bool(_homes(root)[1])

    @property
    def point_fields(self) -> tuple[str, ...]:
        folder = self.root / self._kind.scans
        require(self._has_scans, f"{folder}: holds no scans ({', '.join(SUFFIXES)})")
        return super().point_fields

    def has_split(self, split: str) -> bool:
        return super().has_split(split) or (split in ("train", "val") and bool(self._held_out))

    @property
    def chosen_val(self) -> list[str]:
        return self._held_out

    def holding_out(self, ids: Iterable[str]) -> Self:
        other = copy.copy(self)
        wanted = set(ids)
        if self._held_out and wanted and wanted <= self._entries.keys():
            other._held_out = [name for name in self._entries if name in wanted]
            other.ids = other._ids(self.split)
        return other

    def frame(self, index: int) -> Frame:
        entry = self._entries[self.ids[index]]
        images = zip(self._cameras[entry.home], self.image_paths(index), strict=True)
        form = self.scans.format if entry.scan else ScanFormat()
        return Frame.of_scan(
            self.ids[index],
            self.scan_path(index),
            form,
            boxes=self.boxes(index) if self.has_labels(index) else None,
            cameras={name: read_camera(entry.home, name, path) for name, path in images if path},
            **entry.moment._asdict(),
        )

    def moment(self, index: int) -> Moment:
        return self._entries[self.ids[index]].moment

    def boxes(self, index: int) -> Boxes:
        path = self.label_path(index)
        require(path.is_file(), f"{path}: no such file; a frame with no objects has an empty one")
        if self._kind is _PLAIN:
            return read_boxes(path, columns=self.description.label_columns)
        return self._kind.read(path)

    def scan_path(self, index: int) -> Path:
        entry = self._entries[self.ids[index]]
        return entry.scan or entry.home / self._kind.scans / f"{entry.stem}.*"

    def label_path(self, index: int) -> Path:
        return self._label_of(self._entries[self.ids[index]])

    def image_paths(self, index: int) -> list[Path | None]:
        entry = self._entries[self.ids[index]]
        return [image_path(entry.home, name, entry.stem) for name in self._cameras[entry.home]]

    def label_files(self) -> list[Path]:
        folders = (home / self._kind.labels for home in self._cameras)
        files = (path for folder in folders for path in files_in(folder))
        return [path for path in files if path.is_file() and path.name != "_classes.json"]

    def sources(self) -> list[Path]:
        paths = [path(i) for i in range(len(self)) for path in (self.scan_path, self.label_path)]
        others = self._toml, self.root / "labels/_classes.json"
        return paths + [path for path in others if path.is_file()]

    def _label_of(self, entry: _Entry) -> Path:
        usual, *others = self._kind.suffixes
        return spelt(entry.home / self._kind.labels / f"{entry.stem}{usual}", *others)

    def _found(self, home: Path) -> dict[str, _Entry]:
        """The frames that have a scan, or with no scans at all, an image."""
        scene = None if home == self.root else home.name
        entries = dict[str, _Entry]()
        scans = scan_files(home / self._kind.scans)
        folders = (home / "camera" / name for name in self._cameras[home][:1])
        images = [path for folder in folders for path in files_in(folder, *IMAGE_SUFFIXES)]
        for path in in_order(scans or images):
            name = f"{scene}_{path.stem}" if scene else path.stem
            require(name not in entries, f"{path}: frame {name} has two such files")
            entries[name] = _Entry(home, path.stem, path if scans else None, Moment(scene))
        return entries

    def _timed(self, entries: dict[str, _Entry]) -> dict[str, _Entry]:
        """With their moments, and each scene's in the order of time."""
        path = spelt(self.root / "frames.txt", ".csv")
        rate = self.description.frame_rate
        moments = read_moments(path, self.description.time_unit) if path.is_file() else {}
        if rate:
            require_rate(moments.values(), rate, path)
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
    return _SUSTECHPOINTS, in_order([path.parent for path in root.glob("*/lidar/")])
