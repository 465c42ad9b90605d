"""Running a detector over a dataset or loose scans, and writing what it finds."""

from collections.abc import Iterable
from pathlib import Path

from boxwright.console import progress
from boxwright.data import Dataset, is_dataset, open_dataset
from boxwright.data.kitti.results import as_results
from boxwright.data.scans import read_scan
from boxwright.engine.detector import Detector
from boxwright.errors import require
from boxwright.files import files_in, read_rows
from boxwright.geometry import Boxes


def predict(
    detector: Detector, source: Path, out: Path, split: str | None = None, force: bool = False
) -> int:
    """Write one text file for each frame into the folder `out`, and return their number.

    A dataset gets its official result format. Loose scans have no calibration, so they get rows
    of `x y z length width height yaw class score` in their own frame. For a single scan, `out`
    may be the `.txt` file itself. Nothing is written unless every frame could be read.
    """
    require(source.exists(), f"{source}: no such file or folder")
    texts: Iterable[str]
    if is_dataset(source):
        dataset = open_dataset(source, split)
        require(len(dataset), f"{source}: split {dataset.split!r} has no frames")
        paths, texts = [out / f"{name}.txt" for name in dataset.ids], _submission(detector, dataset)
    else:
        require(split is None, f"{source}: is not a dataset, so it has no split {split!r}")
        scans = files_in(source, ".bin") if source.is_dir() else [source]
        require(scans, f"{source}: is not a dataset and holds no .bin scans")
        require(scans[0].suffix.lower() == ".bin", f"{source}: only .bin scans can be read")
        single = source.is_file() and out.suffix == ".txt"
        paths = [out if single else out / f"{scan.stem}.txt" for scan in scans]
        clouds = (read_scan(scan, detector.point_fields) for scan in progress(scans, "Predicting"))
        texts = (_plain_rows(detector.detect(cloud)) for cloud in clouds)
    if not force:
        _require_only_results(paths)
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    for path, text in zip(paths, list(texts), strict=True):
        path.write_text(text, encoding="utf-8")
    return len(paths)


def _submission(detector: Detector, dataset: Dataset) -> Iterable[str]:
    found = (detector.detect(frame) for frame in progress(dataset, "Predicting", len(dataset)))
    yield from (rows.text() for rows in as_results(dataset, found))


def _plain_rows(boxes: Boxes) -> str:
    assert boxes.scores is not None
    rows = zip(boxes.geometry.tolist(), boxes.names, boxes.scores.tolist(), strict=True)
    return "".join(
        f"{' '.join(f'{v:.4f}' for v in box)} {name} {score!r}\n" for box, name, score in rows
    )


def _require_only_results(paths: list[Path]) -> None:
    """Earlier predictions may be replaced. Labels, calibration and anything else may not."""
    in_dataset = paths[0].resolve().parent.name in ("label_2", "calib", "ImageSets")
    for path in paths:
        lengths = {len(fields) for _, fields in read_rows(path)} if path.exists() else set()
        require(
            not in_dataset and (lengths <= {16} or lengths == {9}),
            f"{path}: would replace a file that is not a prediction, or add to a dataset. "
            "Use another --out, or --force.",
        )
