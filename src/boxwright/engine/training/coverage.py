"""What a recipe would leave out of a training set."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from boxwright import limits
from boxwright.data import Dataset
from boxwright.engine.recipe import Recipe
from boxwright.errors import require
from boxwright.geometry import Boxes
from boxwright.geometry.boxes import class_key
from boxwright.omissions import Reason, record

_SAMPLED_SCANS = 8
# Fields that say when, where or by which beam a point was measured, or what a camera saw there.
_BOOKKEEPING = {
    *("ring", "channel", "line", "laser_id", "tag", "return_type", "id", "index", "label"),
    *("t", "time", "timestamp", "time_stamp", "offset_time", "time_offset", "gps_time"),
    *("range", "distance", "azimuth", "elevation", "curvature"),
    *("rgb", "rgba", "r", "g", "b", "red", "green", "blue", "alpha"),
    *("nx", "ny", "nz", "normal_x", "normal_y", "normal_z"),
}

_OTHER_CLASS = Reason(
    "other-class",
    "labels count as background, since the recipe lacks their class",
    "Add it to the model's classes, or map it to one in data.aliases.",
)
_UNLABELLED_CLASS = Reason(
    "unlabelled-class",
    "classes will never be found, since they have no training label in range",
    "Label some, map another name to them in data.aliases, or take them out of the recipe.",
)
_UNLEARNABLE = Reason(
    "unlearnable",
    "labels are left out, since the dataset says that they hold no point, or a side is 0",
    "Check their point counts and sizes.",
    notable=0.5,
)
_RANGE_FIX = (
    "Turn the scans so that they fit, or widen it: centerpoint-auto takes it from the data."
)
_LABELS_OUT_OF_RANGE = Reason(
    "out-of-range", "labels lie outside the model's range", _RANGE_FIX, notable=0.3, fatal=0.9
)
_POINTS_OUT_OF_RANGE = Reason(
    *("out-of-range", "points lie outside the model's range", _RANGE_FIX),
    notable=0.8,
    fatal=0.99,
    as_share=True,
)
_UNUSED_FIELD = Reason(
    "unused-field",
    "point fields are not trained on",
    "To use them, list the fields in data.point_fields. Columns get their names in dataset.toml.",
)


def count_labels(dataset: Dataset, recipe: Recipe[Any], inherited: Sequence[str] = ()) -> list[str]:
    """Reads every label file. Returns the classes that have no label, but are `inherited`."""
    classes, source = recipe.model.classes, dataset.split
    known = {
        class_key(name) for name in (*classes, *recipe.data.aliases, *dataset.background_classes)
    }
    others = Counter[str]()
    parts = []
    total = 0
    wanted = 0
    for index in range(len(dataset)):
        boxes = dataset.boxes(index)
        limits.require_within(dataset.label_source(index), len(boxes), limits.LABELS, "labels")
        others.update(name for name in boxes.names if class_key(name) not in known)
        own = boxes.relabelled(classes, recipe.data.aliases)
        total, wanted = total + len(boxes), wanted + len(own)
        parts.append(Boxes(own.geometry, own.labels, classes)[own.learnable])
    learnt = Boxes.joined(parts)
    require(
        wanted,
        f"{dataset.root}: no training label is of one of the model's classes "
        f"({', '.join(classes)}). The others are: {', '.join(others) or 'none'}",
    )
    require(len(learnt), f"{dataset.root}: every label has no points, or a side of 0")
    record(_OTHER_CLASS, source, others.total(), total, others)
    record(_UNLEARNABLE, source, wanted - len(learnt), wanted, [f"split {source}"])
    near = recipe.model.learns(learnt.geometry)
    record(_LABELS_OUT_OF_RANGE, source, (~near).sum(), len(learnt), [recipe.model.range_text])
    absent = set(classes) - {classes[label] for label in np.unique(learnt.labels[near])}
    known = {class_key(name) for name in inherited}
    lost = [name for name in absent if class_key(name) not in known]
    record(_UNLABELLED_CLASS, source, len(lost), len(classes), lost)
    return [name for name in classes if name in absent and name not in lost]


def count_points(dataset: Dataset, recipe: Recipe[Any]) -> None:
    """Reads a few scans."""
    if "lidar" not in recipe.sensors:
        return
    config = recipe.model
    stored = dataset.stored_fields
    unused = set(stored) - {*dataset.point_fields, *_BOOKKEEPING}
    if not recipe.data.point_fields:
        record(_UNUSED_FIELD, dataset.split, len(unused), len(stored), unused)
    for frame in dataset.sample(_SAMPLED_SCANS):
        points = frame.read_points(1, fields=recipe.data.point_fields)
        outside = len(points) - config.holds(points).sum()
        record(_POINTS_OUT_OF_RANGE, frame.id, outside, len(points), [config.range_text])
