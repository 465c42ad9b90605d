"""Writing a result file for each frame, without ever replacing a dataset's own."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from boxwright.data.folder.rows import read_boxes
from boxwright.errors import InputError, require
from boxwright.files import read_rows


def write_results(paths: Sequence[Path], texts: Iterable[str], force: bool) -> None:
    """Nothing is written unless every text could be made."""
    if not force:
        require_only_results(paths)
    texts = list(texts)
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text, encoding="utf-8")


def require_only_results(paths: Sequence[Path]) -> None:
    """Earlier predictions may be replaced. Labels, calibration and anything else may not."""
    folder = paths[0].resolve().parent
    in_dataset = folder.name in ("label_2", "calib", "ImageSets") or (
        folder.name == "labels" and any(folder.with_name(n).is_dir() for n in ("points", "camera"))
    )
    for path in paths:
        require(
            not in_dataset and (not path.exists() or _is_result(path)),
            f"{path}: would replace a file that is not a prediction, or add to a dataset. "
            "Use another --out, or --force.",
        )


def _is_result(path: Path) -> bool:
    if {len(fields) for _, fields in read_rows(path)} <= {16}:  # KITTI's
        return True
    try:
        read_boxes(path, results=True)
    except InputError:
        return False
    return True
