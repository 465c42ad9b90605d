"""The one box convention, and the record that keeps a box's fields together.

A box is (x, y, z, length, width, height, yaw): the geometric centre, z up, length along the
heading, yaw counter-clockwise from +x, in metres and radians.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Self

import numpy as np

from boxwright.errors import InputError, require
from boxwright.geometry.transforms import Array, as_array, as_pose, chosen_rows, transform_points

# The bottom face counter-clockwise from the front left, then the top face likewise.
_CORNER_SIGNS = np.array(
    [(x, y, z) for z in (-1, 1) for x, y in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
)
BOX_EDGES = np.array(
    [(i + face, (i + 1) % 4 + face) for face in (0, 4) for i in range(4)]
    + [(i, i + 4) for i in range(4)]
)


_COLUMNS = {"geometry": (7,), "velocities": (2,), "quality": (2,)}
_WHOLE, _TEXTS = ("labels", "track_ids"), ("attributes", "visibility")


def wrap_angle(angle: Array) -> Array:
    """The same angles in [-pi, pi)."""
    return (angle + np.pi) % (2 * np.pi) - np.pi


def corners(boxes: Array) -> Array:
    """(N, 7) boxes -> (N, 8, 3): the bottom face counter-clockwise from front left, the top."""
    along, across, up = np.moveaxis(boxes[:, None, 3:6] / 2 * _CORNER_SIGNS, -1, 0)
    cos = np.cos(boxes[:, 6:7])
    sin = np.sin(boxes[:, 6:7])
    turned = np.stack([cos * along - sin * across, sin * along + cos * across, up], axis=-1)
    return boxes[:, None, :3] + turned


@dataclass(frozen=True, eq=False)
class Boxes:
    """N boxes with their classes. Indexing selects from every field at once.

    `np.asarray(boxes)` is `geometry`, so the record can be passed to `boxwright.ops` as it is.
    Lists and tensors become arrays.
    """

    geometry: Array  # (N, 7)
    labels: Array  # (N,) indices into `classes`
    classes: tuple[str, ...]
    scores: Array | None = None  # (N,)
    velocities: Array | None = None  # (N, 2) metres a second; NaN where unknown
    track_ids: Array | None = None  # (N,) integers, equal for one object in different frames
    quality: Array | None = None  # (N, 2) a model's centerness and yawness, from 0 to 1
    attributes: Array | None = None  # (N,) names such as "vehicle.parked", or ""
    visibility: Array | None = None  # (N,) the dataset's name for the level, or ""
    lidar_points: Array | None = None  # (N,) as the dataset counts them; -1 where it does not
    radar_points: Array | None = None  # (N,) likewise

    def __post_init__(self) -> None:
        require(not isinstance(self.classes, str | Mapping), "Boxes.classes is a sequence of names")
        fields = vars(self)
        fields.update(classes=tuple(self.classes))
        for name in "geometry", "labels":
            require(fields[name] is not None, "Boxes need geometry and labels")
        for name, given in self._per_box().items():
            fields[name] = values = _column(name, given)
            if values.shape != (shape := (len(self.geometry), *_COLUMNS.get(name, ()))):
                raise InputError(f"Boxes.{name} has shape {values.shape}, not {shape}")
        if len(self) and not 0 <= self.labels.min() <= self.labels.max() < len(self.classes):
            raise InputError(f"Boxes.labels must be places among the {len(self.classes)} classes")

    def _per_box(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "classes" and v is not None}

    def __len__(self) -> int:
        return len(self.geometry)

    def __getitem__(self, index: Any) -> Self:
        require(not isinstance(index, bool), "names is a list: to select by class, use relabelled")
        rows = chosen_rows(index, len(self))
        return replace(self, **{k: values.take(rows, 0) for k, values in self._per_box().items()})

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.geometry, dtype=dtype, copy=copy)

    def __add__(self, other: Self) -> Self:
        """These boxes followed by the others, which have the same classes and fields."""
        return self.joined([self, other])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """One or more records with the same classes and fields, end to end."""
        require(all(isinstance(part, Boxes) for part in parts), "Boxes join only other Boxes")
        first = parts[0]
        fields = [part._per_box() for part in parts]
        if len({(part.classes, *named) for part, named in zip(parts, fields, strict=True)}) > 1:
            raise InputError("only boxes with the same classes and fields can be joined")
        joined: dict[str, Any] = {k: np.concatenate([f[k] for f in fields]) for k in fields[0]}
        return replace(first, **joined)

    def to_frame(self, world_from_frame: Array) -> Self:
        """World boxes in the frame of a sensor with this (4, 4) pose, and upright in it."""
        world_from_frame = as_pose(world_from_frame, "the pose")
        return self._moved(np.linalg.inv(world_from_frame), world_from_frame[:2, :2].T)

    def to_world(self, world_from_frame: Array) -> Self:
        """The exact inverse of `to_frame`, even for a tilted sensor."""
        world_from_frame = as_pose(world_from_frame, "the pose")
        return self._moved(world_from_frame, np.linalg.inv(world_from_frame[:2, :2].T))

    def _moved(self, for_centres: Array, for_directions: Array) -> Self:
        geometry = self.geometry.astype(np.float64)
        geometry[:, :3] = transform_points(for_centres, geometry[:, :3])
        x, y = for_directions @ [np.cos(geometry[:, 6]), np.sin(geometry[:, 6])]
        geometry[:, 6] = np.arctan2(y, x)
        velocities = None if self.velocities is None else self.velocities @ for_directions.T
        return replace(self, geometry=geometry, velocities=velocities)

    @property
    def unseen(self) -> Array:
        """(N,) whether the dataset says that no LiDAR or radar point lies in each box."""
        if self.lidar_points is None or self.radar_points is None:
            return np.zeros(len(self), bool)
        return self.lidar_points + self.radar_points == 0

    @property
    def learnable(self) -> Array:
        """(N,) whether each box was seen and has three sides above 0."""
        return ~self.unseen & (self.geometry[:, 3:6] > 0).all(axis=1)

    @property
    def names(self) -> list[str]:
        """Each box's class name."""
        return [self.classes[label] for label in self.labels]

    def relabelled(self, classes: Sequence[str], aliases: Mapping[str, str] | None = None) -> Self:
        """Only the boxes of `classes`, labelled by that list. Letter case is ignored.

        `aliases` maps further names to members of `classes`.
        """
        require(not isinstance(classes, str), "relabelled takes a sequence of names")
        known = {class_key(name): label for label, name in enumerate(classes)}
        for name in (aliases or {}).values():
            require(class_key(name) in known, f"an alias leads to {name!r}, which is not a class")
        known = {class_key(k): known[class_key(v)] for k, v in (aliases or {}).items()} | known
        table = np.array([known.get(class_key(name), -1) for name in self.classes], np.int64)
        rows = np.flatnonzero(table[self.labels] >= 0)
        kept = {name: values.take(rows, 0) for name, values in self._per_box().items()}
        return replace(self, **kept | {"labels": table[kept["labels"]]}, classes=tuple(classes))

    def renamed(self, names: Mapping[str, str]) -> Self:
        """With each class in `names` under its new name, which may be another's."""
        changes = {class_key(old): new for old, new in names.items()}
        new = [changes.get(class_key(name), name) for name in self.classes]
        classes = tuple(dict.fromkeys(new))
        table = np.array([classes.index(name) for name in new], np.int64)
        return replace(self, labels=table[self.labels], classes=classes)


def plain_number(text: str) -> str:
    """A whole number that was saved as a float, such as 3.0 or 3.000e+00, as 3. Else the text."""
    if not re.fullmatch(r"-?\d+[.,]\d+([eE][-+]?\d\d?)?", text):
        return text
    value = Decimal(text.replace(",", "."))
    return str(int(value)) if value == int(value) else text


def class_key(name: str) -> str:
    """The same for all spellings of one class."""
    return plain_number(name).casefold()


def _column(name: str, given: Any) -> Array:
    """One of the record's fields as an array of its kind."""
    values = as_array(given, f"Boxes.{name}")
    if values.shape == (0,):
        values = values.reshape(0, *_COLUMNS.get(name, ()))
    kind = values.dtype.kind
    if not values.ndim or not (name in _TEXTS or kind in "fiu"):
        raise InputError(f"Boxes.{name} must be numbers, with a row for each box")
    if name in _WHOLE and kind == "f":
        require(not (values % 1).any(), f"Boxes.{name} must be whole numbers")
        return values.astype(np.int64)
    return values.astype(float) if kind != "f" and name in (*_COLUMNS, "scores") else values
