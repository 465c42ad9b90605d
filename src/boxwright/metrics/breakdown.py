"""Where a detector goes wrong, and why."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from boxwright.geometry import Array, wrap_angle
from boxwright.metrics.matching import NEAR, Comparison, greedy, ranked, tolerances

CAUSES = "missed", "misplaced", "reversed", "wrong class", "duplicate", "background"
_MISSED, _MISPLACED, _REVERSED, _WRONG_CLASS, _DUPLICATE, _BACKGROUND = range(6)
_RANGES, _SIZES = (0, 10, 20, 30, 50, 80), (0, 1, 3, 6, 12)  # metres


@dataclass(frozen=True)
class Breakdown:
    """Of the predictions that score `min_score` or more."""

    min_score: float
    tables: dict[str, dict[str, dict[str, float]]]  # by what, and then each row's figures
    faults: Array  # (frames,) how many errors each has, up to the last that has any

    @property
    def summary(self) -> dict[str, Any]:
        return {"breakdown": {"min_score": self.min_score, **self.tables}}


def break_down(comparison: Comparison, min_score: float | None = None) -> Breakdown:
    """By default, at the score that gives the best F1 over all classes."""
    (truth, found, scored), pairs = ranked(comparison)
    labels, boxes = truth.boxes, found.boxes
    assert boxes.scores is not None
    wanted = np.array([name in scored for name in labels.classes], bool)[labels.labels]
    gaps = pairs.distances / tolerances(labels.geometry)[pairs.truth]
    same = boxes.labels[pairs.found] == labels.labels[pairs.truth]
    partners = greedy(pairs, np.where(same & (gaps <= 1), gaps, np.inf), len(boxes), len(labels))
    if min_score is None:
        f1 = np.cumsum(partners >= 0) / (np.arange(1, len(boxes) + 1) + wanted.sum())
        min_score = float(boxes.scores[f1.argmax()]) if len(boxes) else 0.0
    partners = partners[: (boxes.scores >= min_score).sum()]
    hit = partners >= 0
    rows = np.arange(len(partners))

    causes = np.where(hit, -1, _BACKGROUND)
    blamed = partners.copy()
    turns = boxes.geometry[rows[hit], 6] - labels.geometry[partners[hit], 6]
    causes[rows[hit][abs(wrap_angle(turns)) > np.pi / 2]] = _REVERSED
    false = np.append(~hit, False)[pairs.found.clip(max=len(hit))]
    for cause, near in (  # a later one overrides
        (_MISPLACED, same & (gaps <= NEAR)),
        (_WRONG_CLASS, ~same & (gaps <= 1)),
        (_DUPLICATE, same & (gaps <= 1)),
    ):
        own = pairs.found[false & near]
        causes[own], blamed[own] = cause, pairs.truth[false & near]
    missed = wanted.copy()
    missed[partners[hit]] = False

    wrong = rows[causes >= 0]
    tables: dict[str, dict[str, dict[str, float]]] = {}
    for title, (names, of_labels, of_boxes) in _bins(
        comparison._replace(truth=truth, found=found.where(wrong))
    ).items():
        # A false box counts where the label that it belongs to does, except by class.
        if title != "class":
            of_boxes = np.where(
                blamed[wrong] >= 0, np.append(of_labels, -1)[blamed[wrong]], of_boxes
            )
        tables[title] = {}
        for k, name in enumerate(names):
            counts = np.bincount(causes[wrong][of_boxes == k], minlength=len(CAUSES))
            total, counts[_MISSED] = (
                int((wanted & (of_labels == k)).sum()),
                (missed & (of_labels == k)).sum(),
            )
            if total or counts.any():
                figures = {"labels": total, "miss rate": int(counts[_MISSED]) / max(total, 1)}
                tables[title][name] = figures | dict(zip(CAUSES, counts.tolist(), strict=True))
    faults = np.bincount(np.append(truth.frames[missed], found.frames[wrong]))
    return Breakdown(min_score, tables, faults)


def _bins(comparison: Comparison) -> dict[str, tuple[list[str], Array, Array]]:
    """For each way to divide the boxes: the rows' names, each label's row and each prediction's."""
    both = comparison.truth.boxes, comparison.found.boxes

    def by(edges: tuple[int, ...], values: list[Array]) -> Any:
        names = [f"{low}–{high} m" for low, high in pairwise(edges)] + [f"over {edges[-1]} m"]
        return names, *(np.digitize(own, edges[1:]) for own in values)

    bins = {
        "all": (["all"], *(np.zeros(len(boxes), int) for boxes in both)),
        "class": (list(both[0].classes), *(boxes.labels for boxes in both)),
        "range": by(_RANGES, [np.hypot(*boxes.geometry[:, :2].T) for boxes in both]),
        "size": by(_SIZES, [boxes.geometry[:, 3:5].max(1) for boxes in both]),
    }
    if (levels := both[0].visibility) is not None and (levels != "").any():
        names, rows = np.unique(levels.astype(str), return_inverse=True)
        bins["visibility"] = (
            [n or "unknown" for n in names.tolist()],
            rows,
            np.full(len(both[1]), -1),
        )
    return bins
