"""The record of what made an output.

That of `PATH` is `.boxwright/NAME.json` beside it, so that a folder of results holds nothing else.
A file counts as the record's only while it has the checksum that it was written with.
"""

import os
from pathlib import Path

import msgspec
from msgspec import Struct

from boxwright.errors import require
from boxwright.files import checksum

HOME, FORMAT = ".boxwright", 1


class Origin(Struct, frozen=True, omit_defaults=True):
    command: str
    kind: str  # such as detections, tracks or scores
    model: str = ""  # its file; for tracks of detections that have no record, those
    model_checksum: int | None = None
    dataset: str = ""  # the folder of its frames
    split: str = ""  # none for loose scans
    sensor: str = ""
    checksums: dict[str, int] = {}  # of some frames' sensor files, by id
    trained_on: tuple[str, ...] | None = None  # the ids of such frames; None if not known
    held_out: tuple[str, ...] = ()  # the validation split, if the model's training chose it

    def is_by(self, other: "Origin") -> bool:
        """Whether both are one kind of output, of one model. A model may be retrained or moved."""
        moved = self.model_checksum is not None and self.model_checksum == other.model_checksum
        return self.kind == other.kind and (self.model == other.model or moved)

    def is_of(self, other: "Origin") -> bool:
        """Whether both are of one dataset, which may have moved."""
        moved = any(self.checksums.values()) and self.checksums == other.checksums
        return self.dataset == other.dataset or moved

    def __str__(self) -> str:
        parts = {"of": self.model, "for": self.dataset, "split": self.split}
        if not self.split and len(self.checksums) == 1:
            parts["frame"] = next(iter(self.checksums))
        return " ".join([self.kind, *(f"{word} {text}" for word, text in parts.items() if text)])


class Entry(Struct, frozen=True):
    origin: Origin
    files: dict[str, int]  # each name's checksum

    def intact(self, folder: Path) -> "Entry":
        """Less the files that are gone or have changed."""
        plain = (name for name in self.files if name == Path(name).name)
        there = (n for n in plain if (folder / n).is_file() and not (folder / n).is_symlink())
        return Entry(
            self.origin, {n: self.files[n] for n in there if checksum(folder / n) == self.files[n]}
        )


class Record(Struct, frozen=True):
    entries: list[Entry]
    whole: bool = True  # false while the files are being exchanged
    format: int = FORMAT


def record_path(output: Path) -> Path:
    """Of a resolved path. It lies inside a folder whose parent is not the user's to write in."""
    inside = output / HOME / ".json"
    is_top = output == Path.cwd().resolve() or os.path.ismount(output)
    if output.is_dir() and (inside.exists() or is_top or not os.access(output.parent, os.W_OK)):
        return inside
    return output.parent / HOME / f"{output.name}.json"


def read_record(output: Path) -> Record:
    """One that is missing, damaged or of a later release allows nothing."""
    places = record_path(output), output.parent / HOME / f"{output.name}.json"
    for path in filter(Path.is_file, places):
        try:
            record = msgspec.json.decode(path.read_bytes(), type=Record)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            break
        return record if record.format == FORMAT else Record([])
    return Record([])


def recorded(path: Path) -> list[Entry]:
    """What is still as it was written, of a file or a folder that is about to be read."""
    output = path.resolve()
    record = read_record(output)
    folder = output if output.is_dir() else output.parent
    require(record.whole, f"{path}: was being replaced when its command was killed; run that again")
    return [entry for entry in (own.intact(folder) for own in record.entries) if entry.files]
