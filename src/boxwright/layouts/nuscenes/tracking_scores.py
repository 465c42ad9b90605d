"""nuScenes' tracking scores: its ranges, and its filling of gaps."""

import numpy as np

from boxwright.data.listing import Listing
from boxwright.geometry import Array
from boxwright.layouts.nuscenes.dataset import NuScenesDataset
from boxwright.layouts.nuscenes.filters import class_ranges, counted
from boxwright.layouts.nuscenes.submission import MAX_BOXES
from boxwright.metrics.amota import (
    GATE,
    RECALLS,
    WORST,
    TrackingScores,
    of_class,
    score_class,
    summarised,
)
from boxwright.metrics.clear_mot import Tracks


def evaluate(dataset: NuScenesDataset, found: Listing) -> TrackingScores:
    """Score world-frame tracks in the dataset's frames. Classes with no labels are left out."""
    classes = found.boxes.classes
    (truth, true_labels), (tracks, labels) = (_filled(dataset, x) for x in counted(dataset, found))
    figures = {
        name: score_class(of_class(truth, true_labels == k), of_class(tracks, labels == k))
        for k, name in enumerate(classes)
    }
    settings = {
        "tracking_names": list(classes),
        "pretty_tracking_names": {name: name.capitalize() for name in classes},
        "tracking_colors": {name: f"C{dataset.scored_classes.index(name)}" for name in classes}
        | ({"bicycle": "C9"} if dataset.is_official else {}),
        "class_range": class_ranges(classes),
        "dist_fcn": "center_distance",
        "dist_th_tp": GATE,
        "min_recall": float(RECALLS[-1]),
        "max_boxes_per_sample": MAX_BOXES,
        "metric_worst": WORST,
        "num_thresholds": len(RECALLS),
    }
    return TrackingScores({"cfg": settings, **summarised(figures)})


def _filled(dataset: NuScenesDataset, listing: Listing) -> tuple[Tracks, Array]:
    """The tracks with their mean scores and their gaps filled, and each box's class.

    Thresholds fall exactly on these scores, so they are rounded just as the devkit rounds them.
    """
    frames, boxes = listing.where(np.argsort(listing.frames, kind="stable"))
    assert boxes.track_ids is not None
    keys = boxes.track_ids * len(dataset.scene_names) + dataset.scenes[frames]
    _, firsts, ids, sizes = np.unique(keys, True, True, True)
    order = np.argsort(ids, kind="stable")
    means = np.zeros(len(sizes))
    for size in np.unique(sizes) if boxes.scores is not None else ():
        members = order[(sizes.cumsum() - sizes)[sizes == size, None] + np.arange(size)]
        means[sizes == size] = boxes.scores[members].mean(axis=1)  # type: ignore[index]

    left, right = order[:-1], order[1:]
    gaps = np.where(ids[left] == ids[right], frames[right] - frames[left] - 1, 0).clip(0)
    left, right = left.repeat(gaps), right.repeat(gaps)
    between = frames[right] + np.arange(len(left)) - gaps.cumsum().repeat(gaps)
    times = dataset.microseconds
    # The devkit weights the later box by the time until it, which is the wrong way round.
    later = (times[frames[right]] - times[between]) / (times[frames[right]] - times[frames[left]])
    values = np.column_stack([boxes.geometry[:, :2], means[ids]])
    added = (1 - later[:, None]) * values[left] + later[:, None] * values[right]

    frames = np.append(frames, between)
    values = np.vstack([values, added])
    order = np.lexsort((np.append(np.full(len(ids), -1), firsts[ids[right]]), frames))
    sources = np.append(np.arange(len(ids)), right)[order]
    tracks = Tracks(frames[order], ids[sources], values[order, :2], values[order, 2])
    return tracks, boxes.labels[sources]
