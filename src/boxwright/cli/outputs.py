"""The JSON files that commands write beside what they print."""

from json import dumps
from pathlib import Path

from boxwright.data.nuscenes.results import submission_kind
from boxwright.data.nuscenes.splits import is_table
from boxwright.errors import require


def require_own_json(path: Path | None, data: Path, force: bool) -> None:
    """Earlier figures may be replaced. A dataset's files and predictions may not."""
    if path and not force and path.is_file() and path.stat().st_size:
        advice = "Use another --json, or --force to replace it."
        require(path.suffix == ".json", f"{path}: exists and is not a .json file. {advice}")
        require(not is_table(path), f"{path}: is one of a dataset's tables. {advice}")
        require(not submission_kind(path), f"{path}: holds predictions. {advice}")
        inside = path.resolve().is_relative_to(data.resolve())
        folders = set(path.resolve().parts[len(data.resolve().parts) : -1]) if inside else set()
        require(not folders & {"label", "labels", "calib"}, f"{path}: is the dataset's. {advice}")


def write_json(path: Path | None, content: object) -> None:
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dumps(content, indent=2) + "\n")
