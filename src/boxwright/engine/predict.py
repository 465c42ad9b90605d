"""Running a detector over a dataset or loose scans, and writing what it finds."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from boxwright.console import note, progress
from boxwright.data import Frame, layout_of, open_dataset
from boxwright.data.clouds import SUFFIXES, count_columns, read_cloud, usual_columns
from boxwright.data.folder.rows import result_rows
from boxwright.data.kitti.convert import rows_from_boxes
from boxwright.data.kitti.dataset import KittiDataset
from boxwright.data.nuscenes.dataset import NuScenesDataset
from boxwright.data.nuscenes.results import (
    as_submitted,
    require_replaceable,
    sensors_used,
    write_submission,
)
from boxwright.data.result_files import write_results
from boxwright.engine.detector import Detector
from boxwright.engine.lidar_detector import LidarDetector
from boxwright.engine.ranks import ALONE, Ranks
from boxwright.engine.sharing import detect_shared, shared
from boxwright.errors import InputError, require
from boxwright.files import files_in


def predict(
    detector: Detector,
    source: Path,
    out: Path,
    split: str | None = None,
    force: bool = False,
    tracks: bool = False,
    partial: bool = False,
    ranks: Ranks = ALONE,
) -> int:
    """Write what the detector finds to `out`, and return the number of frames.

    A dataset gets its official result format. Loose scans have no calibration, so each gets a
    file with rows of `x y z length width height yaw class score` in its own frame. For a single
    scan, `out` may be the `.txt` file itself. Nothing is written unless every frame could be read.
    """
    require(source.exists(), f"{source}: no such file or folder")
    texts: Iterable[str]
    if layout_of(source):
        dataset = open_dataset(source, split)
        require(len(dataset), f"{source}: split {dataset.split!r} has no frames")
        dataset = (dataset.present(detector.sensor) or dataset) if partial else dataset
        for index in range(len(dataset)) if detector.sensor == "camera" else ():
            detector.check(dataset, index)
        if isinstance(dataset, NuScenesDataset):
            require_replaceable(out, "tracks" if tracks else "detections", force)
            _check_classes(detector, dataset)
        note(f"Predicting on {detector.runtime}.")
        found = progress(
            detect_shared(detector, dataset, ranks, tracks), "Predicting", len(dataset)
        )
        if not ranks.first:
            return len(dataset)
        if isinstance(dataset, NuScenesDataset):
            frames = (as_submitted(dataset, index, boxes) for index, boxes in enumerate(found))
            write_submission(out, dataset.ids, frames, sensors_used(detector.sensor))
            return len(dataset)
        paths = [out / f"{name}.txt" for name in dataset.ids]
        if isinstance(dataset, KittiDataset):
            require(not tracks, f"{source}: has no scenes or timestamps, which tracking needs")
            texts = (rows_from_boxes(b, dataset.camera(i)).text() for i, b in enumerate(found))
        else:
            texts = map(result_rows, found)
    else:
        if tracks or not isinstance(detector, LidarDetector):
            needs = "tracking needs" if tracks else "a camera model needs for its calibration"
            raise InputError(f"{source}: is not a dataset, which {needs}")
        require(split is None, f"{source}: is not a dataset, so it has no split {split!r}")
        scans = (
            [p for p in files_in(source, "") if p.suffix.lower() in SUFFIXES]
            if source.is_dir()
            else [source]
        )
        require(scans, f"{source}: is not a dataset and holds no scans ({', '.join(SUFFIXES)})")
        single = source.is_file() and out.suffix == ".txt"
        paths = [out if single else out / f"{scan.stem}.txt" for scan in scans]
        require(len(set(paths)) == len(paths), f"{source}: two of its scans have the same name")
        own = scans[
            len(scans) * ranks.own // ranks.count : len(scans) * (ranks.own + 1) // ranks.count
        ]
        note(f"Predicting on {detector.runtime}.")
        found = (detector.detect(_loose(scan, detector)) for scan in progress(own, "Predicting"))
        texts = shared((result_rows(replace(boxes, velocities=None)) for boxes in found), ranks)
    if ranks.first:
        write_results(paths, texts, force)
    return len(paths)


def _check_classes(detector: Detector, dataset: NuScenesDataset) -> None:
    scored = {name.casefold() for name in dataset.scored_classes}
    others = [name for name in detector.classes if name.casefold() not in scored]
    require(
        len(others) < len(detector.classes),
        f"{dataset.folder}: has none of the model's classes ({', '.join(others)})",
    )
    if others:
        note(f"Leaving out {', '.join(others)}: a submission for this dataset has no such class.")


def _loose(path: Path, detector: LidarDetector) -> Frame:
    """A .bin file has the model's fields, unless its values clearly show other columns."""
    columns: Sequence[str] = ()
    if path.suffix.lower() == ".bin":
        count = count_columns(path) or len(detector.point_fields)
        columns = (
            detector.point_fields if count == len(detector.point_fields) else usual_columns(count)
        )
    points, fields = read_cloud(path, columns)
    return Frame(path.name, points, point_fields=fields)
