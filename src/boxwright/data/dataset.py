"""What training and prediction need from a dataset, whatever its layout."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self, overload

import numpy as np

from boxwright.data.frame import Frame
from boxwright.data.io.scans import Scans
from boxwright.errors import require
from boxwright.files import fingerprints
from boxwright.geometry import Array, Boxes, chosen_rows
from boxwright.omissions import Reason, record

NO_SENSOR = Reason(
    "missing-files",
    "frames are left out, since the model's scan or image is missing",
    "Add the files to use them.",
)
UNLABELLED = Reason(
    "unpaired",
    "frames are left out, since they have no label file",
    "A frame with no objects has an empty one.",
)
TILTED = Reason(
    "tilt",
    "labels have a tilt of over 8°, and are set upright, since a box has only a yaw",
    "If the sensor is tilted, turn its scans and labels so that z is up.",
    notable=0.02,
)
_SAMPLED_FRAMES = 64
MOST_TILT = np.radians(8)


class Moment(NamedTuple):
    scene: str | None = None
    timestamp: float | None = None
    world_from_lidar: Array | None = None


class Dataset(ABC):
    """The frames of one split. Those of a scene follow each other in the order of time.

    A layout's reader sets the attributes that have no value here, and gives the abstract methods.
    """

    root: Path
    folder: Path  # frames with the same folder and id are the same frame
    split: str
    ids: list[str]
    scans: Scans
    background_classes: tuple[str, ...] = ()  # that the layout's own benchmark does not score
    renumbered_splits: tuple[str, ...] = ()  # whose ids name other frames than the rest's do
    time_hint = "a timestamp for each frame"  # how to give times, as the end of a sentence

    @abstractmethod
    def __init__(self, root: Path, split: str | None = None) -> None:
        """With no `split`: "val", or every frame if it has none. "all" is always every frame."""

    @staticmethod
    @abstractmethod
    def recognises(root: Path) -> bool:
        """Whether this path holds a dataset in this layout. It must be quick."""

    @classmethod
    def everything(cls, root: Path) -> Self:
        return cls(root, "all")

    def with_split(self, split: str) -> Self:
        return type(self)(self.root, split)

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Frame]:
        return map(self._labelled_frame, range(len(self)))

    @overload
    def __getitem__(self, index: int | str) -> Frame: ...

    @overload
    def __getitem__(self, index: slice | list[int] | list[str] | Array) -> Self: ...

    def __getitem__(self, index: Any) -> Frame | Self:
        """The frame at a place or with an id, or a dataset of those in a slice, list or mask."""
        if isinstance(index, str):
            return self._labelled_frame(self._places([index])[0])
        if isinstance(index, list) and all(isinstance(name, str) for name in index):
            return self.subset(self._places(index))
        places = [range(len(self))[row] for row in chosen_rows(index, len(self))]
        single = not isinstance(index, slice | list | tuple) and not getattr(index, "ndim", 0)
        if single and len(places) == 1:
            return self._labelled_frame(places[0])
        return self.subset(places)

    def _labelled_frame(self, index: int) -> Frame:
        """A reader's `frame` may leave the labels to `boxes`."""
        frame = self.frame(index)
        if frame.boxes is None and self.has_labels(index):
            return replace(frame, boxes=self.boxes(index))
        return frame

    def __contains__(self, name: object) -> bool:
        return name in self.ids

    def _places(self, ids: list[str]) -> list[int]:
        places = {name: place for place, name in enumerate(self.ids)}
        for name in ids:
            require(name in places, f"split {self.split!r} has no frame {name!r}")
        return [places[name] for name in ids]

    @property
    def point_fields(self) -> tuple[str, ...]:
        """Those of a frame's `points`."""
        return self.scans.format.fields

    @property
    def stored_fields(self) -> tuple[str, ...]:
        """All that a frame's `read_points` can give."""
        return self.scans.format.stored

    def fingerprints(self, sensor: str) -> list[str]:
        """For each frame, text that tells it from any other by its scan or its first image."""

        return fingerprints(self.sensor_paths(sensor))

    def sensor_paths(self, sensor: str) -> list[Path | None]:
        return [self.sensor_path(index, sensor) for index in range(len(self))]

    def subset(self, indices: Iterable[int]) -> Self:
        """A dataset of only these frames."""
        part = copy.copy(self)
        part.ids = [self.ids[index] for index in indices]
        return part

    def sample(self, most: int) -> Self:
        """Up to this many frames, evenly spread."""
        return self.subset(np.linspace(0, len(self) - 1, min(most, len(self))).astype(int).tolist())

    @property
    def name(self) -> str:
        return self.root.resolve().name

    @property
    def scored_classes(self) -> tuple[str, ...]:
        """Those of the layout's own benchmark, if results can have no others."""
        return ()

    def has_labels(self, index: int) -> bool:
        return True

    @property
    def is_labelled(self) -> bool:
        """Whether any frame has labels."""
        return any(map(self.has_labels, range(len(self))))

    @abstractmethod
    def sensor_path(self, index: int, sensor: str) -> Path | None:
        """Where a frame's scan or first image would be, for "lidar" or "camera"."""

    def has_scan(self, index: int) -> bool:
        path = self.sensor_path(index, "lidar")
        return bool(path and path.is_file())

    def label_source(self, index: int) -> str:
        """Where a frame's labels are, for messages."""
        return f"frame {self.ids[index]}"

    def present(self, sensor: str) -> Self:
        """Without the frames whose "lidar" or "camera" files were never downloaded."""
        return self._keeping(
            [bool(p and p.is_file()) for p in self.sensor_paths(sensor)], NO_SENSOR
        )

    def trainable(self) -> Self:
        """The frames that have labels."""
        require(self.is_labelled, f"{self.root}: no frame of split {self.split!r} has labels")
        return self._keeping(list(map(self.has_labels, range(len(self)))), UNLABELLED)

    def _keeping(self, kept: Sequence[bool], reason: Reason) -> Self:
        others = [name for name, stays in zip(self.ids, kept, strict=True) if not stays]
        record(reason, self.split, len(others), len(self), others)
        return self.subset(index for index, stays in enumerate(kept) if stays)

    def moment(self, index: int) -> Moment:
        frame = self.frame(index)
        return Moment(frame.scene, frame.timestamp, frame.world_from_lidar)

    @property
    def scenes(self) -> Array:
        """A number for each frame's scene. Without timestamps, each frame is its own."""
        moments = list(map(self.moment, range(len(self))))
        if any(moment.timestamp is None for moment in moments):
            return np.arange(len(self))
        return np.unique([moment.scene or "" for moment in moments], return_inverse=True)[1]

    @abstractmethod
    def frame(self, index: int) -> Frame: ...

    @abstractmethod
    def boxes(self, index: int) -> Boxes:
        """A labelled frame's boxes, without reading its scan."""

    def label_record(self, index: int) -> str:
        """Text that changes with a frame's labels, and is the same on any machine."""
        boxes = self.boxes(index)
        return repr([boxes.names, boxes.geometry.round(6).tolist()])

    def check_scans(self, index: int, sweeps: int) -> None:
        """Raise now if a scan that this frame needs is missing or cut off."""
        self.frame(index).read_points(sweeps)

    @abstractmethod
    def sources(self) -> list[Path]:
        """The files whose change makes anything derived from these frames stale."""

    def owns(self, paths: Sequence[Path]) -> list[Path]:
        """Those that are among its sources, or lie beside its scans or images with their suffix."""
        sample = self.sample(_SAMPLED_FRAMES)
        sensed = filter(None, sample.sensor_paths("lidar") + sample.sensor_paths("camera"))
        kinds = {(path.parent.resolve(), path.suffix) for path in sensed}
        names = {path.name for path in paths}
        sources = {path.resolve() for path in self.sources() if path.name in names}
        return [p for p in paths if p.resolve() in sources or (p.parent, p.suffix) in kinds]

    def label_folders(self) -> list[Path]:
        """Where a new file would be taken for labels."""
        return []

    @property
    def chosen_val(self) -> list[str]:
        """The ids of a validation split that no file lists, and that moves as frames are added."""
        return []

    def holding_out(self, ids: Iterable[str]) -> Self:
        """The same split, with an earlier `chosen_val` in place of today's."""
        return self

    @abstractmethod
    def has_split(self, split: str) -> bool:
        """Whether the dataset lists the members of this split."""

    @property
    def split_hint(self) -> str:
        """How to define the splits, as the end of a sentence."""
        return 'give the dataset the splits "train" and "val"'


def with_sensors[D: Dataset](dataset: D, sensors: Sequence[str]) -> D:
    """The frames that have all these sensors' files. If none has, all, so that a read names one."""
    for sensor in sensors:
        dataset = dataset.present(sensor) or dataset
    return dataset
