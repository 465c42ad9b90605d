"""Arrays derived from a dataset, kept in the user's cache folder and mapped into memory."""

import atexit
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import msgspec
import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from boxwright.errors import NewerFormatError, require_format
from boxwright.geometry import Array

Chunks = Iterable[Mapping[str, Array]]

_MANIFEST, _FORMAT = "manifest.json", 1


class _Manifest(msgspec.Struct):
    state: str
    layouts: dict[str, tuple[str, tuple[int, ...]]]  # each array's dtype and shape
    format: int = _FORMAT


class _Versioned(msgspec.Struct):
    format: int = _FORMAT


class MappedArrays(dict[str, Array]):
    """Read-only arrays whose memory all processes share, however they were started."""

    def __init__(self, folder: Path, state: str) -> None:
        text = (folder / _MANIFEST).read_bytes()
        require_format(folder, msgspec.json.decode(text, type=_Versioned).format, _FORMAT)
        manifest = msgspec.json.decode(text, type=_Manifest)
        if manifest.state != state:
            raise ValueError(f"{folder}: is out of date")
        self._arguments = folder, state
        for name, (dtype, shape) in manifest.layouts.items():
            mapped = np.memmap(folder / name, dtype, "r", shape=shape) if shape[0] else None
            self[name] = np.empty(shape, dtype) if mapped is None else np.asarray(mapped)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedArrays, self._arguments


def cached(
    kind: str, identity: object, sources: Iterable[Path], build: Callable[[], Chunks]
) -> MappedArrays:
    """The arrays that `build` gives in chunks, each name's joined along its first axis.

    Each `identity` has one entry. It is built again if it is incomplete, or if one of the
    `sources` has changed. Without a writable cache, it lasts as long as the process.
    """
    folder = user_cache_path("boxwright") / f"{kind}-{_digest(identity)}"
    stats = [(path.name, path.stat()) for path in sources if path.exists()]
    state = _digest([(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats])
    if (arrays := _existing(folder, state)) is not None:
        return arrays
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock")).acquire()
    except OSError:
        scratch = Path(mkdtemp())
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        return _write(scratch, state, build())
    with lock:
        if (arrays := _existing(folder, state)) is not None:
            return arrays  # another process has just built it
        shutil.rmtree(folder, ignore_errors=True)  # whoever has the old files mapped keeps them
        folder.mkdir()
        return _write(folder, state, build())


def _existing(folder: Path, state: str) -> MappedArrays | None:
    try:
        return MappedArrays(folder, state)
    except NewerFormatError:
        raise
    except (OSError, ValueError, TypeError, msgspec.DecodeError):
        return None


def _write(folder: Path, state: str, chunks: Chunks) -> MappedArrays:
    """The manifest comes last, once all the arrays are on disk."""
    layouts: dict[str, tuple[str, tuple[int, ...]]] = {}
    for chunk in chunks:
        for name, values in chunk.items():
            dtype, (rows, *_) = layouts.get(name, (values.dtype.str, (0,)))
            layouts[name] = dtype, (rows + len(values), *values.shape[1:])
            with (folder / name).open("ab") as file:
                file.write(np.ascontiguousarray(values, dtype).data)
    for name in layouts:
        with (folder / name).open("ab") as file:
            os.fsync(file.fileno())
    (folder / _MANIFEST).write_bytes(msgspec.json.encode(_Manifest(state, layouts)))
    return MappedArrays(folder, state)


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=16).hexdigest()
