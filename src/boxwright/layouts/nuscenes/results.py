"""nuScenes' submissions, and their scores."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.console import progress
from boxwright.data.listing import Listing, Renaming
from boxwright.errors import require
from boxwright.geometry import Boxes
from boxwright.layouts.nuscenes import detection_scores, tracking_scores
from boxwright.layouts.nuscenes.dataset import NuScenesDataset
from boxwright.layouts.nuscenes.filters import counted
from boxwright.layouts.nuscenes.submission import (
    as_submitted,
    read_submission,
    sensors_used,
    write_submission,
)
from boxwright.layouts.results import ResultFormat, Results, Tracked
from boxwright.metrics.matching import Comparison
from boxwright.metrics.scores import Scores
from boxwright.tracking import Tracker


@dataclass
class NuScenesResults(Results):
    dataset: NuScenesDataset
    found: Listing
    meta: dict[str, Any] = field(default_factory=dict)

    def boxes(self, index: int) -> Boxes:
        own = self.found.boxes[self.found.frames == index]
        return own.to_frame(self.dataset.world_from_lidar(index))

    def scores(self, loose: bool = False) -> list[Scores]:
        """A file with no box at all could hold detections or tracks, and is scored as both."""
        dataset = self.dataset
        frames, boxes = self.found
        scores = list[Scores]()
        if boxes.track_ids is None:
            scores.append(detection_scores.evaluate(*self._counted, len(dataset)))
        if not len(boxes):
            boxes = replace(boxes, classes=dataset.tracked_classes, track_ids=boxes.labels)
        if boxes.track_ids is not None:
            scores.append(tracking_scores.evaluate(dataset, Listing(frames, boxes)))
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


class NuScenesFormat(ResultFormat):
    def file_names(self, dataset: NuScenesDataset) -> None:
        return None

    def require_writable(self, dataset: NuScenesDataset, classes: Sequence[str], out: Path) -> None:
        require(not out.is_dir(), f"{out}: is a folder; these results are one JSON file")
        scored = {name.casefold() for name in dataset.scored_classes}
        require(
            any(name.casefold() in scored for name in classes),
            f"{dataset.folder}: has none of the model's classes ({', '.join(classes)})",
        )

    def write(
        self,
        dataset: NuScenesDataset,
        found: Iterable[Boxes],
        paths: Sequence[Path],
        sensors: Sequence[str],
    ) -> None:
        frames = (as_submitted(dataset, index, boxes) for index, boxes in enumerate(found))
        write_submission(paths[0], dataset.ids, frames, sensors_used(*sensors))

    def read(
        self, dataset: NuScenesDataset, path: Path, partial: bool, renaming: Renaming
    ) -> Results:
        dataset = dataset.renamed(renaming.of(dataset.classes))
        read = read_submission(dataset, path, partial, renaming)
        return NuScenesResults(read.dataset, read.listing, read.meta)

    def gather(self, dataset: NuScenesDataset, found: Iterable[Boxes]) -> Results:
        frames = [as_submitted(dataset, index, boxes) for index, boxes in enumerate(found)]
        return NuScenesResults(dataset, Listing.of(frames))

    def track(self, dataset: NuScenesDataset, detections: Path, partial: bool) -> Tracked:
        """In the world's frame, where a submission already is."""
        read = read_submission(dataset, detections, partial)
        require(read.listing.boxes.track_ids is None, f"{detections}: holds tracks, not detections")

        def write(paths: Sequence[Path]) -> None:
            frames = progress(tracked(read.dataset, read.listing), "Tracking", len(read.dataset))
            write_submission(paths[0], read.dataset.ids, frames, sensors_used() | read.meta)

        return Tracked(read.dataset, write)


def tracked(dataset: NuScenesDataset, found: Listing) -> Iterator[Boxes]:
    """Each frame's tracks."""
    tracker = Tracker(longest_gap=math.inf)
    found = found.where(np.isin(found.boxes.classes, dataset.tracked_classes)[found.boxes.labels])
    order = np.argsort(found.frames, kind="stable")
    groups = np.split(order, np.searchsorted(found.frames[order], np.arange(1, len(dataset))))
    for rows, scene, time in zip(groups, dataset.scenes, dataset.microseconds, strict=True):
        yield tracker.update(found.boxes[rows], 1e-6 * time, scene=scene)
