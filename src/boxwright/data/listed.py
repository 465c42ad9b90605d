"""What the layouts with a file for each frame and lists of ids in `ImageSets` have in common."""

from abc import abstractmethod
from pathlib import Path
from typing import Self

from boxwright.data.dataset import NO_SENSOR, UNLABELLED, Dataset
from boxwright.errors import require
from boxwright.files import read_lines, spelt, uncommented
from boxwright.omissions import record


class ListedDataset(Dataset):
    @abstractmethod
    def scan_path(self, index: int) -> Path: ...

    @abstractmethod
    def label_path(self, index: int) -> Path: ...

    @abstractmethod
    def image_paths(self, index: int) -> list[Path | None]:
        """For each camera, the frame's image if it is there."""

    @abstractmethod
    def label_files(self) -> list[Path]:
        """All that lie among the labels, in any split."""

    def sensor_path(self, index: int, sensor: str) -> Path | None:
        if sensor == "lidar":
            return self.scan_path(index)
        return next(filter(None, self.image_paths(index)), None)

    def present(self, sensor: str) -> Self:
        """A camera model leaves out each frame that lacks an image."""
        if sensor == "lidar":
            return self
        whole = [bool(paths) and all(paths) for paths in map(self.image_paths, range(len(self)))]
        return self._keeping(whole, NO_SENSOR)

    def check_scans(self, index: int, sweeps: int) -> None:
        self.scans.format.read(self.scan_path(index))

    def has_labels(self, index: int) -> bool:
        return self.label_path(index).is_file()

    def label_folders(self) -> list[Path]:
        return list(
            {self.label_path(index).parent for index in range(0, len(self), len(self) // 256 + 1)}
        )

    def label_source(self, index: int) -> str:
        return str(self.label_path(index))

    def split_file(self, split: str) -> Path:
        return spelt(self.root / "ImageSets" / f"{split}.txt")

    def has_split(self, split: str) -> bool:
        return self.split_file(split).is_file()

    @property
    def split_hint(self) -> str:
        return f"list ids in {self.split_file('train')} and {self.split_file('val')}"

    def trainable(self) -> Self:
        """The frames that have a label file."""
        labelled = [index for index in range(len(self)) if self.has_labels(index)]
        require(labelled, f"{self.label_path(0)}: no such file; no training frame has a label file")
        others = sorted(set(range(len(self))) - set(labelled))
        for index in others:
            there = self.has_scan(index) or any(self.image_paths(index))
            require(
                there, f"{self.scan_path(index)}: no such scan, but split {self.split!r} lists it"
            )
        record(UNLABELLED, self.split, len(others), len(self), map(self.label_source, others))
        return self.subset(labelled)


def read_ids(path: Path, spaces: bool = False) -> dict[str, int]:
    """Each id and its line. With `spaces`, an id may hold them."""
    lines: dict[str, int] = {}
    for line, text in read_lines(path):
        if name := uncommented(text).strip():
            where, single = f"{path}, line {line}", spaces or len(name.split()) == 1
            require(single and "/" not in name and "\\" not in name, f"{where}: expected one id")
            require(name not in lines, f"{where}: frame {name} is on line {lines.get(name)} too")
            lines[name] = line
    return lines
