"""A dataset's predictions, read from files or fresh from a detector, in each layout's own terms."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from boxwright.data import Dataset
from boxwright.data.folder.dataset import FolderDataset
from boxwright.data.folder.rows import read_boxes
from boxwright.data.kitti import rows as kitti_rows
from boxwright.data.kitti.convert import boxes_from_rows, rows_from_boxes
from boxwright.data.kitti.dataset import KittiDataset
from boxwright.data.listing import Listing, class_names
from boxwright.data.nuscenes.dataset import NuScenesDataset
from boxwright.data.nuscenes.results import as_submitted, read_submission
from boxwright.errors import require
from boxwright.geometry import Boxes, Camera
from boxwright.metrics import kitti, nuscenes_detection, nuscenes_tracking, plain
from boxwright.metrics.matching import Comparison
from boxwright.metrics.nuscenes_filter import counted

Scores: TypeAlias = (
    kitti.KittiScores
    | nuscenes_detection.DetectionScores
    | nuscenes_tracking.TrackingScores
    | plain.PlainScores
)

# Turns KITTI's camera frame so that z is up. Scoring then needs no calibration files.
_LEVEL = Camera(
    np.eye(3, 4), np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1.0]]), (0, 0)
)


class Results(ABC):
    dataset: Dataset

    @abstractmethod
    def boxes(self, index: int) -> Boxes:
        """One frame's predictions, in its LiDAR's coordinates."""

    @abstractmethod
    def scores(self, loose: bool = False) -> list[Scores]:
        """By the layout's own metric. `loose` lowers KITTI's overlaps."""

    @property
    @abstractmethod
    def comparison(self) -> Comparison: ...


@dataclass
class _Kitti(Results):
    dataset: KittiDataset
    found: Sequence[kitti_rows.Rows]

    @cached_property
    def _labels(self) -> list[kitti_rows.Rows]:
        return [self.dataset.labels(index) for index in range(len(self.dataset))]

    def boxes(self, index: int) -> Boxes:
        return boxes_from_rows(self.found[index], self.dataset.camera(index))

    def scores(self, loose: bool = False) -> list[Scores]:
        return [kitti.evaluate(self._labels, self.found, loose)]

    @cached_property
    def comparison(self) -> Comparison:
        sides = []
        for files in self._labels, self.found:
            types = [name for rows in files for name in rows.types]
            joined = kitti_rows.Rows(types, np.concatenate([rows.values for rows in files]))
            frames = np.repeat(np.arange(len(files)), [len(rows.types) for rows in files])
            sides.append(Listing(frames[joined.boxed], boxes_from_rows(joined, _LEVEL)))
        classes = class_names([side.boxes for side in sides])
        truth, found = (side._replace(boxes=side.boxes.relabelled(classes)) for side in sides)
        return Comparison(truth, found, (*kitti_rows.CLASSES[:3], *class_names([found.boxes])))


@dataclass
class _NuScenes(Results):
    dataset: NuScenesDataset
    found: Listing
    meta: dict[str, Any] = field(default_factory=dict)

    def boxes(self, index: int) -> Boxes:
        own = self.found.boxes[self.found.frames == index]
        return own.to_frame(self.dataset.world_from_lidar(index))

    def scores(self, loose: bool = False) -> list[Scores]:
        """A file with no box at all could hold detections or tracks, and is scored as both."""
        dataset, (frames, boxes), scores = self.dataset, self.found, list[Scores]()
        if boxes.track_ids is None:
            scores.append(nuscenes_detection.evaluate(*self._counted, len(dataset)))
        if not len(boxes):
            boxes = replace(boxes, classes=dataset.tracked_classes, track_ids=boxes.labels)
        if boxes.track_ids is not None:
            scores.append(nuscenes_tracking.evaluate(dataset, Listing(frames, boxes)))
        scores[0].summary["meta"] = self.meta
        return scores

    @cached_property
    def _counted(self) -> tuple[Listing, Listing]:
        return counted(self.dataset, self.found)

    @cached_property
    def comparison(self) -> Comparison:
        shifts = np.pad(self.dataset.ego_positions[:, :2], ((0, 0), (0, 5)))
        truth, found = (
            Listing(frames, replace(boxes, geometry=boxes.geometry - shifts.take(frames, 0)))
            for frames, boxes in self._counted
        )
        return Comparison(truth, found, self.found.boxes.classes)


@dataclass
class _Folder(Results):
    dataset: FolderDataset
    found: Sequence[Boxes]

    def boxes(self, index: int) -> Boxes:
        return self.found[index]

    def scores(self, loose: bool = False) -> list[Scores]:
        scores: list[Scores] = [plain.evaluate(self.comparison)]
        if all(side.boxes.track_ids is not None for side in self.comparison[:2]):
            names = [self.dataset.moment(index).scene or "" for index in range(len(self.dataset))]
            scenes = np.unique(names, return_inverse=True)[1]
            scores.append(plain.evaluate_tracks(self.comparison, scenes))
        return scores

    @cached_property
    def comparison(self) -> Comparison:
        labels = [self.dataset.boxes(index) for index in range(len(self.dataset))]
        scored = class_names(labels)
        known = {name.casefold() for name in scored}
        classes = scored + tuple(n for n in class_names(self.found) if n.casefold() not in known)
        return Comparison(_listed(labels, classes), _listed(self.found, classes), scored)


def _listed(frames: Sequence[Boxes], classes: tuple[str, ...]) -> Listing:
    """Track ids are kept if every frame with boxes has them. Files may differ in their columns."""
    parts, filled = [], [boxes for boxes in frames if len(boxes)]
    tracked = bool(filled) and all(boxes.track_ids is not None for boxes in filled)
    for boxes in (own.relabelled(classes) for own in frames):
        ids = (boxes.track_ids if len(boxes) else boxes.labels) if tracked else None
        levels = np.full(len(boxes), "") if boxes.visibility is None else boxes.visibility
        parts.append(
            Boxes(boxes.geometry, boxes.labels, classes, boxes.scores, None, ids, visibility=levels)
        )
    return Listing.of(parts)


def gathered(dataset: Dataset, found: Iterable[Boxes]) -> Results:
    """The boxes found in each frame, in its LiDAR's coordinates, as if they had been submitted."""
    if isinstance(dataset, KittiDataset):
        return _Kitti(dataset, [rows_from_boxes(b, dataset.camera(i)) for i, b in enumerate(found)])
    if isinstance(dataset, FolderDataset):
        return _Folder(dataset, list(found))
    assert isinstance(dataset, NuScenesDataset)
    return _NuScenes(
        dataset, Listing.of([as_submitted(dataset, i, b) for i, b in enumerate(found)])
    )


def read_results(dataset: Dataset, path: Path, partial: bool = False) -> Results:
    """From files in the layout's format. With `partial`, frames that have none are left out."""
    require(len(dataset), f"{dataset.folder}: split {dataset.split!r} has no frames")
    if isinstance(dataset, KittiDataset):
        dataset, files = dataset.result_files(path, partial)
        return _Kitti(dataset, list(map(kitti_rows.read_results, files)))
    if isinstance(dataset, FolderDataset):
        dataset, files = dataset.result_files(path, partial)
        return _Folder(dataset, [read_boxes(file, results=True) for file in files])
    assert isinstance(dataset, NuScenesDataset)
    read = read_submission(dataset, path, partial)
    return _NuScenes(read.dataset, read.listing, read.meta)
