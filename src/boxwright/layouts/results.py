"""A dataset's predictions, read from files or fresh from a detector, in each layout's own terms."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.data import Dataset
from boxwright.layouts.folder.dataset import FolderDataset
from boxwright.data.io.rows import UNTRACKED, read_boxes
from boxwright.layouts.kitti import rows as kitti_rows
from boxwright.layouts.kitti.convert import boxes_from_rows, levelled
from boxwright.layouts.kitti.dataset import KittiDataset
from boxwright.data.listing import UNMATCHED, Listing, Renaming, class_names
from boxwright.layouts.nuscenes.dataset import NuScenesDataset
from boxwright.layouts.nuscenes.submission import as_submitted, read_submission
from boxwright.errors import require
from boxwright.geometry import Boxes, Camera
from boxwright.geometry.boxes import class_key
from boxwright.layouts.kitti import scores as kitti
from boxwright.layouts.nuscenes import detection_scores as nuscenes_detection
from boxwright.layouts.nuscenes import tracking_scores as nuscenes_tracking
from boxwright.metrics import plain
from boxwright.metrics.matching import Comparison
from boxwright.layouts.nuscenes.filters import counted
from boxwright.omissions import Ledger, Reason, record

type Scores = (
    kitti.KittiScores
    | nuscenes_detection.DetectionScores
    | nuscenes_tracking.TrackingScores
    | plain.PlainScores
)

# Turns KITTI's camera frame so that z is up. Scoring then needs no calibration files.
_LEVEL = Camera(
    np.eye(3, 4), np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1.0]]), (0, 0)
)
_SAMPLED_FRAMES = 2000  # of other splits, for their classes

_NO_IDS = Reason(
    "no-track-ids",
    "files lack the track ids that the others have, so tracking is not scored",
    "Give every file a track_id column.",
)
_UNSCORED_LABELS = Reason(
    "unscored-class",
    "labels are not scored, since KITTI's metric has only Car, Pedestrian and Cyclist",
    "Give them such a class with --map, as in --map Vehicle=Car, or score with --plain.",
    fatal=1.0,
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
    renaming: Renaming = field(default_factory=Renaming)  # for the labels

    @cached_property
    def _sides(self) -> tuple[Sequence[kitti_rows.Rows], Sequence[kitti_rows.Rows]]:
        """The labels and the results, in a level camera's frame."""
        labels = list(map(self.dataset.labels, range(len(self.dataset))))
        labels = _renamed_rows(labels, self.renaming)
        if self.dataset.has_placeholder_calibration:
            return list(map(levelled, labels)), list(map(levelled, self.found))
        return labels, self.found

    def boxes(self, index: int) -> Boxes:
        return boxes_from_rows(self.found[index], self.dataset.camera(index))

    def scores(self, loose: bool = False) -> list[Scores]:
        names = [
            name for rows in self._sides[0] for name in rows.types if name != kitti_rows.DONT_CARE
        ]
        others = [name for name in names if name not in kitti_rows.CLASSES]
        record(_UNSCORED_LABELS, self.dataset.split, len(others), len(names), others)
        return [kitti.evaluate(*self._sides, loose)]

    @cached_property
    def comparison(self) -> Comparison:
        sides = []
        for files in self._sides:
            types = [name for rows in files for name in rows.types]
            joined = kitti_rows.Rows(types, np.concatenate([rows.values for rows in files]))
            frames = np.repeat(np.arange(len(files)), [len(rows.types) for rows in files])
            sides.append(Listing(frames[joined.boxed], boxes_from_rows(joined, _LEVEL)))
        classes = class_names([side.boxes for side in sides])
        truth, found = (side._replace(boxes=side.boxes.relabelled(classes)) for side in sides)
        own = (name for name in classes if name not in kitti_rows.CLASSES)
        comparison = Comparison(truth, found, (*kitti.CLASSES, *class_names([found.boxes]), *own))
        _count_unmatched(comparison, self.dataset, lambda: kitti_rows.CLASSES)
        return comparison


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
    renaming: Renaming = field(default_factory=Renaming)  # for the labels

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
        labels = _renamed(map(self.dataset.boxes, range(len(self.dataset))), self.renaming)
        scored = class_names(labels)
        known = {class_key(name) for name in scored}
        classes = scored + tuple(n for n in class_names(self.found) if class_key(n) not in known)
        sides = _listed(labels, classes, "the labels"), _listed(self.found, classes, "the results")
        comparison = Comparison(*sides, scored)
        _count_unmatched(comparison, self.dataset, self._every_class)
        return comparison

    def _every_class(self) -> Sequence[str]:
        whole = FolderDataset(self.dataset.root, "all").sample(_SAMPLED_FRAMES)
        with Ledger():
            labelled = filter(whole.has_labels, range(len(whole)))
            return class_names(_renamed(map(whole.boxes, labelled), self.renaming))


def _count_unmatched(
    comparison: Comparison, dataset: Dataset, elsewhere: Callable[[], Sequence[str]]
) -> None:
    """Results of a class that has no labels, here or among those of other splits."""
    truth, found = comparison.truth.boxes, comparison.found.boxes
    others = set(class_names([found])) - set(class_names([truth]))
    known = {class_key(name) for name in elsewhere()} if others else set()
    others = {name for name in others if class_key(name) not in known}
    count = np.isin(found.classes, list(others))[found.labels].sum()
    record(UNMATCHED, dataset.split, count, len(found), others)


def _listed(frames: Sequence[Boxes], classes: tuple[str, ...], side: str) -> Listing:
    """Track ids are kept if every frame with boxes has the column, and it is not blank in all."""
    parts, filled = [], [boxes for boxes in frames if len(boxes)]
    without = sum(boxes.track_ids is None for boxes in filled)
    tracked = bool(filled) and not without
    if without < len(filled):
        record(_NO_IDS, side, without, len(filled))
    tracked = tracked and any((np.asarray(own.track_ids) < UNTRACKED).any() for own in filled)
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
        return _Kitti(dataset, [dataset.result_rows(i, b) for i, b in enumerate(found)])
    if isinstance(dataset, FolderDataset):
        return _Folder(dataset, list(found))
    assert isinstance(dataset, NuScenesDataset)
    return _NuScenes(
        dataset, Listing.of([as_submitted(dataset, i, b) for i, b in enumerate(found)])
    )


def read_results(
    dataset: Dataset, path: Path, partial: bool = False, renaming: Renaming | None = None
) -> Results:
    """From files in the layout's format. With `partial`, only the frames that have some.

    `renaming` is for the classes of both labels and results.
    """
    require(len(dataset), f"{dataset.folder}: split {dataset.split!r} has no frames")
    renaming = renaming or Renaming()
    if isinstance(dataset, KittiDataset):
        dataset, files = dataset.result_files(path, partial)
        rows = _renamed_rows(list(map(kitti_rows.read_results, files)), renaming)
        return _Kitti(dataset, rows, renaming)
    if isinstance(dataset, FolderDataset):
        dataset, files = dataset.result_files(path, partial)
        found = _renamed((read_boxes(file, results=True) for file in files), renaming)
        return _Folder(dataset, found, renaming)
    assert isinstance(dataset, NuScenesDataset)
    read = read_submission(dataset.renamed(renaming.of(dataset.classes)), path, partial, renaming)
    return _NuScenes(read.dataset, read.listing, read.meta)


def _renamed(frames: Iterable[Boxes], renaming: Renaming) -> list[Boxes]:
    return [boxes.renamed(renaming.of(boxes.classes)) if renaming else boxes for boxes in frames]


def _renamed_rows(files: list[kitti_rows.Rows], renaming: Renaming) -> list[kitti_rows.Rows]:
    return [rows.renamed(renaming.of(rows.types)) for rows in files] if renaming else files
