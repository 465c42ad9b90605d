"""Deciding whether an output may be written, and then putting all of it in place."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol, Self

import msgspec

from boxwright.errors import InputError, require
from boxwright.files import checksum
from boxwright.outputs.records import Entry, Origin, Record, read_record, record_path

_ADVICE = "Write elsewhere, or add --force."
_DATASETS_OWN = "label_2", "calib", "ImageSets"
_BESIDE_LABELS = "points", "pointclouds", "lidar", "camera"


class Guarded(Protocol):
    """A dataset, as far as an output must keep clear of it."""

    def label_folders(self) -> list[Path]: ...

    def owns(self, paths: Sequence[Path]) -> list[Path]: ...


class Output:
    """Files in one folder that one command writes. Making this raises if they may not be."""

    def __init__(
        self,
        path: Path,
        names: Sequence[str] | None,
        origin: Origin,
        force: bool,
        dataset: Guarded | None = None,
    ) -> None:
        """`path` is a folder for the files with these `names`, or with none, is itself the file.

        Without `force`, nothing is written in a dataset's own folders. Even with it, no file of the
        `dataset`'s is replaced.
        """
        self.path = path
        self.origin = origin
        self._target = path.resolve()
        self._is_file, self._force = names is None, force
        self.names = [self._target.name] if names is None else list(names)
        self._folder = self._target.parent if names is None else self._target
        self._is_device = path.exists() and not (path.is_file() or path.is_dir())
        wrong = path.is_dir() if self._is_file else path.exists() and not path.is_dir()
        require(not wrong, f"{path}: is {'' if self._is_file else 'not '}a folder")
        given = path.absolute().parent if self._is_file else path.absolute()
        self._is_owned = any(map(_is_a_datasets, (given, self._folder)))
        if dataset is not None:
            self._is_owned |= self._folder in (own.resolve() for own in dataset.label_folders())
        for name in self.names:
            require(
                "/" not in name, f"frame {name.removesuffix('.txt')}: an id with / names no file"
            )
        self._dataset = dataset
        if not self._is_device:
            require(
                force or not self._is_owned, f"{path}: is among a dataset's own files. {_ADVICE}"
            )
            there = next(filter(Path.exists, (self._folder, *self._folder.parents)))
            require(os.access(there, os.W_OK), f"{path}: cannot be written, since {there} cannot")
        self._earlier()

    @classmethod
    def of(
        cls, path: Path, command: str, kind: str, force: bool, dataset: Guarded | None = None
    ) -> Self:
        """A file that is quick to make again, which any later one of its kind may replace."""
        return cls(path, None, Origin(command, kind), force, dataset)

    def write(self, texts: Iterable[str]) -> None:
        """One for each name."""
        with self.writing() as paths:
            for path, text in zip(paths, texts, strict=True):
                path.write_text(text, encoding="utf-8", errors="replace")

    @contextmanager
    def writing(self) -> Iterator[list[Path]]:
        """Scratch paths, which take the files' places once all are written."""
        if self._is_device:
            yield [self.path]
            return
        home = record_path(self._target).parent
        home.mkdir(parents=True, exist_ok=True)
        try:
            with TemporaryDirectory(prefix="partial-", dir=home) as name:
                for part in "new", "old":
                    Path(name, part).mkdir()
                yield [Path(name, "new", own) for own in self.names]
                self._commit(Path(name))
        except OSError as error:
            if error.errno and str(error.filename or home).startswith(str(home)):
                error.filename = str(self.path)
            raise
        finally:
            with suppress(OSError):
                home.rmdir()  # if it is empty

    def _earlier(self) -> tuple[list[Entry], list[Entry]]:
        """What earlier commands left there: the entries that fit beside this one, and the rest."""
        if self._is_device:
            return [], []
        entries = [entry.intact(self._folder) for entry in read_record(self._target).entries]
        fitting, others = list[Entry](), list[Entry]()
        for entry in (entry for entry in entries if entry.files):
            (fitting if self._fits(entry) else others).append(entry)
        if others and not self._force:
            raise InputError(f"{self.path}: holds {others[0].origin}. {_ADVICE}")
        own = {name for entry in entries for name in entry.files}
        strangers = [name for name in self.names if name not in own]
        there = [self._folder / name for name in strangers if os.path.lexists(self._folder / name)]
        if there and self._dataset is not None and (owned := self._dataset.owns(there)):
            raise InputError(f"{owned[0]}: is a dataset's own. Write elsewhere.")
        for name in strangers:
            path, shown = self._folder / name, self.path if self._is_file else self.path / name
            if os.path.lexists(path):
                require(not self._is_owned, f"{shown}: is a dataset's own. Write elsewhere.")
                is_blank = self._is_file and path.is_file() and not path.stat().st_size
                require(
                    self._force or is_blank,
                    f"{shown}: exists, and is not as `boxwright {self.origin.command}` left it. "
                    f"{_ADVICE}",
                )
        return fitting, others

    def _fits(self, entry: Entry) -> bool:
        ours, theirs = self.origin, entry.origin
        if not ours.is_by(theirs):
            return False
        kept = entry.files.keys() - set(self.names)
        if ours.kind == "tracks" and 0 < len(kept) < len(entry.files):
            return False  # the ids of two runs would meet in one scene
        if ours.is_of(theirs):  # a folder's files go by their frames, whatever the split
            same_frames = bool(ours.split) or ours.checksums.keys() == theirs.checksums.keys()
            return not self._is_file or (ours.split == theirs.split and same_frames)
        return not (ours.split or theirs.split) and entry.files.keys().isdisjoint(self.names)

    def _commit(self, scratch: Path) -> None:
        """All is on disk before anything moves, and an error or Ctrl+C moves it all back."""
        fitting, others = self._earlier()
        record = record_path(self._target)
        new = Entry(self.origin, {name: checksum(scratch / "new" / name) for name in self.names})
        kept = [
            Entry(entry.origin, {n: sum for n, sum in entry.files.items() if n not in new.files})
            for entry in fitting
        ]
        stages = {
            "during": Record([*fitting, *others, new], whole=False),
            "after": Record([*(entry for entry in kept if entry.files), new]),
        }
        for name, content in stages.items():
            (scratch / name).write_bytes(msgspec.json.encode(content))
        if self._is_file:
            with (scratch / "new" / self.names[0]).open("rb+") as file:
                os.fsync(file.fileno())
        stale = [name for entry in others for name in entry.files]
        olds = [self._folder / name for name in dict.fromkeys([*self.names, *stale])]
        for path in olds:
            require(not path.is_dir() or path.is_symlink(), f"{path}: is a folder")
        moves = [
            *([(record, scratch / "before")] if record.exists() else []),
            (scratch / "during", record),
            *((path, scratch / "old" / path.name) for path in olds if os.path.lexists(path)),
            *((scratch / "new" / name, self._folder / name) for name in self.names),
            (record, scratch / "during"),
            (scratch / "after", record),
        ]
        self._folder.mkdir(parents=True, exist_ok=True)
        _move_all(moves)


def _move_all(moves: Sequence[tuple[Path, Path]]) -> None:
    done = 0
    try:
        for done, (source, target) in enumerate(moves, start=1):  # noqa: B007
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves[:done]):
            if not os.path.lexists(source):
                target.rename(source)
        raise


def _is_a_datasets(folder: Path) -> bool:
    if folder.name in ("labels", "label"):
        return any(folder.with_name(name).is_dir() for name in _BESIDE_LABELS)
    return folder.name in _DATASETS_OWN
