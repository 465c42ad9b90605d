"""nuScenes' detection metrics: mAP, the five true-positive errors and NDS, as in its devkit."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from boxwright.data.listing import Listing
from boxwright.geometry import Array, Boxes
from boxwright.layouts.nuscenes.filters import class_ranges
from boxwright.layouts.nuscenes.submission import MAX_BOXES
from boxwright.metrics.scores import Scores, Table
from boxwright.ops.cpu.compiling import kernel

DISTANCES = (0.5, 1.0, 2.0, 4.0)
ERRORS = ("trans_err", "scale_err", "orient_err", "vel_err", "attr_err")
_ERROR_DISTANCE = 2.0
_UNDEFINED = {"traffic_cone": ERRORS[2:], "barrier": ERRORS[3:]}
_RECALLS = np.linspace(0, 1, 101)
_LEAST = 0.1  # recall and precision up to this do not count
_FIRST = round(100 * _LEAST) + 1
_AP_WEIGHT = 5


@dataclass(frozen=True)
class DetectionScores(Scores):
    summary: dict[str, Any]  # the keys of the devkit's metrics_summary.json

    def scalars(self) -> dict[str, float]:
        by_class = {f"AP/{name}": ap for name, ap in self.summary["mean_dist_aps"].items()}
        return self.headline() | self.summary["tp_errors"] | by_class

    def headline(self) -> dict[str, float]:
        return {"mAP": self.summary["mean_ap"], "NDS": self.summary["nd_score"]}

    def table(self) -> Table:
        summary = self.summary
        rows = {
            name: [
                ap,
                *summary["label_aps"][name].values(),
                *summary["label_tp_errors"][name].values(),
            ]
            for name, ap in summary["mean_dist_aps"].items()
        }
        means = [
            sum(row[1 + k] for row in rows.values()) / len(rows) for k in range(len(DISTANCES))
        ]
        rows["(mean)"] = [summary["mean_ap"], *means, *summary["tp_errors"].values()]
        heads = [
            "AP",
            *(f"{distance:g} m" for distance in DISTANCES),
            "ATE",
            "ASE",
            "AOE",
            "AVE",
            "AAE",
        ]
        return Table.of("nuScenes detection", heads, rows, 3)._replace(notes=[self.headline_text()])


def evaluate(labels: Listing, found: Listing, frames: int) -> DetectionScores:
    """Score the world-frame detections that are `counted`. Of equal scores, the later wins."""
    classes = found.boxes.classes
    aps = {}
    errors = {}
    for label, name in enumerate(classes):
        truth = labels.where(labels.boxes.labels == label)
        aps[name], errors[name] = _score_class(truth, found, label, frames)
        errors[name] |= dict.fromkeys(_UNDEFINED.get(name, ()), np.nan)

    by_class = {name: float(np.mean(list(values.values()))) for name, values in aps.items()}
    mean_ap = float(np.mean(list(by_class.values())))
    means = {key: float(np.nanmean([errors[name][key] for name in classes])) for key in ERRORS}
    merits = {key: max(0.0, 1 - error) for key, error in means.items()}
    return DetectionScores(
        {
            "label_aps": aps,
            "mean_dist_aps": by_class,
            "mean_ap": mean_ap,
            "label_tp_errors": errors,
            "tp_errors": means,
            "tp_scores": merits,
            "nd_score": (_AP_WEIGHT * mean_ap + sum(merits.values())) / (_AP_WEIGHT + len(ERRORS)),
            "cfg": {
                "class_range": class_ranges(classes),
                "dist_fcn": "center_distance",
                "dist_ths": list(DISTANCES),
                "dist_th_tp": _ERROR_DISTANCE,
                "min_recall": _LEAST,
                "min_precision": _LEAST,
                "max_boxes_per_sample": MAX_BOXES,
                "mean_ap_weight": _AP_WEIGHT,
            },
        }
    )


def _score_class(
    truth: Listing, found: Listing, label: int, frames: int
) -> tuple[dict[str, float], dict[str, float]]:
    boxes = found.boxes
    assert boxes.scores is not None
    rows = np.flatnonzero(boxes.labels == label)
    rows = rows[np.argsort(boxes.scores[rows], kind="stable")[::-1]]
    scores = boxes.scores[rows]
    starts = np.searchsorted(truth.frames, np.arange(frames + 1))
    centres = np.ascontiguousarray(truth.boxes.geometry[:, :2])
    taken = _match(found.frames[rows], boxes.geometry[rows, :2], starts, centres, DISTANCES)

    aps, errors = dict.fromkeys(map(str, DISTANCES), 0.0), dict.fromkeys(ERRORS, 1.0)
    for distance, matches in zip(DISTANCES, taken, strict=True):
        if not (hit := matches >= 0).any():
            continue
        hits = hit.cumsum()
        recall, precision = hits / len(centres), hits / np.arange(1, len(hits) + 1)
        curve = np.interp(_RECALLS, recall, precision, right=0)[_FIRST:]
        aps[str(distance)] = float((curve - _LEAST).clip(0).mean()) / (1 - _LEAST)
        if distance != _ERROR_DISTANCE:
            continue
        levels = np.trim_zeros(np.interp(_RECALLS, recall, scores, right=0), "b")[_FIRST:]
        period = np.pi if boxes.classes[label] == "barrier" else 2 * np.pi
        each = _errors(truth.boxes[matches[hit]], boxes[rows[hit]], period)
        for key, values in zip(ERRORS, each, strict=True):
            if len(levels) and (known := ~np.isnan(values)).any():
                running = np.nancumsum(values) / np.maximum(known.cumsum(), 1)
                errors[key] = float(np.interp(levels, scores[hit][::-1], running[::-1]).mean())
    return aps, errors


def _errors(truth: Boxes, found: Boxes, period: float) -> list[Array]:
    """The five errors of each pair, NaN where the label does not say."""
    assert truth.velocities is not None and found.velocities is not None
    a, b = truth.geometry, found.geometry
    shared = np.minimum(a[:, 3:6], b[:, 3:6]).prod(axis=1)
    return [
        np.hypot(*(a - b)[:, :2].T),
        1 - shared / (a[:, 3:6].prod(axis=1) + b[:, 3:6].prod(axis=1) - shared),
        abs((a[:, 6] - b[:, 6] + period / 2) % period - period / 2),
        np.hypot(*(truth.velocities - found.velocities).T),
        np.where(truth.attributes == "", np.nan, truth.attributes != found.attributes),
    ]


@kernel
def _match(
    frames: Array, found: Array, starts: Array, truth: Array, limits: tuple[float, ...]
) -> Array:
    """(limits, predictions): the nearest free label that each takes, in their order, or -1."""
    matches = np.full((len(limits), len(found)), -1, np.int32)
    free = np.ones((len(truth), len(limits)), np.bool_)
    nearest = np.empty(len(limits))
    widest = max(limits)
    for i in range(len(found)):
        for k, limit in enumerate(limits):
            nearest[k] = limit
        for j in range(starts[frames[i]], starts[frames[i] + 1]):
            x, y = found[i, 0] - truth[j, 0], found[i, 1] - truth[j, 1]
            if abs(x) < widest and abs(y) < widest:
                distance = np.sqrt(x * x + y * y)
                for k in range(len(limits)):
                    if free[j, k] and distance < nearest[k]:
                        nearest[k], matches[k, i] = distance, j
        for k in range(len(limits)):
            if matches[k, i] >= 0:
                free[matches[k, i], k] = False
    return matches
