"""AMOTA, AMOTP and the CLEAR figures of tracks, by the rules of nuScenes' devkit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from boxwright.geometry import Array
from boxwright.metrics.clear_mot import Tracks, associate, close_pairs
from boxwright.metrics.scores import Scores, Table

# Each figure for a class that is never found. -1 depends on the labels, or has no value.
WORST = {
    **{"amota": 0.0, "amotp": 2.0, "recall": 0.0, "motar": 0.0, "gt": -1.0, "mota": 0.0},
    **{"motp": 2.0, "mt": 0.0, "ml": -1.0, "faf": 500.0, "tp": 0.0, "fp": -1.0, "fn": -1.0},
    **{"ids": -1.0, "frag": -1.0, "tid": 20.0, "lgd": 20.0},
}
SUMMED = ("mt", "ml", "tp", "fp", "fn", "ids", "frag")  # over classes; the others are averaged
GATE = 2.0
RECALLS = np.linspace(0.1, 1, 40).round(12)[::-1]
_FRAME_SECONDS = 0.5


@dataclass(frozen=True)
class TrackingScores(Scores):
    summary: dict[str, Any]  # the keys of the devkit's metrics_summary.json

    def scalars(self) -> dict[str, float]:
        return {key: self.summary[key] for key in self.summary["label_metrics"]}

    def headline(self) -> dict[str, float]:
        return {"AMOTA": self.summary["amota"], "AMOTP": self.summary["amotp"]}

    def table(self) -> Table:
        figures = self.summary["label_metrics"]
        rows = {name: [values[name] for values in figures.values()] for name in figures["amota"]}
        rows["(all)"] = [self.summary[key] for key in figures]
        fewer = {"gt": 0, "faf": 1, "tid": 2, "lgd": 2} | dict.fromkeys(SUMMED, 0)
        return Table.of(
            "Tracking",
            [key.upper() for key in figures],
            rows,
            [fewer.get(key, 3) for key in figures],
        )._replace(notes=[self.headline_text()])


def summarised(
    figures: dict[str, dict[str, float]], left_out: Sequence[str] = ()
) -> dict[str, Any]:
    """From each class's figures: `label_metrics`, and each figure over all classes."""
    by_class = {
        key: {name: float(own.get(key, np.nan)) for name, own in figures.items()}
        for key in WORST
        if key not in left_out
    }
    overall = {}
    for key, named in by_class.items():
        values = [value for value in named.values() if not np.isnan(value)]
        overall[key] = float(sum(values) if key in SUMMED else np.mean(values or np.nan))
    return {"label_metrics": by_class, **overall}


def of_class(tracks: Tracks, rows: Array) -> Tracks:
    ids = np.unique(tracks.ids[rows], return_inverse=True)[1]
    return Tracks(tracks.frames[rows], ids, tracks.centres[rows], tracks.scores[rows])


def score_class(truth: Tracks, found: Tracks, distance: float = GATE) -> dict[str, float]:
    if not (count := len(truth.ids)):
        return {}
    pairs = close_pairs(truth, found, distance)
    chosen, switched = associate(truth, found, pairs, -np.inf)
    # The devkit looks scores up by id, so two boxes with one id in a frame both count here.
    keys = found.frames * len(found.ids) + found.ids
    matched = np.isin(keys, keys[pairs.found[chosen[(chosen >= 0) & ~switched]]])
    scores = np.sort(found.scores[matched])[::-1]
    reached = RECALLS[len(scores) / count >= RECALLS]
    if not len(reached):
        unknown = dict.fromkeys(("fp", "ids", "frag"), np.nan)
        return WORST | unknown | {"gt": count, "fn": count, "ml": truth.ids.max() + 1}
    thresholds = np.interp(reached, np.arange(1, len(scores) + 1) / count, scores)

    def clear(threshold: float) -> dict[str, float]:
        chosen, switched = associate(truth, found, pairs, threshold)
        chosen = chosen[chosen >= 0]
        switches = int(switched.sum())
        hits, misses = len(chosen) - switches, count - len(chosen)
        false = int((found.scores >= threshold).sum()) - len(chosen)
        return {
            **{"gt": count, "tp": hits, "fp": false, "fn": misses, "ids": switches},
            "recall": len(chosen) / count,
            "mota": max(0, 1 - (misses + switches + false) / count),
            "motar": max(0, 1 - false / hits) if hits else np.nan,
            "motp": pairs.distances[chosen].mean() if len(chosen) else np.nan,
        }

    rows = list(map(clear, thresholds))
    best = int(np.argmax([row["mota"] for row in rows]))
    figures = rows[best] | _continuity(
        truth.ids, associate(truth, found, pairs, thresholds[best])[0]
    )
    busy = np.union1d(truth.frames, found.frames[found.scores >= thresholds[best]])
    figures["faf"] = 100 * figures["fp"] / len(busy)
    for key, source in ("amota", "motar"), ("amotp", "motp"):
        values = [row[source] for row in rows if not np.isnan(row[source])]
        unreached = WORST[key] * (len(RECALLS) - len(values))
        figures[key] = (sum(values) + unreached) / len(RECALLS) if values else np.nan
    return figures


def _continuity(ids: Array, chosen: Array) -> dict[str, float]:
    """How much of each labelled track is followed, how late that starts and how it breaks off."""
    order = np.argsort(ids, kind="stable")
    sizes = np.bincount(ids)
    hit, starts = chosen[order] >= 0, sizes.cumsum() - sizes
    places = np.arange(len(ids)) - starts.repeat(sizes)
    hits = np.add.reduceat(hit, starts, dtype=np.int64)
    ever, resumes = hits > 0, hit & ((places == 0) | ~np.roll(hit, 1))
    waits = np.minimum.reduceat(np.where(hit, places, len(ids)), starts)
    # The frames since the last hit, or since the one before the track began.
    rows = np.arange(len(ids))
    since = rows - np.maximum.accumulate(np.where(hit, rows, starts.repeat(sizes) - 1))
    gaps = np.maximum.reduceat(since, starts)
    return {
        "mt": np.count_nonzero(hits / sizes >= 0.8),
        "ml": np.count_nonzero(hits / sizes < 0.2),
        "frag": resumes.sum() - ever.sum(),
        "tid": _FRAME_SECONDS * waits[ever].sum() / (ever.sum() or np.nan),
        "lgd": _FRAME_SECONDS * gaps[ever].sum() / (ever.sum() or np.nan),
    }
