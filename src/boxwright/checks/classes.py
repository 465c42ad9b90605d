"""What the labels show by themselves, class by class."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from boxwright.checks.findings import ALL, Finding, some
from boxwright.data import Dataset
from boxwright.errors import InputError
from boxwright.geometry import Array
from boxwright.omissions import Ledger

_LEAST_BOXES, _LEAST_YAWS = 3, 10
_LONG = r"\b(car|van|truck|bus|tram|trailer|vehicle|boat|ship|\w*cycl\w+|\w*bike)s?\b"
_ROAD = r"(\w+\.)?(car|van|truck|bus|vehicle)"
_WIDE = r"barrier|sign|gate|fence|door|board|bench|wall|rack|shelf|pedestrian|person|human"


def shape_findings(boxes: Array, names: Array) -> Iterator[Finding]:
    """Of (N, 7) boxes with sides above 0, and their (N,) class names."""
    for name in dict.fromkeys(names.tolist()):
        own = boxes[names == name]
        words = name.casefold().replace("_", " ")
        length, width, height = np.median(own[:, 3:6], 0)
        is_vehicle = re.search(_LONG, words)
        is_absurd = length > 60 or (height > 1.5 * max(length, width))
        if is_absurd and len(own) >= _LEAST_BOXES and re.fullmatch(_ROAD, words):
            yield Finding(
                "implausible-size",
                f"A usual {name} is {length:.1f} m long, {width:.1f} wide and {height:.1f} high.",
                "Give length, width and height in the layout's order, in metres.",
                ALL,
            )
            continue
        wide = own[:, 4] > 1.4 * own[:, 3]
        if len(own) >= _LEAST_BOXES and wide.mean() >= 0.9 and not re.search(_WIDE, words):
            yield Finding(
                "wider-than-long",
                f"{wide.sum()} of {len(own)} boxes of {name} are wider than long: {length:.1f} m "
                f"along the heading, and {width:.1f} m across.",
                "Unless they face that way, exchange length and width, and turn each yaw by π/2.",
                ALL if is_vehicle else (),
            )
    if len(boxes) >= _LEAST_YAWS and not boxes[:, 6].any():
        fix = "If the objects do turn, their headings were lost: export the labels again."
        yield Finding("yaw-zero", f"Every one of the {len(boxes)} yaws is exactly 0.", fix)


def split_findings(dataset: Dataset, classes: Mapping[str, set[str]]) -> Iterator[Finding]:
    """`classes` are the names in each frame that was read, by its id."""
    sides: list[list[set[str]]] = []
    with Ledger(), suppress(InputError):  # a list that cannot be read has its own finding
        if dataset.has_split("val"):
            splits = [dataset.with_split(split).ids for split in ("train", "val")]
            sides = [[classes[name] for name in ids if name in classes] for ids in splits]
    if not (sides and all(sides)):
        return
    train, val = ([name.casefold() for names in side for name in names] for side in sides)
    spellings = {name.casefold(): name for names in classes.values() for name in names}
    for name in map(str.casefold, dataset.background_classes):
        spellings.pop(name, None)
    fix = "Move a drive that has them to the other split."
    if alone := sorted(spellings[name] for name in set(val) - set(train) if name in spellings):
        evidence = f"These classes are only in val, so they cannot be learnt: {some(alone, 10)}."
        yield Finding("class-split", evidence, fix)
    alone = sorted(spellings[name] for name in set(train) - set(val) if name in spellings)
    if alone and not dataset.chosen_val:  # a split that nobody listed is not the data's fault
        evidence = f"These classes are only in train, so they get no score: {some(alone, 10)}."
        yield Finding("class-split", evidence, fix)
