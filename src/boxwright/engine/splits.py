"""Choosing the frames that a run trains and validates on."""

import hashlib
from pathlib import Path

from boxwright.console import note
from boxwright.data import Dataset, open_dataset
from boxwright.engine.recipe import Recipe
from boxwright.errors import require


def training_split(data: Path, recipe: Recipe) -> Dataset:
    """The frames of the training split that can be trained on."""
    dataset, classes = open_dataset(data, recipe.data.train_split), recipe.model.classes
    require(len(dataset), f"{data}: split {dataset.split!r} has no frames")
    dataset = dataset.trainable()
    dataset = dataset.present(recipe.sensor) or dataset  # with no file at all, a read names one
    require(
        any(recipe.data.labels(dataset.boxes(index), classes) for index in range(len(dataset))),
        f"{data}: no training label is of one of the model's classes ({', '.join(classes)})",
    )
    return dataset


def frames_digest(dataset: Dataset) -> str:
    """Tells one training set from another by its ids and labels, wherever it is stored."""
    labelled = [(name, dataset.label_record(index)) for index, name in enumerate(dataset.ids)]
    return hashlib.sha256(repr(labelled).encode()).hexdigest()


def validation_split(data: Path, recipe: Recipe, training: Dataset) -> Dataset | None:
    """The validation split, or None, with a note, if there is nothing to validate on."""
    name = recipe.data.val_split
    if name == "val" and not training.has_split(name):
        note(
            f"Training on all {len(training)} frames of {training.split!r}, with no validation. "
            f"To hold frames out, {training.split_hint}, keeping each drive on one side: a random "
            "split leaks between neighbouring frames."
        )
        return None
    dataset = open_dataset(data, name).present(recipe.sensor)
    if not len(dataset):
        note(f"Split {name!r} has no frames, so validation is skipped.")
        return None
    if dataset.folder == training.folder and (both := set(dataset.ids) & set(training.ids)):
        note(f"{len(both)} validation frames are trained on too, so the scores will be too high.")
    return dataset
