"""The GT database: labelled objects that pasting draws from, built on first use and cached."""

import os
from collections.abc import Sequence
from functools import partial

import numpy as np

from boxwright.console import progress
from boxwright.data import Dataset
from boxwright.data.inside import points_inside
from boxwright.data.io.cache import Chunks, cached
from boxwright.data.selection import DataConfig
from boxwright.files import read_ahead
from boxwright.geometry import Array, Boxes

_VERSION = 4
_MIN_POINTS = 5


class ObjectBank:
    """The boxes of a dataset's frames as they were recorded, each with the points inside it.

    The points stay in one file, which all loader processes map.
    """

    def __init__(self, dataset: Dataset, classes: Sequence[str], config: DataConfig) -> None:
        reading = config.aliases, config.sweeps, config.drop_near, config.fields_of(dataset)
        identity = _VERSION, dataset.folder.resolve(), dataset.split, tuple(classes), reading
        collect = partial(_collect, dataset, classes, config)
        self._arrays = arrays = cached("bank", identity, dataset.sources(), collect)
        velocities = arrays["velocities"]
        self.boxes = Boxes(arrays["geometry"], arrays["labels"], tuple(classes), None, velocities)
        self.by_class = [np.flatnonzero(self.boxes.labels == k) for k in range(len(classes))]
        self._starts = np.append(0, arrays["counts"].cumsum())

    def points_of(self, index: int) -> Array:
        return self._arrays["points"][self._starts[index] : self._starts[index + 1]]


def _collect(dataset: Dataset, classes: Sequence[str], config: DataConfig) -> Chunks:
    fields = config.fields_of(dataset)

    def objects(index: int) -> dict[str, Array]:
        frame = dataset[index]
        assert frame.boxes is not None
        points = config.points(frame, fields)
        boxes = config.labels(frame.boxes, classes)
        inside = points_inside(points, boxes.geometry)
        enough = inside.counts >= _MIN_POINTS
        boxes = boxes[enough]
        return {
            "geometry": boxes.geometry,
            "labels": boxes.labels,
            "counts": inside.counts[enough],
            "points": points[inside.rows[np.repeat(enough, inside.counts)]],
            "velocities": np.asarray(boxes.velocities),
        }

    chunks = read_ahead(objects, range(len(dataset)), min(os.cpu_count() or 1, 8))
    return progress(chunks, "Collecting objects", len(dataset))
