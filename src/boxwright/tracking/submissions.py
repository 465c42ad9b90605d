"""From a file of detections to a file of tracks."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from boxwright.console import progress
from boxwright.data import Dataset
from boxwright.data.nuscenes.dataset import Listing, NuScenesDataset
from boxwright.data.nuscenes.results import (
    read_submission,
    require_replaceable,
    sensors_used,
    write_submission,
)
from boxwright.errors import InputError, require
from boxwright.geometry import Boxes
from boxwright.tracking.tracker import tracker_for


def track_file(
    dataset: Dataset, detections: Path, out: Path, partial: bool = False, force: bool = False
) -> int:
    """Write a tracking submission, and return the number of frames in it."""
    if not isinstance(dataset, NuScenesDataset):
        raise InputError(f"{dataset.folder}: has no scenes or timestamps, which tracking needs")
    require_replaceable(out, "tracks", force)
    read = read_submission(dataset, detections, partial)
    require(read.listing.boxes.track_ids is None, f"{detections}: holds tracks, not detections")
    frames = progress(tracked(read.dataset, read.listing), "Tracking", len(read.dataset))
    write_submission(out, read.dataset.ids, frames, sensors_used() | read.meta)
    return len(read.dataset)


def tracked(dataset: NuScenesDataset, found: Listing) -> Iterator[Boxes]:
    """Each frame's tracks."""
    tracker = tracker_for(dataset.tracked_classes)
    order = np.argsort(found.frames, kind="stable")
    groups = np.split(order, np.searchsorted(found.frames[order], np.arange(1, len(dataset))))
    for rows, scene, time in zip(groups, dataset.scenes, dataset.microseconds, strict=True):
        yield tracker.update(found.boxes[rows], 1e-6 * time, scene=scene)
