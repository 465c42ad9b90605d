"""The report: one HTML file that holds all its pictures and runs no script."""

import base64
import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Template
from matplotlib.figure import Figure
from PIL import Image

from boxwright import checks
from boxwright.data import Dataset
from boxwright.geometry import Boxes
from boxwright.layouts.results import Results
from boxwright.metrics import plain
from boxwright.metrics.breakdown import break_down
from boxwright.report import tables
from boxwright.report.pictures import (
    FOUND,
    LABEL,
    camera_picture,
    curve_figure,
    shown_points,
    top_view,
)

_FRAMES, _SURVEYED = 4, 200


def report_page(dataset: Dataset, results: Results | None, trained_on: int = 0) -> str:
    """Scores and the worst frames. Without predictions or labels, a survey and a few frames.

    `trained_on` is how many of the frames the model was trained on.
    """
    page: dict[str, Any] = {"dataset": dataset, "label": LABEL, "found": FOUND, "min_score": 0.3}
    page |= {"predicted": bool(results), "trained_on": trained_on}
    with warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        if results and dataset.is_labelled:
            chosen = _scored(page, results)
        else:
            survey = checks.check(dataset, _SURVEYED)
            page |= {
                "sections": {"Data": tables.survey_tables(survey)},
                "findings": survey.findings,
            }
            chosen = dict.fromkeys(np.linspace(0, len(dataset) - 1, _FRAMES).astype(int).tolist())
        page["frames"] = [
            _frame(dataset, index, results.boxes(index) if results else None, page["min_score"])
            | {"errors": errors}
            for index, errors in chosen.items()
        ]
    template = Template(
        Path(__file__).with_name("page.html").read_text(encoding="utf-8"), autoescape=True
    )
    return template.render(page)


def _scored(page: dict[str, Any], results: Results) -> dict[int, Any]:
    """Fills in the scores, and returns the worst frames with their errors."""
    scores = results.scores()
    errors = break_down(results.comparison)
    free = (
        scores[0]
        if isinstance(scores[0], plain.PlainScores)
        else plain.evaluate(results.comparison)
    )
    page["sections"] = {
        "Scores": [part.table() for part in scores],
        "Errors": tables.breakdown_tables(errors),
    }
    page["curves"] = _embedded(curve_figure(free.curves)) if free.curves else None
    page["min_score"] = errors.min_score
    faults = np.pad(errors.faults, (0, len(results.dataset) - len(errors.faults)))
    return {int(k): int(faults[k]) for k in np.argsort(-faults, kind="stable")[:_FRAMES]}


def _frame(dataset: Dataset, index: int, found: Boxes | None, min_score: float) -> dict[str, Any]:
    frame = dataset[index]
    figure = Figure(figsize=(7, 7), layout="constrained")
    found = None if found is None else found[np.asarray(found.scores) >= min_score]
    top_view(figure.add_subplot(), shown_points(dataset, index), frame.boxes, found)
    width = 1000 if len(frame.cameras) == 1 else 500
    pictures = {n: camera_picture(c, frame.boxes, found, width) for n, c in frame.cameras.items()}
    cameras = {name: _embedded(picture) for name, picture in pictures.items() if picture}
    return {"id": frame.id, "above": _embedded(figure), "cameras": cameras}


def _embedded(picture: Figure | Image.Image) -> str:
    content = io.BytesIO()
    kind = "png" if isinstance(picture, Figure) else "jpeg"
    if isinstance(picture, Figure):
        picture.savefig(content, format=kind, dpi=100)
    else:
        picture.save(content, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
