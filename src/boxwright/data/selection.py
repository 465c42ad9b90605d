"""A recipe's `data` section: which frames, points and labels a run learns from."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta
from msgspec.structs import force_setattr

from boxwright.data import Dataset, Frame
from boxwright.data.augment.clips import ClipsConfig
from boxwright.errors import require
from boxwright.geometry import Array, Boxes
from boxwright.settings import Settings


class DataConfig(Settings, frozen=True):
    train_split: str = "train"
    val_split: str = "val"
    aliases: dict[str, str] = {}  # noqa: RUF012 (msgspec copies an empty default)
    point_fields: tuple[str, ...] = ()
    sweeps: Annotated[int, Meta(ge=1, le=100)] = 10
    drop_near: bool = False
    balance_classes: bool = False
    clips: ClipsConfig = ClipsConfig()

    def __post_init__(self) -> None:
        fields = tuple(name.casefold() for name in self.point_fields)
        force_setattr(self, "point_fields", fields)
        require(
            fields[:3] in ((), ("x", "y", "z")) and len(set(fields)) == len(fields),
            "data.point_fields starts with x, y and z, and names each field once",
        )
        require("age" not in fields[:-1], "data.point_fields has any age last")

    def fields_of(self, dataset: Dataset) -> tuple[str, ...]:
        """The point fields that are trained on. An intensity that never varies would leave its
        weights untrained, for other scans to meet.
        """
        fields = dataset.point_fields
        is_filler = fields[-1] == "intensity" and dataset.scans.format.has_one_intensity
        return self.point_fields or (fields[:-1] if is_filler else fields)

    def points(self, frame: Frame, fields: Sequence[str] = ()) -> Array:
        return frame.read_points(self.sweeps, self.drop_near, fields or self.point_fields)

    def labels(self, boxes: Boxes, classes: Sequence[str], identities: bool = False) -> Boxes:
        """The boxes of these classes that a sensor saw, with only the fields that are learnt.

        With `identities` they have track ids, which are their places if the dataset has none.
        """
        ids = np.arange(len(boxes)) if boxes.track_ids is None else boxes.track_ids
        unknown = np.full((len(boxes), 2), np.nan)
        learnt = (
            unknown if boxes.velocities is None else boxes.velocities,
            ids if identities else None,
        )
        bare = Boxes(boxes.geometry, boxes.labels, boxes.classes, None, *learnt)
        return bare[boxes.learnable].relabelled(classes, self.aliases)

    def epoch(self, dataset: Dataset, classes: Sequence[str], seed: int) -> Array:
        """The indices of the frames that make one epoch.

        With CBGS, each class that occurs gets an equal share, drawn from the frames that hold it.
        """
        if not self.balance_classes:
            return np.arange(len(dataset))
        holds = np.zeros((len(classes), len(dataset)), bool)
        for index in range(len(dataset)):
            holds[self.labels(dataset.boxes(index), classes).labels, index] = True
        holds = holds[holds.any(axis=1)]
        rng = np.random.default_rng([seed, 2])
        share = holds.sum() // len(holds)
        return np.concatenate([rng.choice(np.flatnonzero(row), share) for row in holds])
