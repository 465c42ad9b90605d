"""Reading users' text, and writing files so that an interruption leaves nothing half done."""

import mmap
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from boxwright import limits
from boxwright.errors import InputError, require

K = TypeVar("K")
T = TypeVar("T")

# Python's own `json` writes these for numbers that JSON lacks.
_NOT_FINITE = re.compile(rb"(?:NaN|Infinity|-Infinity)(?=\s*[,\]}])")


def read_text(path: Path) -> str:
    """The file's UTF-8 text, without a byte-order mark and with any line ending read as one."""
    limits.require_within(path, path.stat().st_size, limits.TEXT_BYTES, "bytes")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def read_lines(path: Path, most: int = limits.LINES) -> Iterator[tuple[int, str]]:
    """Each line with its number."""
    text = read_text(path)
    limits.require_within(path, text.count("\n"), most, "lines")
    return enumerate(text.split("\n"), start=1)


def read_rows(path: Path, most: int = limits.LINES) -> list[tuple[int, list[str]]]:
    """(line number, fields) for each line that is not blank."""
    return [(number, row) for number, line in read_lines(path, most) if (row := line.split())]


def read_toml(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.toml.decode(read_text(path), type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path}: {explain(error)}") from None


def map_file(path: Path) -> memoryview:
    """The file's bytes, without a copy: a table or a submission can pass a gigabyte."""
    require(path.stat().st_size, f"{path}: is empty")
    limits.require_within(path, path.stat().st_size, limits.JSON_BYTES, "bytes")
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def explain(error: Exception) -> str:
    """A JSON decoder's message, in the terms of the file that `read_json` was given."""
    return str(error).replace("got `null`", "got NaN, Infinity or null").replace("`$", "`")


def read_json(path: Path, kind: type[T]) -> T:
    """The file's contents, checked against `kind`. NaN and Infinity are read as null."""
    text = map_file(path)
    text = text[3 * (bytes(text[:3]) == b"\xef\xbb\xbf") :]
    try:
        try:
            return msgspec.json.decode(text, type=kind)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:
            return msgspec.json.decode(_NOT_FINITE.sub(b"null", text), type=kind)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not UTF-8 JSON, or cut off ({error})") from None


def read_ahead(read: Callable[[K], T], keys: Iterable[K], threads: int) -> Iterator[T]:
    """`map(read, keys)`, with threads that stay a bounded way ahead of the consumer."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[T]] = deque()
        for key in keys:
            pending.append(pool.submit(read, key))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def replacing(path: Path, backup: Path | None = None) -> Iterator[Path]:
    """Give a scratch path to write, which takes the place of `path` once it is whole on disk.

    What was there is then moved to `backup`. An error in writing names `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        if backup and path.exists():
            path.replace(backup)
        scratch.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(scratch)):
            error.filename = str(path)
        raise
    finally:
        scratch.unlink(missing_ok=True)


def files_in(folder: Path, suffix: str) -> list[Path]:
    """The folder's files with this suffix, sorted, without the hidden ones that macOS adds."""
    return sorted(path for path in folder.glob(f"*{suffix}") if not path.name.startswith("."))
