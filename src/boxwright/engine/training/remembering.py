"""Keeping the classes that a model knows and that its new data never labels.

As background they would be unlearnt within a few hundred steps. So its own detections label them.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from boxwright import ops
from boxwright.console import note, progress
from boxwright.data import Dataset
from boxwright.engine.inference.detector import Detector
from boxwright.errors import InputError
from boxwright.geometry import Boxes

_LEAST_SCORE = 0.3
_MOST_OVERLAP = 0.1  # with a label, whose name then stands
_FIRST_ID = 1 << 40  # of tracks that last one frame


def model_labels(
    detectors: Iterable[Detector], dataset: Dataset, classes: Sequence[str]
) -> dict[str, Boxes]:
    """For each frame in which any of these classes is found, its labels followed by those boxes.

    The first detector that can read the data finds them.
    """
    unlabelled, problems = f"No training label in range is of the class {', '.join(classes)}", []
    for detector in detectors:
        try:
            labelled, counts = _found(detector, dataset, classes)
            break
        except InputError as error:
            problems.append(error)
    else:
        note(
            f"{unlabelled}, which will be unlearnt: the model cannot read this data. {problems[0]}"
        )
        return {}
    added = ", ".join(f"{name} {count:,}" for name, count in counts.items()) or "none"
    unseen = ", ".join(name for name in classes if name not in counts)
    note(
        f"{unlabelled}. So that it is not unlearnt, the model's own detections are added as "
        f"model-labelled boxes: {added}."
        + f" It finds no {unseen} here, and may get worse at that." * bool(unseen)
        + " If the data has another name for it, set data.aliases."
    )
    return labelled


def _found(
    detector: Detector, dataset: Dataset, classes: Sequence[str]
) -> tuple[dict[str, Boxes], Counter[str]]:
    labelled, counts = {}, Counter[str]()
    for index, found in enumerate(
        progress(detector.detect_all(dataset), "Labelling", len(dataset))
    ):
        labels, found = dataset.boxes(index), found.relabelled(classes)
        is_free = ops.iou_bev(found, labels).max(1, initial=0) <= _MOST_OVERLAP
        if found := found[is_free & (np.asarray(found.scores) >= _LEAST_SCORE)]:
            labelled[dataset.ids[index]] = _joined(labels, found, _FIRST_ID + counts.total())
            counts.update(found.names)
    return labelled, counts


def _joined(labels: Boxes, found: Boxes, first_id: int) -> Boxes:
    labels, count = labels[labels.learnable], len(found)
    unknown = np.full((count, 2), np.nan)
    speeds = unknown if found.velocities is None else found.velocities
    return Boxes(
        np.concatenate([labels.geometry, found.geometry]),
        np.concatenate([labels.labels, len(labels.classes) + found.labels]),
        labels.classes + found.classes,
        velocities=None
        if labels.velocities is None
        else np.concatenate([labels.velocities, speeds]),
        track_ids=None
        if labels.track_ids is None
        else np.append(labels.track_ids, first_id + np.arange(count)),
    )
