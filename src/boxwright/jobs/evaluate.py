"""Scoring results, as `boxwright eval` does."""

from collections.abc import Mapping, Sequence
from json import dumps
from os import PathLike
from typing import Any

from boxwright.data.listing import Renaming
from boxwright.data.provenance import traced, trained_frames
from boxwright.errors import require
from boxwright.files import as_path
from boxwright.layouts import open_dataset, read_results, result_format
from boxwright.layouts.results import Results
from boxwright.metrics import plain as plain_metric
from boxwright.metrics.breakdown import break_down
from boxwright.metrics.scores import Scores
from boxwright.omissions import accounted
from boxwright.outputs import Output
from boxwright.report.tables import breakdown_text


class Evaluation(dict[str, Any]):
    """The figures that `eval --json` writes. Printed, it is the tables that `eval` shows."""

    text = ""

    def __str__(self) -> str:
        return self.text

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """As a notebook shows it."""
        printer.text(self.text)


def evaluation(
    results: Results, scores: Sequence[Scores], min_score: float | None = None
) -> Evaluation:
    errors = break_down(results.comparison, min_score)
    figures = Evaluation({k: v for part in scores[::-1] for k, v in part.summary.items()})
    figures.update(errors.summary)
    figures.text = "\n\n".join([*(part.text() for part in scores), breakdown_text(errors)])
    return figures


def evaluate(
    data: str | PathLike[str],
    results: str | PathLike[str],
    *,
    split: str | None = None,
    partial: bool = False,
    renamed: Mapping[str, str] | None = None,
    loose: bool = False,
    plain: bool = False,
    min_score: float | None = None,
    json: str | PathLike[str] | None = None,
    force: bool = False,
) -> Evaluation:
    """Score detections or tracks by the dataset's own metric, and break down their errors.

    `renamed` gives classes new names, in labels and results alike. `json` is a file to write.
    """
    path = as_path(results, "a set of results")
    require(isinstance(renamed, Mapping | None), 'renamed is a mapping, such as {"Van": "Car"}')
    renaming = Renaming(dict(renamed or {}))
    output = None
    with accounted():
        whole, provenance = traced(open_dataset(data, split), path)
        if json:
            output = Output.of(as_path(json, "a file"), "eval", "scores", force, whole)
        require(
            not loose or result_format(whole).has_loose_scores,
            f"{data}: --loose is only for KITTI's layout",
        )
        read = read_results(whole, path, partial, renaming)
        scores = [plain_metric.evaluate(read.comparison)] if plain else read.scores(loose)
        figures = evaluation(read, scores, min_score)
        renaming.count_unmet()
    heading = f"Split {whole.split}, {len(read.dataset)}"
    heading += f" of its {len(whole)} frames" if len(read.dataset) < len(whole) else " frames"
    if seen := trained_frames(read.dataset, provenance):
        heading += f", {seen} of them trained on"
        figures["trained_on"] = seen
    figures.text = f"{heading}\n{figures.text}"
    if output:
        output.write([dumps(figures, indent=2, default=lambda array: array.tolist()) + "\n"])
    return figures
