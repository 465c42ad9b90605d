"""Scores that need no camera or benchmark: AP by overlap and by distance, and tracking figures."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from boxwright import ops
from boxwright.geometry import Array, wrap_angle
from boxwright.metrics.amota import TrackingScores, of_class, score_class, summarised
from boxwright.metrics.clear_mot import Tracks
from boxwright.metrics.matching import Comparison, Pairs, greedy, ranked, tolerances
from boxwright.metrics.scores import Scores, Table

OVERLAPS, DISTANCES = (0.25, 0.5, 0.7), (0.5, 1.0, 2.0, 4.0)
_CURVE = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class PlainScores(Scores):
    """For each class that has labels: AP in percent by `3d` or `bev` IoU and by `distance`, at each
    threshold, and the mean `heading_error` in radians of the boxes found within 2 m.
    """

    classes: dict[str, dict[str, Any]]
    curves: dict[str, dict[str, Array]]  # by title and class: precision at recalls 0, 0.01, … 1

    @property
    def summary(self) -> dict[str, Any]:  # type: ignore[override]
        return {"classes": self.classes, **self.headline()}

    def scalars(self) -> dict[str, float]:
        kinds = "bev", "3d"
        return {f"{n}/{k}": row[k]["0.5"] for n, row in self.classes.items() for k in kinds}

    def headline(self) -> dict[str, float]:
        rows = self.classes.values()
        means = {f"mean_{kind}_ap": [row[kind]["0.5"] for row in rows] for kind in ("bev", "3d")}
        means["mean_distance_ap"] = [ap for row in rows for ap in row["distance"].values()]
        return {name: float(np.mean(values or 0.0)) for name, values in means.items()}

    def table(self) -> Table:
        forms = {"3d": "3D {}", "bev": "BEV {}", "distance": "{} m"}
        first = next(iter(self.classes.values()), {})
        columns = [(kind, threshold) for kind in forms for threshold in first.get(kind, ())]
        rows = {
            name: [own["labels"], *(own[kind][t] for kind, t in columns), own["heading_error"]]
            for name, own in self.classes.items()
        }
        heads = ["labels", *(forms[kind].format(t) for kind, t in columns), "heading"]
        title = "AP in percent by IoU and by centre distance, and the heading's error in radians"
        return Table.of(title, heads, rows, [0, *[1] * len(columns), 3])._replace(
            notes=[self.headline_text()]
        )


def evaluate(comparison: Comparison) -> PlainScores:
    (truth, found, scored), pairs = ranked(comparison)
    labels, boxes = truth.boxes, found.boxes
    same = boxes.labels[pairs.found] == labels.labels[pairs.truth]
    pairs = Pairs(*(values[same] for values in pairs))
    sides = boxes.geometry[pairs.found], labels.geometry[pairs.truth]
    measures = {
        "3d": (-ops.iou_3d(*sides, aligned=True), OVERLAPS, -1),
        "bev": (-ops.iou_bev(*sides, aligned=True), OVERLAPS, -1),
        "distance": (pairs.distances, DISTANCES, 1),
    }
    counts = np.bincount(labels.labels, minlength=len(labels.classes))
    present = {n: k for k, n in enumerate(labels.classes) if n in scored and counts[k]}
    rows = {name: np.flatnonzero(boxes.labels == k) for name, k in present.items()}
    scores = PlainScores({name: {"labels": int(counts[k])} for name, k in present.items()}, {})
    for kind, (costs, thresholds, sign) in measures.items():
        for threshold in thresholds:
            allowed = np.where(costs <= sign * threshold, costs, np.inf).astype(np.float64)
            partners = greedy(pairs, allowed, len(boxes), len(labels))
            for name, row in scores.classes.items():
                hits = partners[rows[name]] >= 0
                precision = _precision_at_hits(hits)
                row.setdefault(kind, {})[f"{threshold:g}"] = (
                    100 * float(precision.sum()) / row["labels"]
                )
                if threshold == (2 if sign > 0 else 0.5):
                    title = "Centre within 2 m" if sign > 0 else f"{kind.upper()} IoU 0.5"
                    places = np.ceil(_CURVE * row["labels"]).astype(int).clip(1, len(precision) + 1)
                    scores.curves.setdefault(title, {})[name] = np.append(precision, 0)[places - 1]
                if (kind, threshold) == ("distance", 2):
                    own = rows[name][hits]
                    turns = boxes.geometry[own, 6] - labels.geometry[partners[own], 6]
                    row["heading_error"] = (
                        float(abs(wrap_angle(turns)).mean()) if len(own) else None
                    )
    return scores


def _precision_at_hits(hits: Array) -> Array:
    """The best precision at that recall or any higher one."""
    precision = np.arange(1, hits.sum() + 1) / (np.flatnonzero(hits) + 1)
    return np.maximum.accumulate(precision[::-1])[::-1]


def evaluate_tracks(comparison: Comparison, scenes: Array) -> TrackingScores:
    """nuScenes' figures, without its ranges or gap filling, and with a gate for each class."""
    sides = []
    for frames, boxes in comparison[:2]:
        keys = np.column_stack([scenes[frames], np.asarray(boxes.track_ids)])
        ids = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
        scores = np.ones(len(ids)) if boxes.scores is None else boxes.scores
        means = (np.bincount(ids, scores) / np.bincount(ids))[ids]
        sides.append(
            (Tracks(frames, ids, boxes.geometry[:, :2].astype(float), means), boxes.labels)
        )
    labels = comparison.truth.boxes
    figures = {}
    for k, name in enumerate(labels.classes):
        if name in comparison.scored and (labels.labels == k).any():
            gate = max(2.0, np.median(tolerances(labels.geometry[labels.labels == k])))
            truth, found = (of_class(tracks, own == k) for tracks, own in sides)
            figures[name] = score_class(truth, found, float(gate))
    return TrackingScores(summarised(figures, left_out=("tid", "lgd")))
