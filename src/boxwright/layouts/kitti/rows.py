"""Label and result files, as they are written: in the camera's frame."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from boxwright import limits
from boxwright.errors import InputError
from boxwright.files import read_rows
from boxwright.geometry import Array

CLASSES = ("Car", "Pedestrian", "Cyclist", "Van", "Truck", "Person_sitting", "Tram", "Misc")
DONT_CARE = "DontCare"
_SPELLINGS = {name.casefold(): name for name in (*CLASSES, DONT_CARE)}

# Columns of `Rows.values`.
TRUNCATION, OCCLUSION, ALPHA, ROTATION, SCORE = 0, 1, 2, 13, 14
OUTLINE, HWL, LOCATION = slice(3, 7), slice(7, 10), slice(10, 13)
NO_ANGLE, NO_LOCATION = -10, -1000


@dataclass(frozen=True, eq=False)
class Rows:
    """A file's rows. The numbers are truncation, occlusion, alpha, the 2D box, height, width,
    length, the centre of the bottom face and rotation_y; results add a score.
    """

    types: list[str]
    values: Array  # (N, 14) for labels and (N, 15) for results

    @property
    def solid(self) -> Array:
        """(N,) whether each row has a 3D box, and not the placeholders for one."""
        values = self.values
        return (values[:, HWL] > 0).all(axis=1) & (values[:, LOCATION] != NO_LOCATION).all(axis=1)

    @property
    def boxed(self) -> Array:
        """(N,) whether each row is an object with a 3D box."""
        return self.solid & np.array([name != DONT_CARE for name in self.types], bool)

    def renamed(self, names: Mapping[str, str]) -> "Rows":
        """With each class in `names`, in any letter case, under its new name."""
        changes = {old.casefold(): spelling(new) for old, new in names.items()}
        return Rows([changes.get(name.casefold(), name) for name in self.types], self.values)

    def text(self) -> str:
        """The file's contents. Scores keep every digit, since rounding them moves AP."""
        lines = []
        for name, row in zip(self.types, self.values.tolist(), strict=True):
            numbers = (f"{value:.4f}" for value in row[ALPHA:SCORE])
            head = name.replace(" ", "_"), f"{row[TRUNCATION]:.2f}", f"{row[OCCLUSION]:.0f}"
            lines.append(" ".join([*head, *numbers, *map(repr, row[SCORE:])]) + "\n")
        return "".join(lines)


def read_labels(path: Path, name: Callable[[str], str] | None = None) -> Rows:
    """Rows of 15 fields. Some exporters add a score or an id to every row, which is not used.

    `name` gives a class its spelling.
    """
    return _read(path, "label", SCORE, name or spelling)


def read_results(path: Path) -> Rows:
    """Rows of 16 fields."""
    return _read(path, "result", SCORE + 1, spelling)


def _read(path: Path, kind: str, columns: int, name: Callable[[str], str]) -> Rows:
    types = []
    values = []
    width = 0
    for line, fields in read_rows(path, limits.BOXES):
        try:
            while len(fields) > columns + 1 and fields[0][0].isalpha() and _is_word(fields[1]):
                fields[:2] = [" ".join(fields[:2])]
            is_object = fields[0].casefold() != DONT_CARE.casefold()
            width = width or (len(fields) if is_object else 0)
            # Only where all rows have them are further fields more than a number typed in two.
            further = kind == "label" and len(fields) > columns and not is_object
            further |= kind == "label" and len(fields) == width > columns
            if not further and len(fields) != columns + 1:
                last = ", the last a score" if columns > SCORE else ""
                raise ValueError(
                    f"a {kind} row has {columns + 1} fields separated by spaces"
                    f"{last}; this one has {len(fields)}"
                )
            if is_object and len(fields) != width:
                raise ValueError(f"has {len(fields)} fields, but an earlier row has {width}")
            types.append(name(fields[0]))
            values.append(numbers(fields[1 : columns + 1]))
            sizes = values[-1][HWL]
            if kind == "label" and is_object and min(sizes) <= 0 < max(sizes):
                raise ValueError("height, width and length must be above 0")
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    return Rows(types, np.array(values, np.float64).reshape(-1, columns))


def _is_word(field: str) -> bool:
    return field[0].isalpha() and field.casefold() not in ("nan", "inf")


def numbers(fields: list[str]) -> list[float]:
    """The fields as finite numbers, or a ValueError that quotes the first one that is not."""
    values = list(map(float, fields))
    if not math.isfinite(sum(values)):
        bad = max(fields, key=lambda field: not math.isfinite(float(field)))
        raise ValueError(f"{bad!r} is not a finite number")
    return values


@lru_cache(maxsize=1024)
def spelling(name: str) -> str:
    """KITTI's own spelling of a type, or the name itself if it is not one of KITTI's."""
    if not (name[0].isalpha() and name[-1].isalnum()):
        raise ValueError(f"a row starts with a class name such as Car, not {name!r}")
    return _SPELLINGS.get(name.casefold(), name.replace(" ", "_"))
