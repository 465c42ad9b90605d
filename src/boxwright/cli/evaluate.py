from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxwright.cli.options import Data, Force, Maps, Partial, Split, renamings


def evaluate(
    data: Data,
    predictions: Annotated[
        Path,
        Argument(metavar="PREDICTIONS", help="A folder of results, or nuScenes' JSON file."),
    ],
    split: Split = None,
    json: Annotated[Path | None, Option(help="Also write the scores to this file.")] = None,
    partial: Partial = False,
    maps: Maps = None,
    loose: Annotated[bool, Option("--loose", help="KITTI at IoU 0.5 for cars, else 0.25.")] = False,
    plain: Annotated[
        bool, Option("--plain", help="AP by IoU and distance, as for one's own folders.")
    ] = False,
    min_score: Annotated[
        float | None, Option(help="For the breakdown. Default: the score with the best F1.")
    ] = None,
    force: Force = False,
) -> None:
    """Score detections or tracks by the dataset's own metric, and break down their errors."""
    from boxwright.jobs.evaluate import evaluate

    scores = evaluate(
        data,
        predictions,
        split=split,
        partial=partial,
        renamed=renamings(maps),
        loose=loose,
        plain=plain,
        min_score=min_score,
        json=json,
        force=force,
    )
    print(scores)
