from json import dumps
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
    from boxwright.data import open_dataset
    from boxwright.data.listing import Renaming
    from boxwright.data.provenance import traced, trained_frames
    from boxwright.errors import require
    from boxwright.metrics import plain as plain_metric
    from boxwright.metrics import read_results
    from boxwright.metrics.breakdown import break_down
    from boxwright.omissions import accounted
    from boxwright.outputs import Output
    from boxwright.report.tables import breakdown_text, table

    renaming = Renaming(renamings(maps))
    with accounted():
        whole, provenance = traced(open_dataset(data, split), predictions)
        output = json and Output.of(json, "eval", "scores", force, whole.label_folders())
        require(not loose or whole.layout == "kitti", f"{data}: --loose is only for KITTI's layout")
        results = read_results(whole, predictions, partial, renaming)
        scores = [plain_metric.evaluate(results.comparison)] if plain else results.scores(loose)
        errors = break_down(results.comparison, min_score)
        renaming.count_unmet()
    seen = trained_frames(results.dataset, provenance)
    share = f" of its {len(whole)}" if len(results.dataset) < len(whole) else ""
    fit = f", {seen} of them trained on" if seen else ""
    print(f"Split {whole.split}, {len(results.dataset)}{share} frames{fit}")
    print("\n\n".join([*map(table, scores), breakdown_text(errors)]), flush=True)
    if output:
        summary = {k: v for part in scores[::-1] for k, v in part.summary.items()} | errors.summary
        output.write([dumps(summary | ({"trained_on": seen} if seen else {}), indent=2) + "\n"])
