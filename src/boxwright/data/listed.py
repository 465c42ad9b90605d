"""What the layouts with a file for each frame and lists of ids in `ImageSets` have in common."""

from abc import abstractmethod
from pathlib import Path
from typing import Self

from boxwright.console import note
from boxwright.data.dataset import Dataset
from boxwright.errors import InputError, require
from boxwright.files import files_in, read_text


class ListedDataset(Dataset):
    @abstractmethod
    def scan_path(self, index: int) -> Path: ...

    @abstractmethod
    def label_path(self, index: int) -> Path: ...

    @abstractmethod
    def has_image(self, index: int) -> bool: ...

    @abstractmethod
    def label_files(self) -> list[Path]:
        """All that lie among the labels, in any split."""

    @property
    def is_labelled(self) -> bool:
        return any(map(self.has_labels, range(len(self))))

    def has_scan(self, index: int) -> bool:
        return self.scan_path(index).is_file()

    def has_labels(self, index: int) -> bool:
        return self.label_path(index).is_file()

    def label_source(self, index: int) -> str:
        return str(self.label_path(index))

    def split_file(self, split: str) -> Path:
        return self.root / "ImageSets" / f"{split}.txt"

    def has_split(self, split: str) -> bool:
        return self.split_file(split).is_file()

    @property
    def split_hint(self) -> str:
        return f"list ids in {self.split_file('train')} and {self.split_file('val')}"

    def trainable(self) -> Self:
        """The frames that have a label file."""
        labelled = [index for index in range(len(self)) if self.has_labels(index)]
        require(labelled, f"{self.label_path(0)}: no such file; no training frame has a label file")
        if others := sorted(set(range(len(self))) - set(labelled)):
            for index in others:
                there, scan = self.has_scan(index) or self.has_image(index), self.scan_path(index)
                require(there, f"{scan}: no such scan, but split {self.split!r} lists it")
            note(
                f"Leaving out {len(others)} frames with no label file, such as "
                f"{self.label_path(others[0])}. A frame with no objects has an empty one."
            )
        return self.subset(labelled)

    def result_files(self, folder: Path, partial: bool) -> tuple[Self, list[Path]]:
        """The frames and their results, which may be in a subfolder called `data`.

        With `partial`, only the frames that have a file.
        """
        require(
            folder.is_dir(), f"{folder}: not a folder; these results are one file for each frame"
        )
        if (folder / "data").is_dir() and not files_in(folder, ".txt"):
            folder /= "data"
        paths = [folder / f"{name}.txt" for name in self.ids]
        found = [index for index, path in enumerate(paths) if path.is_file()]
        if len(found) < (1 if partial else len(paths)):
            missing = [path for path in paths if not path.is_file()]
            raise InputError(
                f"{missing[0]}: no such file. {len(missing)} of the {len(paths)} frames of split "
                f"{self.split!r} have no result file. A frame with no boxes needs an empty one; "
                "--split chooses other frames, and --partial takes only those with a file"
            )
        return self.subset(found), [paths[index] for index in found]


def read_ids(path: Path, spaces: bool = False) -> dict[str, int]:
    """Each id and its line. With `spaces`, an id may hold them."""
    lines: dict[str, int] = {}
    for line, text in enumerate(read_text(path).split("\n"), start=1):
        if name := text.strip():
            where, single = f"{path}, line {line}", spaces or len(name.split()) == 1
            require(single and "/" not in name and "\\" not in name, f"{where}: expected one id")
            require(name not in lines, f"{where}: frame {name} is on line {lines.get(name)} too")
            lines[name] = line
    return lines
