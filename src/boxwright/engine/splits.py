"""Choosing the frames that a run trains and validates on."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from boxwright.console import note
from boxwright.data import Dataset, open_dataset
from boxwright.engine.recipe import Recipe
from boxwright.errors import require


def training_frames(data: Path, recipe: Recipe) -> tuple[Dataset, list[int]]:
    """The training split, and the indices of its labelled frames."""
    dataset = open_dataset(data, recipe.data.train_split)
    frames = [index for index in range(len(dataset)) if dataset.is_labelled(index)]
    require(len(dataset), f"{data}: split {dataset.split!r} has no frames")
    require(frames, f"{dataset.label_path(0)}: no such file; no training frame has a label file")
    if unlabelled := sorted(set(range(len(dataset))) - set(frames)):
        for index in unlabelled:
            scan = dataset.scan_path(index)
            require(scan.is_file(), f"{scan}: no such scan, but split {dataset.split!r} lists it")
        note(
            f"Leaving out {len(unlabelled)} frames with no label file, such as "
            f"{dataset.label_path(unlabelled[0])}. A frame with no objects has an empty one."
        )
    classes, aliases = recipe.model.classes, recipe.data.aliases
    labelled = (dataset[index].boxes for index in frames)
    require(
        any(boxes and boxes.relabelled(classes, aliases) for boxes in labelled),
        f"{data}: no training label is of a class in model.groups ({', '.join(classes)})",
    )
    return dataset, frames


def frames_digest(dataset: Dataset, frames: Sequence[int]) -> str:
    """Tells one training set from another by its ids and labels, wherever it is stored."""
    labelled = [(dataset.ids[index], dataset.labels(index).text()) for index in frames]
    return hashlib.sha256(repr(labelled).encode()).hexdigest()


def validation_split(data: Path, recipe: Recipe, training: Dataset) -> Dataset | None:
    """The validation split, or None, with a note, if there is nothing to validate on."""
    name = recipe.data.val_split
    if name == "val" and not training.has_split(name):
        note(
            f"Training on all {len(training)} frames of {training.split!r}, with no validation. "
            f"To hold frames out, list ids in {training.split_file('train')} and "
            f"{training.split_file('val')}, keeping each drive on one side: a random split "
            "leaks between neighbouring frames."
        )
        return None
    dataset = open_dataset(data, name)
    if not len(dataset):
        note(f"Split {name!r} is empty, so validation is skipped.")
        return None
    if dataset.folder == training.folder and (both := set(dataset.ids) & set(training.ids)):
        note(f"{len(both)} validation frames are trained on too, so the scores will be too high.")
    return dataset
