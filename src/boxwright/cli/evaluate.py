from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxwright.cli.options import Data, Force, Partial, Split


def evaluate(
    data: Data,
    predictions: Annotated[
        Path,
        Argument(metavar="PREDICTIONS", help="KITTI's folder of results, or nuScenes' JSON file."),
    ],
    split: Split = None,
    json: Annotated[Path | None, Option(help="Also write the scores to this file.")] = None,
    partial: Partial = False,
    loose: Annotated[bool, Option("--loose", help="KITTI at IoU 0.5 for cars, else 0.25.")] = False,
    force: Force = False,
) -> None:
    """Score detections or tracks by the dataset's official metric."""
    from json import dumps

    from boxwright.data import open_dataset
    from boxwright.data.nuscenes.results import submission_kind
    from boxwright.data.nuscenes.splits import is_table
    from boxwright.errors import require
    from boxwright.metrics import score_files
    from boxwright.report.tables import table

    if json and not force and json.is_file() and json.stat().st_size:
        advice = "Use another --json, or --force to replace it."
        require(json.suffix == ".json", f"{json}: exists and is not a .json file. {advice}")
        require(not is_table(json), f"{json}: is one of a dataset's tables. {advice}")
        require(not submission_kind(json), f"{json}: holds predictions. {advice}")
    whole = open_dataset(data, split)
    require(len(whole), f"{data}: split {whole.split!r} has no frames")
    dataset, scores = score_files(whole, predictions, partial, loose)
    share = f" of its {len(whole)}" * (len(dataset) < len(whole))
    print(f"Split {dataset.split}, {len(dataset)}{share} frames")
    print("\n\n".join(map(table, scores)))
    if json:
        summary = {key: value for part in scores[::-1] for key, value in part.summary.items()}
        json.parent.mkdir(parents=True, exist_ok=True)
        json.write_text(dumps(summary, indent=2) + "\n")
