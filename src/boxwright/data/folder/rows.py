"""Boxes as rows of `x y z length width height yaw class`, for labels and for results."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from boxwright import limits
from boxwright.data.folder.table import Columns, read_table
from boxwright.errors import InputError, require
from boxwright.geometry import Array, Boxes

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
    )
    for names in ((*_GEOMETRY, "class"), (*_GEOMETRY, "class", "score"))
)
MAX_METRES = 1e6


def read_boxes(path: Path, results: bool = False, columns: Sequence[str] = ()) -> Boxes:
    """Results have a score after the class. Others need a header row, or `columns`."""
    kind = _RESULTS if results else _LABELS
    lines, numbers, texts = read_table(path, kind, limits.BOXES, columns)
    require(("vx" in numbers) == ("vy" in numbers), f"{path}: has only one of vx and vy")
    geometry = np.array([numbers.get(name, []) for name in _GEOMETRY]).T.reshape(-1, 7)
    if (wild := (abs(geometry) > MAX_METRES).any(1)).any():
        raise InputError(f"{path}, line {lines[wild.argmax()]}: has a value over {MAX_METRES:g}")
    tracks = texts.get("track_id")
    return named_boxes(
        geometry,
        texts.get("class", []),
        # A box with no id is a track of its own.
        tracks and [text or f"{path} {k}" for k, text in enumerate(tracks)],
        scores=np.array(numbers.get("score", [])) if results else None,
        velocities=np.array([numbers["vx"], numbers["vy"]]).T if "vx" in numbers else None,
        visibility=np.array(texts["visibility"], str) if "visibility" in texts else None,
    )


def named_boxes(
    geometry: Array, names: Sequence[str], tracks: Sequence[str] | None, **fields: Array | None
) -> Boxes:
    """A track id that is not a whole number stands for one that is made from its text."""
    classes = {name: label for label, name in enumerate(dict.fromkeys(names))}
    labels, ids = np.array([classes[name] for name in names], np.int64), None
    if tracks is not None:
        tracks = [re.sub(r"^(\d+)[.,]0+$", r"\1", text) for text in tracks]
        whole = (t.isascii() and t.isdigit() and len(t) < 19 for t in tracks)
        numbers = (
            int(t) if w else 2**62 + zlib.crc32(t.encode())
            for t, w in zip(tracks, whole, strict=True)
        )
        ids = np.fromiter(numbers, np.int64)
    return Boxes(geometry, labels, tuple(classes), track_ids=ids, **fields)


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
