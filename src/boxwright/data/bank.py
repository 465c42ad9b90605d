"""The bank of labelled objects that pasting draws from, built on first use and cached."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from platformdirs import user_cache_path
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from boxwright import ops
from boxwright.console import progress
from boxwright.data import Dataset
from boxwright.files import replacing
from boxwright.geometry import Array, Boxes

_VERSION = 1
_MIN_POINTS = 5


@dataclass(frozen=True, eq=False)
class ObjectBank:
    """Boxes as they were recorded, each with the points inside it."""

    boxes: Boxes
    points: Array  # all objects' points, one object after another
    starts: Array  # (len(boxes) + 1,) where each object's points begin

    @cached_property
    def by_class(self) -> list[Array]:
        return [np.flatnonzero(self.boxes.labels == k) for k in range(len(self.boxes.classes))]

    def points_of(self, index: int) -> Array:
        return self.points[self.starts[index] : self.starts[index + 1]]


def load_bank(
    dataset: Dataset, frames: Sequence[int], classes: Sequence[str], aliases: Mapping[str, str]
) -> ObjectBank:
    """The objects in these labelled frames. The cached copy is replaced when a file changes."""
    identity = _VERSION, dataset.folder.resolve(), dataset.split, tuple(classes), dict(aliases)
    path = user_cache_path("boxwright") / f"bank-{_digest(identity).hex()}.safetensors"
    files = [file for index in frames for file in dataset.sources(index) if file.exists()]
    stats = [(file.name, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files]
    state = np.frombuffer(_digest(stats), np.uint8)
    arrays = {}
    with suppress(OSError, SafetensorError):
        arrays = load_file(path)
    if not np.array_equal(arrays.get("state", []), state):
        arrays = _collect(dataset, frames, classes, aliases) | {"state": state}
        # Without a writable cache, the bank is built again next time.
        with suppress(OSError, SafetensorError), replacing(path) as scratch:
            save_file(arrays, scratch)
    boxes = Boxes(arrays["geometry"], arrays["labels"], tuple(classes))
    return ObjectBank(boxes, arrays["points"], arrays["starts"])


def _digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=16).digest()


def _collect(
    dataset: Dataset, frames: Sequence[int], classes: Sequence[str], aliases: Mapping[str, str]
) -> dict[str, Array]:
    kept, clouds = [], [np.empty((0, len(dataset.point_fields)), np.float32)]
    for index in progress(frames, "Collecting objects"):
        frame = dataset[index]
        assert frame.boxes is not None
        boxes = frame.boxes.relabelled(classes, aliases)
        inside = ops.points_in_boxes(frame.points, boxes.geometry.astype(np.float32))
        enough = inside.sum(axis=1) >= _MIN_POINTS
        kept.append(boxes[enough])
        clouds.extend(frame.points[members] for members in inside[enough])
    return {
        "geometry": np.concatenate([boxes.geometry for boxes in kept]),
        "labels": np.concatenate([boxes.labels for boxes in kept]),
        "points": np.concatenate(clouds),
        "starts": np.cumsum([len(cloud) for cloud in clouds]),
    }
