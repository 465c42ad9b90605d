"""How to read the scans of a dataset or a folder: decided once, for every command.

What `dataset.toml` declares wins. Otherwise a sample of the scans must leave only one reading.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from boxwright.data.io import clouds
from boxwright.data.io.clouds import FIELDS, Fields
from boxwright.data.io.columns import (
    MOST_VALUES,
    OLDEST,
    are_ages,
    are_rings,
    count_columns,
    holds_floats,
)
from boxwright.data.io.description import Description, find_description
from boxwright.data.io.intensity import Intensities, MixedScalesError
from boxwright.errors import InputError, require
from boxwright.files import files_in
from boxwright.geometry import Array
from boxwright.omissions import Reason, record

_SAMPLED_SCANS, _SAMPLED_BYTES = 8, 2**27
_FAR = 10_000.0  # metres, where float32 has steps of a millimetre
_SHARES = np.sort(np.arange(256) * 0.618034 % 1)  # of a scan's rows, in step with no beam's turn
_FIFTH = clouds.unnamed_columns(5)[-1]

_OTHER_SUFFIXES = ".npz", ".xyz", ".pts", ".e57", ".obj", ".pkl", ".h5", ".gz", ".pcap", ".bag"

_UNREAD = Reason(
    "unreadable",
    "point files are left out, since their format is not read",
    f"Save them as one of {', '.join(clouds.SUFFIXES)}.",
)
_NESTED = Reason(
    "unreadable",
    "scans are left out, since they lie in a subfolder",
    "Move them beside the others, under names of their own.",
)
_NEARLY_BLACK = Reason(
    "intensity-scales",
    "scans use under a hundredth of the declared intensity_scale",
    "It should be the value of the brightest return.",
)
_NO_POSITION = Reason(
    *("not-finite", "points have no finite position", "Check how the scans were saved."),
    notable=0.9,  # an organised cloud has a NaN for each beam that met nothing
    fatal=1.0,
    spoils=("lidar",),
    as_share=True,
)
_NOT_FINITE = Reason(
    "not-finite",
    "points are left out, since a field of theirs is not finite",
    "Fill it in, or leave that field out of data.point_fields.",
    notable=0.01,
    fatal=0.5,
    spoils=("lidar",),
    as_share=True,
)


@dataclass(frozen=True)
class ScanFormat:
    columns: tuple[str, ...] = ()  # of .bin files, and if declared, of .npy files
    is_declared: bool = False
    stored: tuple[str, ...] = ()  # every field, by the names that `read` takes
    fifth_is_age: bool = False
    declared_scale: float | None = None
    intensities: Intensities | None = None
    is_doubted: bool = False  # whether a sampled scan refuted the columns

    @property
    def has_one_intensity(self) -> bool:
        """As where a format has the field, and the sensor does not."""
        return bool(self.intensities and self.intensities.constant)

    @property
    def fields(self) -> tuple[str, ...]:
        """Those that a frame has by default."""
        return tuple(name for name in FIELDS if name in self.stored)

    @property
    def intensity_scale(self) -> float:
        """0 if there are no intensities."""
        if "intensity" not in self.stored:
            return 0.0
        return self.declared_scale or (self.intensities.scale if self.intensities else 0.0)

    def read(self, path: Path, fields: Sequence[str] = ()) -> Array:
        """(N, len(fields)) float32, all finite. A scan that has no ages is all of age 0."""
        fields = tuple(fields or self.fields)
        points = None
        if is_bin(path) and fields == self.stored and len(fields) == len(self.columns):
            points = clouds.read_bin(path, self.columns)  # as it is, with no copy
        named = self.named(path) if points is None else dict(zip(fields, points.T, strict=True))
        if not len(named["x"]):
            return np.empty((0, len(fields)), np.float32)
        self._confirm(path, named)
        return finite(stacked(named, fields, path) if points is None else points, path)

    def named(self, path: Path) -> Fields:
        uses_columns = self.is_declared or is_bin(path)
        named = dict(clouds.read_fields(path, self.columns if uses_columns else ()))
        if self.fifth_is_age and _FIFTH in named:
            named["age"] = named.pop(_FIFTH)
        return named

    def _confirm(self, path: Path, named: Fields) -> None:
        """That this scan does not refute what was decided."""
        count = len(named["x"])
        rows = (_SHARES * count).astype(int) if count > len(_SHARES) else slice(None)
        few = {name: named[name][rows] for name in FIELDS if name in named}
        # Read with the wrong number of columns, coordinates land among the intensities.
        unsigned = self.intensities and not self.intensities.signed
        suspect = "intensity" not in few or (unsigned and (few["intensity"] < 0).any())
        if (suspect or self.is_doubted) and is_bin(path):
            require_columns(path, self.columns, self.is_declared)
        missing = [name for name in self.fields if name not in named]
        require(not missing, f"{path}: lacks the {' and '.join(missing)} that other scans have")
        far = np.any([abs(few[axis].astype(float)) > _FAR for axis in "xyz"], axis=0)
        require(
            far.mean() <= 0.5,
            f"{path}: its points lie over {_FAR:,.0f} from the origin. Scans and labels must be in "
            "metres, around the sensor",
        )
        if "age" in few:
            require_seconds(few["age"], path)
        if self.intensities and "intensity" in few and len(few["x"]) > 100:
            self._confirm_scale(path, Intensities.of(few["intensity"].astype(np.float32)))

    def _confirm_scale(self, path: Path, own: Intensities) -> None:
        assert self.intensities
        if own.contradict(self.intensities):
            raise MixedScalesError(
                f"{path}: has intensities mostly within {own.bulk:.3g}, where other scans have "
                f"{self.intensities.bulk:.3g}. Bring all to one scale, or keep them apart"
            )
        if scale := self.declared_scale:
            require(
                self.intensities.bulk <= 2 * scale,
                f"{path}: intensity_scale is {scale:g}, but many of the scans' intensities are "
                f"{self.intensities.bulk:.3g} or more",
            )
            record(_NEARLY_BLACK, path, 0 < self.intensities.top < scale / 100, 1)


def scan_files(folder: Path) -> list[Path]:
    """Point files of a kind that cannot be read are counted, and so are scans in subfolders."""
    scans, others = files_in(folder, *clouds.SUFFIXES), files_in(folder, *_OTHER_SUFFIXES)
    stems = {path.stem for path in scans}
    unread = [path.name for path in others if path.stem not in stems]
    record(_UNREAD, folder, len(unread), len(unread) + len(scans), unread)
    below = [*folder.glob("[!.]*/"), *folder.glob("[!.]*/[!.]*/")] if scans else []
    nested = {str(own): len(files_in(own, *clouds.SUFFIXES)) for own in below if own.is_dir()}
    count = sum(nested.values())
    record(_NESTED, folder, count, count + len(scans), filter(nested.get, nested))
    return scans


def is_bin(path: Path) -> bool:
    return path.suffix.lower() == ".bin"


def stacked(named: Fields, fields: Sequence[str], source: object) -> Array:
    """(N, len(fields)) float32. Ages that it lacks are 0."""
    missing = [name for name in fields if name not in named and name != "age"]
    require(
        not missing,
        f"{source}: has the point fields {', '.join(named)}, but the model needs "
        f"{', '.join(missing)} too",
    )
    points = np.empty((len(named["x"]), len(fields)), np.float32)
    with np.errstate(over="ignore"):
        for column, name in zip(points.T, fields, strict=True):
            column[:] = named.get(name, 0)
    return points


def finite(points: Array, source: object) -> Array:
    placed = whole = len(points)
    if not (good := np.isfinite(points)).all():
        placed, whole = int(good[:, :3].all(axis=1).sum()), int(good.all(axis=1).sum())
    record(_NO_POSITION, source, len(points) - placed, len(points))
    record(_NOT_FINITE, source, placed - whole, placed)
    return points if whole == len(points) else points[good.all(axis=1)]


def require_seconds(ages: Array, source: object) -> None:
    oldest = float(abs(ages[np.isfinite(ages)]).max(initial=0))
    require(
        oldest <= OLDEST,
        f"{source}: its age column goes up to {oldest:g}. An age is the seconds before the scan's "
        "own time; give a clock or a ring another name, or leave it out",
    )


def require_columns(path: Path, columns: Sequence[str], is_declared: bool) -> None:
    """A declaration may hold several of the rows that the values show, as a second xyz does."""
    count = _count_in(path) or len(columns)
    stated = len(columns)
    agrees = count == stated or (is_declared and stated % count == 0)
    require(agrees, f"{path}: does not hold {clouds.rows_of(columns)}: its values show {count}")


class Scans:
    """A dataset's scans, whose format is decided when it is first needed."""

    def __init__(
        self,
        paths: Callable[[], Sequence[Path]],
        description: Description,
        toml: Path,
        usual: Sequence[str] = (),
    ) -> None:
        """`paths` gives the scans of all splits, and `usual` are the layout's own columns."""
        self._paths, self._description, self._toml, self._usual = paths, description, toml, usual

    @classmethod
    def of(cls, root: Path, paths: Sequence[Path], usual: Sequence[str] = ()) -> Self:
        """With what the `dataset.toml` in `root` declares."""
        return cls(list(paths).copy, *find_description(root), usual)

    @cached_property
    def format(self) -> ScanFormat:
        sample = self._sample()
        declared = self._description.columns
        headerless = [path for path in sample if is_bin(path)]
        columns = declared or (self._counted(headerless) if headerless else tuple(self._usual))
        form = ScanFormat(columns, bool(declared), declared_scale=self._description.intensity_scale)
        scans: list[Fields] = []
        rings = False
        for path in sample:
            try:
                if is_bin(path):
                    require_columns(path, columns, bool(declared))
            except InputError:
                form = replace(form, is_doubted=True)
                continue
            with suppress(InputError):  # it is named when its own frame is read
                named = form.named(path)
                if not declared and path.suffix.lower() in (".bin", ".npy") and not scans:
                    rings = _has_rings_for_intensities(named)
                step = len(named["x"]) // 4096 + 1
                scans.append({name: np.array(values[::step]) for name, values in named.items()})
        require(
            not rings,
            f"{self._toml.parent}: its scans' fourth column holds beam numbers, not intensities. "
            f'Declare in {self._toml}, say, columns = ["x", "y", "z", "ring", "intensity"]',
        )
        if not scans:
            unread = dict.fromkeys(columns or FIELDS[:4], np.empty(0))
            return replace(form, stored=tuple(clouds.usual_names(unread, self._toml)))
        return _judged(form, scans)

    def _sample(self) -> list[Path]:
        """A few that are there and not empty, evenly spread."""
        paths = self._paths()
        sample = list[Path]()
        size = 0
        for part in np.array_split(np.arange(len(paths)), _SAMPLED_SCANS):
            tried = (paths[k] for k in part[:: len(part) // 16 + 1])
            path = next((p for p in tried if p.is_file() and p.stat().st_size), None)
            if path and size < _SAMPLED_BYTES:
                sample.append(path)
                size += path.stat().st_size
        return sample or [path for path in paths[:1] if path.is_file()]

    def _counted(self, paths: Sequence[Path]) -> tuple[str, ...]:
        counts = Counter[int | None]()
        errors = []
        for path in paths:
            try:
                counts[_count_in(path)] += 1
            except InputError as error:
                errors.append(error)
        if not counts:
            raise errors[0]
        del counts[None]
        usual = len(self._usual)
        count = max(counts, key=lambda count: (counts[count], count == usual), default=usual)
        if not any(path.stat().st_size for path in paths):
            return tuple(self._usual) or FIELDS[:4]
        require(
            count,
            f"{paths[0]}: its values do not show its columns. Name them in {self._toml}, as in "
            'columns = ["x", "y", "z", "intensity"]',
        )
        return tuple(self._usual) if count == usual else clouds.unnamed_columns(count or 0)


def _count_in(path: Path) -> int | None:
    values = np.fromfile(path, "<f4", MOST_VALUES)
    require(holds_floats(values), f"{path}: does not hold float32 numbers; save it so, or as .npy")
    return count_columns(values)


def _has_rings_for_intensities(named: Fields) -> bool:
    if "intensity" not in named or not len(named["x"]):
        return False
    # At random, since a stride can meet the same few beams again and again.
    rows = np.unique(np.random.default_rng(0).integers(len(named["x"]), size=4096))
    return are_rings(*(named[name][rows] for name in ("intensity", "x", "y", "z")))


def _judged(form: ScanFormat, scans: Sequence[Fields]) -> ScanFormat:
    """With what these samples show. The fields are those that most of them have."""
    ((stored, _),) = Counter(tuple(named) for named in scans).most_common(1)
    scans = [named for named in scans if tuple(named) == stored]
    if _FIFTH in stored and any(are_ages(named[_FIFTH]) for named in scans):
        stored = tuple("age" if name == _FIFTH else name for name in stored)
        form = replace(form, fifth_is_age=True)
    if "intensity" in stored:
        each = [named["intensity"].astype(np.float32) for named in scans]
        # The commonest kind stands for all, so that any other is named when it is read.
        seen = [Intensities.of(values) for values in each]
        telling = [own for own in seen if own.are_telling] or seen
        usual = min(telling, key=lambda own: sum(map(own.contradict, seen)))
        alike = [
            values for values, own in zip(each, seen, strict=True) if not own.contradict(usual)
        ]
        form = replace(form, intensities=Intensities.of(np.concatenate(alike)))
    return replace(form, stored=stored)
