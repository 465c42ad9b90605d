from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxwright.cli.options import Data, Force, Partial, Split


def evaluate(
    data: Data,
    predictions: Annotated[
        Path,
        Argument(metavar="PREDICTIONS", help="A folder of results, or nuScenes' JSON file."),
    ],
    split: Split = None,
    json: Annotated[Path | None, Option(help="Also write the scores to this file.")] = None,
    partial: Partial = False,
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
    from boxwright.cli.outputs import require_own_json, write_json
    from boxwright.data import open_dataset
    from boxwright.errors import require
    from boxwright.metrics import plain as plain_metric
    from boxwright.metrics import read_results
    from boxwright.metrics.breakdown import break_down
    from boxwright.report.tables import breakdown_text, table

    require_own_json(json, data, force)
    whole = open_dataset(data, split)
    require(not loose or whole.layout == "kitti", f"{data}: --loose is only for KITTI's layout")
    results = read_results(whole, predictions, partial)
    scores = [plain_metric.evaluate(results.comparison)] if plain else results.scores(loose)
    errors = break_down(results.comparison, min_score)
    share = f" of its {len(whole)}" * (len(results.dataset) < len(whole))
    print(f"Split {whole.split}, {len(results.dataset)}{share} frames")
    print("\n\n".join([*map(table, scores), breakdown_text(errors)]))
    write_json(
        json, {k: v for part in scores[::-1] for k, v in part.summary.items()} | errors.summary
    )
