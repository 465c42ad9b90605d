"""Running a detector over a dataset or loose scans, and writing what it finds."""

from collections.abc import Iterable
from pathlib import Path

from boxwright.console import note, progress
from boxwright.data import layout_of, open_dataset
from boxwright.data.kitti.dataset import KittiDataset
from boxwright.data.kitti.results import as_results
from boxwright.data.nuscenes.dataset import NuScenesDataset
from boxwright.data.nuscenes.results import (
    as_submitted,
    require_replaceable,
    sensors_used,
    write_submission,
)
from boxwright.data.sensors import read_scan
from boxwright.engine.detector import Detector
from boxwright.engine.lidar_detector import LidarDetector
from boxwright.errors import InputError, require
from boxwright.files import files_in, read_rows
from boxwright.geometry import Boxes


def predict(
    detector: Detector,
    source: Path,
    out: Path,
    split: str | None = None,
    force: bool = False,
    tracks: bool = False,
    partial: bool = False,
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
        found = progress(detector.detect_all(dataset, tracks), "Predicting", len(dataset))
        if isinstance(dataset, NuScenesDataset):
            require_replaceable(out, "tracks" if tracks else "detections", force)
            _check_classes(detector, dataset)
            frames = (as_submitted(dataset, index, boxes) for index, boxes in enumerate(found))
            write_submission(out, dataset.ids, frames, sensors_used(detector.sensor))
            return len(dataset)
        assert isinstance(dataset, KittiDataset)
        require(not tracks, f"{source}: has no scenes or timestamps, which tracking needs")
        paths = [out / f"{name}.txt" for name in dataset.ids]
        texts = (rows.text() for rows in as_results(dataset, found))
    else:
        if tracks or not isinstance(detector, LidarDetector):
            needs = "tracking needs" if tracks else "a camera model needs for its calibration"
            raise InputError(f"{source}: is not a dataset, which {needs}")
        require(split is None, f"{source}: is not a dataset, so it has no split {split!r}")
        scans = files_in(source, ".bin") if source.is_dir() else [source]
        require(scans, f"{source}: is not a dataset and holds no .bin scans")
        require(scans[0].suffix.lower() == ".bin", f"{source}: only .bin scans can be read")
        single = source.is_file() and out.suffix == ".txt"
        paths = [out if single else out / f"{scan.stem}.txt" for scan in scans]
        clouds = (read_scan(scan, detector.point_fields) for scan in progress(scans, "Predicting"))
        texts = (_plain_rows(detector.detect(cloud)) for cloud in clouds)
    if not force:
        require_only_results(paths)
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    for path, text in zip(paths, list(texts), strict=True):
        path.write_text(text, encoding="utf-8")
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


def _plain_rows(boxes: Boxes) -> str:
    assert boxes.scores is not None
    rows = zip(boxes.geometry.tolist(), boxes.names, boxes.scores.tolist(), strict=True)
    return "".join(
        f"{' '.join(f'{v:.4f}' for v in box)} {name} {score!r}\n" for box, name, score in rows
    )


def require_only_results(paths: list[Path]) -> None:
    """Earlier predictions may be replaced. Labels, calibration and anything else may not."""
    in_dataset = paths[0].resolve().parent.name in ("label_2", "calib", "ImageSets")
    for path in paths:
        lengths = {len(fields) for _, fields in read_rows(path)} if path.exists() else set()
        require(
            not in_dataset and (lengths <= {16} or lengths == {9}),
            f"{path}: would replace a file that is not a prediction, or add to a dataset. "
            "Use another --out, or --force.",
        )
