"""Reading users' text, and writing files so that an interruption leaves nothing half done."""

import hashlib
import io
import json
import mmap
import os
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import msgspec

from boxwright import limits
from boxwright.errors import InputError, require

_PART = 8192  # bytes

# Python's own `json` writes these for numbers that JSON lacks.
_NOT_FINITE = re.compile(rb"(?:NaN|Infinity|-Infinity)(?=\s*[,\]}])")
_QUOTE_OR_COMMENT = re.compile(
    r'"[^"]*"|(?:^|(?<=\s)(?!#\d)|(?=# ))#(?![A-Z/0]+[!?]|N/A|[0-9a-fA-F]{6}[,;\t])'
)


def read_text(path: Path) -> str:
    """UTF-8, or what a byte-order mark says, with any line ending read as one."""
    limits.require_within(path, path.stat().st_size, limits.TEXT_BYTES, "bytes")
    content = path.read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None


def read_lines(path: Path, most: int = limits.LINES) -> Iterator[tuple[int, str]]:
    """Each line with its number."""
    text = read_text(path)
    limits.require_within(path, text.count("\n"), most, "lines")
    return enumerate(text.split("\n"), start=1)


def read_rows(path: Path, most: int = limits.LINES) -> list[tuple[int, list[str]]]:
    """(line number, fields) for each line that holds more than a comment."""
    rows = ((number, uncommented(line).split()) for number, line in read_lines(path, most))
    return [(number, row) for number, row in rows if row]


def uncommented(line: str) -> str:
    """Up to a comment's #, but not one in quotes, `boat #1`, a cell's colour or a #REF!."""
    if "#" in line:
        for found in _QUOTE_OR_COMMENT.finditer(line):
            if found[0] == "#":
                return line[: found.start()]
    return line


def read_toml[T](path: Path, kind: type[T]) -> T:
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


def read_json[T](path: Path, kind: type[T]) -> T:
    """The file's contents, checked against `kind`. NaN and Infinity are read as null."""
    text = map_file(path)
    if json.detect_encoding(bytes(text[:4])) == "utf-8-sig":
        text = text[3:]
    elif json.detect_encoding(bytes(text[:4])) != "utf-8":
        text = memoryview(read_text(path).encode())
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


def read_ahead[K, T](read: Callable[[K], T], keys: Iterable[K], threads: int) -> Iterator[T]:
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


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """The folder's entries, sorted, without hidden ones such as macOS adds. With `suffixes`, only
    those that have one, in any letter case.
    """
    names = sorted(os.listdir(folder)) if folder.is_dir() else []  # noqa: PTH208
    wanted = (name for name in names if name.lower().endswith(suffixes or ""))
    return [folder / name for name in wanted if not name.startswith(".")]


def spelt(path: Path, *others: str) -> Path:
    """The path, or if only that exists, the same with its suffix or another, small or capital."""
    if path.exists():
        return path
    suffixes = (form for own in (path.suffix, *others) for form in (own, own.upper()))
    return next(filter(Path.exists, map(path.with_suffix, suffixes)), path)


def fingerprints(paths: Sequence[Path | None]) -> list[str]:
    """Text that tells each sensor's file from another wherever it lies, by its size and three parts
    of it. "" for one that is missing or empty.
    """
    parts = [paths[start : start + 256] for start in range(0, len(paths), 256)]
    done = read_ahead(lambda part: list(map(_fingerprint, part)), parts, 8)
    return [text for part in done for text in part]


def some_checksums(names: Sequence[str], paths: Sequence[Path | None]) -> dict[str, int]:
    """Of up to 32 whole files, evenly spread, by name. They show an edit that keeps the size."""
    chosen = list(zip(names, paths, strict=True))[:: len(paths) // 33 + 1]
    return {name: checksum(path) for name, path in chosen if path and path.is_file()}


def _fingerprint(path: Path | None) -> str:
    if not (path and path.is_file()) or not (size := path.stat().st_size):
        return ""
    digest = hashlib.blake2b(str(size).encode(), digest_size=6)
    with path.open("rb", buffering=0) as file:
        for start in 0, size // 2, max(size - _PART, 0):
            file.seek(start)
            digest.update(file.read(_PART))
    return digest.hexdigest()


def checksum(path: Path) -> int:
    """The CRC-32 of the whole file."""
    return zlib.crc32(map_file(path) if path.stat().st_size > 2**20 else path.read_bytes())


def as_path(path: str | PathLike[str], what: str) -> Path:
    """A caller's path, in which ~ is their home."""
    require(isinstance(path, str | PathLike), f"{what} is given by its path, not {path!r:.60}")
    return Path(path).expanduser()
