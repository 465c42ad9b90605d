"""Official scores, without PyTorch. The dataset's layout chooses the metric."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from boxwright.data import Dataset
from boxwright.data.kitti.dataset import KittiDataset
from boxwright.data.kitti.results import as_results, read_result_folder
from boxwright.data.kitti.rows import Rows
from boxwright.data.nuscenes.dataset import Listing, NuScenesDataset
from boxwright.data.nuscenes.results import as_submitted, read_submission
from boxwright.errors import require
from boxwright.geometry import Boxes
from boxwright.metrics import kitti, nuscenes_detection, nuscenes_tracking

Scores: TypeAlias = (
    kitti.KittiScores | nuscenes_detection.DetectionScores | nuscenes_tracking.TrackingScores
)


def score(dataset: Dataset, found: Iterable[Boxes]) -> Scores:
    """Score the boxes found in each frame, in its LiDAR's coordinates, as if they were submitted.

    Boxes with `track_ids` are scored as tracks.
    """
    if isinstance(dataset, KittiDataset):
        return _score_kitti(dataset, list(as_results(dataset, found)))
    assert isinstance(dataset, NuScenesDataset)
    parts = [as_submitted(dataset, index, boxes) for index, boxes in enumerate(found)]
    frames = np.repeat(np.arange(len(dataset)), list(map(len, parts)))
    return _score_nuscenes(dataset, Listing(frames, Boxes.joined(parts)))


def score_files(
    dataset: Dataset, path: Path, partial: bool = False, loose: bool = False
) -> tuple[Dataset, list[Scores]]:
    """The frames that were scored, and the scores of results in the official format.

    With `partial`, frames that have no results are left out. A nuScenes file with no box at all
    could hold detections or tracks, and is scored as both. `loose` lowers KITTI's overlaps.
    """
    if isinstance(dataset, KittiDataset):
        dataset, results = read_result_folder(dataset, path, partial)
        return dataset, [_score_kitti(dataset, results, loose)]
    assert isinstance(dataset, NuScenesDataset)
    require(not loose, f"{dataset.folder}: --loose is only for KITTI's layout")
    read = read_submission(dataset, path, partial)
    listings, (frames, boxes) = [read.listing], read.listing
    if not len(boxes):
        tracks = replace(boxes, classes=dataset.tracked_classes, track_ids=boxes.labels)
        listings.append(Listing(frames, tracks))
    scores = [_score_nuscenes(read.dataset, listing) for listing in listings]
    scores[0].summary["meta"] = read.meta
    return read.dataset, scores


def _score_kitti(dataset: KittiDataset, results: Sequence[Rows], loose: bool = False) -> Scores:
    return kitti.evaluate([dataset.labels(index) for index in range(len(dataset))], results, loose)


def _score_nuscenes(dataset: NuScenesDataset, listing: Listing) -> Scores:
    metric = nuscenes_detection if listing.boxes.track_ids is None else nuscenes_tracking
    return metric.evaluate(dataset, listing)
