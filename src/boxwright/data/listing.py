"""The boxes of many frames in one record."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from boxwright.geometry import Array, Boxes
from boxwright.omissions import Reason

UNMATCHED = Reason(
    "unmatched-class",
    "results are not scored, since no label has their class",
    "Give them a label's class with --map, as in --map Vehicle=Car.",
    fatal=1.0,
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
