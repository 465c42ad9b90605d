"""Reading the JSON tables: only the fields that are used, a batch of rows at a time."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np

from boxwright.errors import InputError
from boxwright.files import map_file, read_json
from boxwright.geometry import Array

Vector = tuple[float, float, float]
Quaternion = tuple[float, float, float, float]

OUTSIDE = -2  # a token that is not in its table; an empty token is -1
_BATCH = 1 << 20  # bytes
_BETWEEN_ROWS = re.compile(rb"}\s*,\s*{")
Whole = Annotated[int, msgspec.Meta(ge=-1, le=10**9)]


class Row(msgspec.Struct, gc=False):
    table: ClassVar[str]
    token: str


class Attribute(Row):
    table = "attribute"
    name: str


class Category(Row):
    table = "category"
    name: str


class Visibility(Row):
    table = "visibility"
    level: str


class Instance(Row):
    table = "instance"
    category_token: str


class Scene(Row):
    table = "scene"
    name: str
    first_sample_token: str = ""
    last_sample_token: str = ""


class Sample(Row):
    table = "sample"
    scene_token: str
    timestamp: float
    prev: str
    next: str


class Sensor(Row):
    table = "sensor"
    channel: str
    modality: str


class Pose(Row):
    table = "ego_pose"
    translation: Vector
    rotation: Quaternion


class Calibration(Pose):
    table = "calibrated_sensor"
    sensor_token: str
    camera_intrinsic: list[Vector] | None = None


class Capture(Row):
    table = "sample_data"
    sample_token: str
    ego_pose_token: str
    calibrated_sensor_token: str
    timestamp: float
    is_key_frame: bool
    filename: str
    prev: str
    width: Whole | None = None
    height: Whole | None = None


class Annotation(Pose):
    table = "sample_annotation"
    sample_token: str
    instance_token: str
    attribute_tokens: tuple[str, ...]
    size: Vector
    prev: str
    next: str
    visibility_token: str | None = None
    num_lidar_pts: Whole = -1
    num_radar_pts: Whole = 0


KINDS = (
    *(Attribute, Category, Visibility, Instance, Scene, Sample),
    *(Sensor, Pose, Calibration, Capture, Annotation),
)


def table_path(folder: Path, kind: type[Row]) -> Path:
    return folder / f"{kind.table}.json"


def read_batches[R: Row](folder: Path, kind: type[R]) -> Iterator[list[R]]:
    """The table's rows in at least one batch. Trainval's would not fit in 4 GB at once."""
    path = table_path(folder, kind)
    start = 0
    done = 0
    text, listed = map_file(path), list[kind]  # type: ignore[valid-type]
    # A cut that is not between two rows leaves a quote or a bracket open, so it cannot go unseen.
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        while True:
            cut = _BETWEEN_ROWS.search(text, start + _BATCH)
            opening = b"[" if start else b""
            piece = (
                (opening, text[start : cut.start() + 1], b"]") if cut else (opening, text[start:])
            )
            rows = msgspec.json.decode(b"".join(piece), type=listed)
            yield rows
            if not cut:
                return
            start, done = cut.end() - 1, done + len(rows)
    yield read_json(path, listed)[done:]


class Table[R: Row]:
    """Rows that other tables refer to by token."""

    def __init__(self, folder: Path, kind: type[R], rows: list[R] | None = None) -> None:
        self.path = table_path(folder, kind)
        self.rows = list(chain.from_iterable(read_batches(folder, kind))) if rows is None else rows
        self.places = {row.token: place for place, row in enumerate(self.rows)}
        if len(self.places) < len(self.rows):
            twice = next(r.token for i, r in enumerate(self.rows) if self.places[r.token] != i)
            raise InputError(f"{self.path}: token {twice!r} is on more than one row")

    def find(self, rows: Sequence[Row], field: str, optional: bool = False) -> Array:
        """The places of the rows that `field` of the other table's `rows` refers to."""
        return self.resolve(rows, field, list(map(attrgetter(field), rows)), optional)

    def resolve(
        self, rows: Sequence[Row], field: str, tokens: Sequence[str | None], optional: bool
    ) -> Array:
        places = look_up(self.places, tokens)
        for i in np.flatnonzero(places < -optional)[:1]:
            raise dangling(self.path, rows[i].table, rows[i].token, field, tokens[i])
        return places


def look_up(places: Mapping[Any, int], tokens: Sequence[str | None]) -> Array:
    """Each token's place: -1 if it is empty, and OUTSIDE if it is unknown."""
    found = np.fromiter(map(places.get, tokens, repeat(OUTSIDE)), np.int32, len(tokens))
    unknown = np.flatnonzero(found == OUTSIDE)
    found[unknown[[not tokens[i] for i in unknown.tolist()]]] = -1
    return found


def dangling(target: Path, table: str, row: str, field: str, token: str | None) -> InputError:
    return InputError(
        f"{target.with_stem(table)}: row {row} has {field} {token!r}, which is not in {target.name}"
    )


def column(rows: Sequence[Any], field: str, dtype: Any = np.float64, width: int = 0) -> Array:
    """One field of every row: (N,), or (N, width) for a field that is a sequence."""
    values: Iterable[Any] = map(attrgetter(field), rows)
    if not width:
        return np.fromiter(values, dtype, len(rows))
    return np.fromiter(chain.from_iterable(values), dtype, len(rows) * width).reshape(-1, width)


def poses(folder: Path, rows: Sequence[Pose]) -> Array:
    """(N, 7): each row's translation and quaternion."""
    values = np.hstack([column(rows, "translation", width=3), column(rows, "rotation", width=4)])
    for i in np.flatnonzero(~values[:, 3:].any(axis=1))[:1]:
        path = table_path(folder, type(rows[i]))
        raise InputError(f"{path}: row {rows[i].token} has a rotation of all zeros")
    return values


def texts(values: Iterable[str]) -> Array:
    """Strings as an array of UTF-8 bytes, which can be mapped from a file."""
    return np.array([value.encode() for value in values], "S")


def strings(values: Array) -> list[str]:
    """The inverse of `texts`."""
    return [value.decode() for value in values.tolist()]
