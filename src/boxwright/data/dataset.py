"""What training and prediction need from a dataset, whatever its layout."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np

from boxwright.data.frame import Frame
from boxwright.geometry import Array, Boxes


class Dataset(ABC):
    """The frames of one split. Those of a scene follow each other in the order of time."""

    layout: str  # as `simulate --layout` names it
    root: Path
    folder: Path  # frames with the same folder and id are the same frame
    split: str
    ids: list[str]
    point_fields: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Frame]:
        return (self[index] for index in range(len(self)))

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
    @abstractmethod
    def is_labelled(self) -> bool:
        """Whether any frame has labels."""

    @abstractmethod
    def has_scan(self, index: int) -> bool: ...

    def label_source(self, index: int) -> str:
        """Where a frame's labels are, for messages."""
        return f"frame {self.ids[index]}"

    @abstractmethod
    def present(self, sensor: str) -> Self:
        """Without the frames whose "lidar" or "camera" files were never downloaded, with a note."""

    @property
    def scenes(self) -> Array:
        """A number for each frame's scene. Without sequences, each frame is its own."""
        return np.arange(len(self))

    @abstractmethod
    def __getitem__(self, index: int) -> Frame: ...

    @abstractmethod
    def trainable(self) -> Self:
        """The frames that have labels. A note names any that are left out."""

    @abstractmethod
    def boxes(self, index: int) -> Boxes:
        """A labelled frame's boxes, without reading its scan."""

    @abstractmethod
    def label_record(self, index: int) -> str:
        """Text that changes with a frame's labels, and is the same on any machine."""

    @abstractmethod
    def check_scans(self, index: int, sweeps: int) -> None:
        """Raise now if a scan that this frame needs is missing or cut off."""

    @abstractmethod
    def sources(self) -> list[Path]:
        """The files whose change makes anything derived from these frames stale."""

    @abstractmethod
    def has_split(self, split: str) -> bool:
        """Whether the dataset lists the members of this split."""

    @property
    @abstractmethod
    def split_hint(self) -> str:
        """How to define the splits, as the end of a sentence."""
