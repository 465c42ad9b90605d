"""From a file of detections to a file of tracks."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from boxwright.console import progress
from boxwright.data import Dataset
from boxwright.data.folder.dataset import FolderDataset
from boxwright.data.folder.rows import read_boxes, result_rows
from boxwright.data.listing import Listing, class_names
from boxwright.data.nuscenes.dataset import NuScenesDataset
from boxwright.data.nuscenes.results import (
    read_submission,
    require_replaceable,
    sensors_used,
    write_submission,
)
from boxwright.data.result_files import write_results
from boxwright.errors import InputError, require
from boxwright.geometry import Boxes
from boxwright.tracking.tracker import tracker_for


def track_file(
    dataset: Dataset, detections: Path, out: Path, partial: bool = False, force: bool = False
) -> int:
    """Write tracks in the dataset's format, and return the number of frames."""
    if isinstance(dataset, FolderDataset):
        return _track_folder(dataset, detections, out, partial, force)
    if not isinstance(dataset, NuScenesDataset):
        raise InputError(f"{dataset.folder}: has no scenes or timestamps, which tracking needs")
    require_replaceable(out, "tracks", force)
    read = read_submission(dataset, detections, partial)
    require(read.listing.boxes.track_ids is None, f"{detections}: holds tracks, not detections")
    frames = progress(tracked(read.dataset, read.listing), "Tracking", len(read.dataset))
    write_submission(out, read.dataset.ids, frames, sensors_used() | read.meta)
    return len(read.dataset)


def _track_folder(
    dataset: FolderDataset, detections: Path, out: Path, partial: bool, force: bool
) -> int:
    dataset, files = dataset.result_files(detections, partial)
    require(
        force or out.resolve() != files[0].parent.resolve(),
        f"{out}: holds the detections. Use another --out, or --force.",
    )
    found = [read_boxes(file, results=True) for file in files]
    tracker, texts = tracker_for(class_names(found)), []
    for index, boxes in enumerate(progress(found, "Tracking")):
        scene, time, pose = dataset.moment(index)
        require(
            time is not None,
            f"{dataset.root}: tracking needs times in frames.txt or a frame_rate in dataset.toml",
        )
        texts.append(result_rows(tracker.update(boxes, time or 0, pose, scene)))
    write_results([out / file.name for file in files], texts, force)
    return len(dataset)


def tracked(dataset: NuScenesDataset, found: Listing) -> Iterator[Boxes]:
    """Each frame's tracks."""
    tracker = tracker_for(dataset.tracked_classes)
    order = np.argsort(found.frames, kind="stable")
    groups = np.split(order, np.searchsorted(found.frames[order], np.arange(1, len(dataset))))
    for rows, scene, time in zip(groups, dataset.scenes, dataset.microseconds, strict=True):
        yield tracker.update(found.boxes[rows], 1e-6 * time, scene=scene)
