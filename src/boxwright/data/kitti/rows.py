"""Label and result files, as they are written: in the camera's frame."""

import math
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

    def text(self) -> str:
        """The file's contents. Scores keep every digit, since rounding them moves AP."""
        lines = []
        for name, row in zip(self.types, self.values.tolist(), strict=True):
            numbers = (f"{value:.4f}" for value in row[ALPHA:SCORE])
            head = name.replace(" ", "_"), f"{row[TRUNCATION]:.2f}", f"{row[OCCLUSION]:.0f}"
            lines.append(" ".join([*head, *numbers, *map(repr, row[SCORE:])]) + "\n")
        return "".join(lines)


def read_labels(path: Path) -> Rows:
    """Rows of 15 fields."""
    return _read(path, "label", SCORE)


def read_results(path: Path) -> Rows:
    """Rows of 16 fields."""
    return _read(path, "result", SCORE + 1)


def _read(path: Path, kind: str, columns: int) -> Rows:
    types, values = [], []
    for line, fields in read_rows(path, limits.BOXES):
        try:
            if len(fields) != columns + 1:
                raise ValueError(
                    f"a {kind} row has {columns + 1} fields separated by spaces"
                    f"{', the last a score' * (columns > SCORE)}; this one has {len(fields)}"
                )
            types.append(spelling(fields[0]))
            values.append(numbers(fields[1:]))
            if kind == "label" and types[-1] != DONT_CARE:
                sizes = values[-1][HWL]
                if min(sizes) <= 0 and sizes != [-1, -1, -1]:
                    raise ValueError("height, width and length must be above 0")
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    return Rows(types, np.array(values, np.float64).reshape(-1, columns))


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
    return _SPELLINGS.get(name.casefold(), name)
