"""The boxes of many frames in one record."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from boxwright.geometry import Array, Boxes
from boxwright.omissions import Reason, record

UNMATCHED = Reason(
    "unmatched-class",
    "results are not scored, since no label has their class",
    "Give them a label's class with --map, as in --map Vehicle=Car.",
    fatal=1.0,
)
_UNMET = Reason(
    "unmatched-class",
    "names in --map are no class of these labels or results",
    "Check the spelling.",
)


class Listing(NamedTuple):
    frames: Array  # (N,) each box's frame, as an index into a dataset
    boxes: Boxes

    @classmethod
    def of(cls, frames: Sequence[Boxes]) -> "Listing":
        return cls(np.repeat(np.arange(len(frames)), list(map(len, frames))), Boxes.joined(frames))

    def where(self, kept: Array) -> "Listing":
        return Listing(self.frames[kept], self.boxes[kept])


def class_names(frames: Sequence[Boxes]) -> tuple[str, ...]:
    """The classes that occur, commonest first. Names that differ only in case count as one."""
    counts: dict[str, int] = {}
    for boxes in frames:
        for name, count in zip(boxes.classes, np.bincount(boxes.labels).tolist(), strict=False):
            counts[name] = counts.get(name, 0) + count
    spellings: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        if counts[name]:
            spellings.setdefault(name.casefold(), name)
    return tuple(spellings.values())


class Renaming:
    """New names for classes, in any letter case. It notices those that it never meets."""

    def __init__(self, names: Mapping[str, str] | None = None) -> None:
        self._new = {old.casefold(): new for old, new in (names or {}).items()}
        self._unmet = {old.casefold(): old for old in names or ()}

    def __bool__(self) -> bool:
        return bool(self._new)

    def of(self, names: Iterable[str]) -> dict[str, str]:
        """Those of the names that change."""
        changed = {
            name: self._new[name.casefold()] for name in names if name.casefold() in self._new
        }
        for name in changed:
            self._unmet.pop(name.casefold(), None)
        return changed

    def count_unmet(self) -> None:
        record(_UNMET, "--map", len(self._unmet), len(self._new), self._unmet.values())
