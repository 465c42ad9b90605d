"""Boxes as rows of `x y z length width height yaw class`, for labels and for results."""

import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from boxwright import limits
from boxwright.data.io.table import Columns, read_table
from boxwright.errors import InputError, require
from boxwright.geometry import Array, Boxes
from boxwright.geometry.boxes import plain_number
from boxwright.omissions import Reason, record

_GEOMETRY = "x", "y", "z", "length", "width", "height", "yaw"
_NAMES = {
    **{name: name for name in (*_GEOMETRY, "class", "score", "track_id", "vx", "vy", "visibility")},
    **{"l": "length", "w": "width", "h": "height", "dx": "length", "dy": "width", "dz": "height"},
    **dict.fromkeys(("heading", "heading_angle"), "yaw"),
    **dict.fromkeys(("category", "category_name", "class_name", "label", "name", "type"), "class"),
}
_LABELS, _RESULTS = (
    Columns(
        _NAMES,
        names,
        names,
        ("class", "track_id", "visibility"),
        ("vx", "vy", "visibility", "track_id"),
        ("length", "width", "height"),
    )
    for names in ((*_GEOMETRY, "class"), (*_GEOMETRY, "class", "score"))
)
MAX_METRES = 1e6
UNTRACKED = 2**62 + 2**32

_NO_ID = "", "-1", "nan", "na", "<na>", "none", "null"
_REPEATED_ID = Reason(
    "repeated-track-id",
    "boxes count as tracks of their own, since another of their frame and class has their id",
    "Give each object its own id, or -1 for none.",
)


def read_boxes(path: Path, results: bool = False, columns: Sequence[str] = ()) -> Boxes:
    """Results have a score after the class. Others need a header row, or `columns`."""
    kind = _RESULTS if results else _LABELS
    lines, numbers, texts = read_table(path, kind, limits.BOXES, columns)
    require(("vx" in numbers) == ("vy" in numbers), f"{path}: has only one of vx and vy")
    geometry = np.array([numbers.get(name, []) for name in _GEOMETRY]).T.reshape(-1, 7)
    if (wild := (abs(geometry) > MAX_METRES).any(1)).any():
        raise InputError(f"{path}, line {lines[wild.argmax()]}: has a value over {MAX_METRES:g}")
    return named_boxes(
        path,
        geometry,
        texts.get("class", []),
        texts.get("track_id"),
        scores=np.array(numbers.get("score", [])) if results else None,
        velocities=np.array([numbers["vx"], numbers["vy"]]).T if "vx" in numbers else None,
        visibility=np.array(texts["visibility"], str) if "visibility" in texts else None,
    )


def named_boxes(
    path: Path,
    geometry: Array,
    names: Sequence[str],
    tracks: Sequence[str] | None,
    **fields: Array | None,
) -> Boxes:
    names = list(map(plain_number, names))
    classes = {name: label for label, name in enumerate(dict.fromkeys(names))}
    labels = np.array([classes[name] for name in names], np.int64)
    ids = None if tracks is None else _track_ids(path, names, tracks)
    return Boxes(geometry, labels, tuple(classes), track_ids=ids, **fields)


def _track_ids(path: Path, names: Sequence[str], tracks: Sequence[str]) -> Array:
    """An id that is not a whole number stands for one that is made from its text. A box with no id,
    or with that of an earlier box of its class, is a track of its own, from `UNTRACKED` up.
    """
    ids = []
    seen = set()
    repeated = 0
    for place, (name, text) in enumerate(zip(names, map(plain_number, tracks), strict=True)):
        is_blank = text.casefold() in _NO_ID
        is_repeated = not is_blank and (name, text) in seen
        if is_blank or is_repeated:
            ids.append(UNTRACKED + zlib.crc32(os.fsencode(f"{path} {place}")))
        elif text.isascii() and text.isdigit() and len(text) < 19:
            ids.append(int(text))
        else:
            ids.append(2**62 + zlib.crc32(text.encode()))
        seen.add((name, text))
        repeated += is_repeated
    record(_REPEATED_ID, path, repeated, len(ids))
    return np.array(ids, np.int64)


def result_rows(boxes: Boxes) -> str:
    """A file's text. It has a header row only if there are track ids or velocities."""
    assert boxes.scores is not None
    names = [_quoted(name) for name in boxes.classes]
    columns = {
        **{n: [f"{v:.4f}" for v in boxes.geometry[:, k].tolist()] for k, n in enumerate(_GEOMETRY)},
        "class": [names[label] for label in boxes.labels],
        "score": list(map(repr, boxes.scores.tolist())),
    }
    if boxes.track_ids is not None:
        columns["track_id"] = list(map(str, boxes.track_ids.tolist()))
    if boxes.velocities is not None:
        for name, values in zip(("vx", "vy"), boxes.velocities.T, strict=True):
            columns[name] = [f"{v:.4f}" for v in values.tolist()]
    header = [tuple(columns)] if len(columns) > len(_RESULTS.usual) else []
    return "".join(" ".join(row) + "\n" for row in (*header, *zip(*columns.values(), strict=True)))


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"' if set(name) & set(' ",;#') else name
