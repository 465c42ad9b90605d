"""Reading users' text, and writing files so that an interruption leaves nothing half done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from boxwright.errors import InputError


def read_text(path: Path) -> str:
    """The file's UTF-8 text, without a byte-order mark and with any line ending read as one."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """(line number, fields) for each line that is not blank."""
    lines = enumerate(read_text(path).split("\n"), start=1)
    return [(number, fields) for number, line in lines if (fields := line.split())]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a scratch path to write, which takes the place of `path` once it is whole on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def files_in(folder: Path, suffix: str) -> list[Path]:
    """The folder's files with this suffix, sorted, without the hidden ones that macOS adds."""
    return sorted(path for path in folder.glob(f"*{suffix}") if not path.name.startswith("."))
