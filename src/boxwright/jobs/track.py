"""From a file of detections to a file of tracks."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from boxwright.console import progress
from boxwright.data import Dataset
from boxwright.layouts.folder.dataset import FolderDataset
from boxwright.data.io.rows import read_boxes, result_rows
from boxwright.data.listing import Listing
from boxwright.layouts.nuscenes.dataset import NuScenesDataset
from boxwright.layouts.nuscenes.submission import read_submission, sensors_used, write_submission
from boxwright.data.provenance import traced
from boxwright.errors import InputError, require
from boxwright.geometry import Boxes
from boxwright.outputs import Origin, Output
from boxwright.tracking.tracker import Tracker


def track_file(
    dataset: Dataset, detections: Path, out: Path, partial: bool = False, force: bool = False
) -> int:
    """Write tracks in the dataset's format, and return the number of frames."""
    if not isinstance(dataset, FolderDataset | NuScenesDataset):
        raise InputError(f"{dataset.folder}: has no scenes or timestamps, which tracking needs")
    dataset, provenance = traced(dataset, detections)
    origin = replace(
        provenance.origin or Origin("", "", model=str(detections.resolve())),
        command="track",
        kind="tracks",
        dataset=str(dataset.folder.resolve()),
        split=dataset.split,
    )
    if isinstance(dataset, FolderDataset):
        dataset, files = dataset.result_files(detections, partial)
        names = [f"{name}.txt" for name in dataset.ids]
        output = Output(out, names, origin, force, dataset.label_folders())
        output.write(map(result_rows, _tracked_files(dataset, files)))
        return len(dataset)
    assert isinstance(dataset, NuScenesDataset)
    output = Output(out, None, origin, force)
    read = read_submission(dataset, detections, partial)
    require(read.listing.boxes.track_ids is None, f"{detections}: holds tracks, not detections")
    frames = progress(tracked(read.dataset, read.listing), "Tracking", len(read.dataset))
    with output.writing() as (path,):
        write_submission(path, read.dataset.ids, frames, sensors_used() | read.meta)
    return len(read.dataset)


def _tracked_files(dataset: FolderDataset, files: list[Path]) -> Iterator[Boxes]:
    tracker = Tracker(longest_gap=math.inf)
    for index, file in enumerate(progress(files, "Tracking")):
        scene, time, pose = dataset.moment(index)
        require(
            time is not None,
            f"{dataset.root}: tracking needs times in frames.txt or a frame_rate in dataset.toml",
        )
        yield tracker.update(read_boxes(file, results=True), time or 0, pose, scene)


def tracked(dataset: NuScenesDataset, found: Listing) -> Iterator[Boxes]:
    """Each frame's tracks."""
    tracker = Tracker(longest_gap=math.inf)
    found = found.where(np.isin(found.boxes.classes, dataset.tracked_classes)[found.boxes.labels])
    order = np.argsort(found.frames, kind="stable")
    groups = np.split(order, np.searchsorted(found.frames[order], np.arange(1, len(dataset))))
    for rows, scene, time in zip(groups, dataset.scenes, dataset.microseconds, strict=True):
        yield tracker.update(found.boxes[rows], 1e-6 * time, scene=scene)
