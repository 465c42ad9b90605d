"""Choosing the frames that a run trains and validates on."""

import hashlib
from pathlib import Path

from boxwright import checks, limits
from boxwright.console import note
from boxwright.data import Dataset, open_dataset
from boxwright.data.folder.dataset import FolderDataset
from boxwright.engine.recipe import Recipe
from boxwright.errors import require

_CHECKED_FRAMES = 64


def training_split(data: Path, recipe: Recipe) -> Dataset:
    """The frames of the training split that can be trained on."""
    dataset, classes = open_dataset(data, recipe.data.train_split), recipe.model.classes
    require(len(dataset), f"{data}: split {dataset.split!r} has no frames")
    dataset = dataset.trainable()
    dataset = dataset.present(recipe.sensor) or dataset  # with no file at all, a read names one
    learnt = False
    for index in range(len(dataset)):
        boxes = dataset.boxes(index)
        limits.require_within(dataset.label_source(index), len(boxes), limits.LABELS, "labels")
        learnt = learnt or bool(recipe.data.labels(boxes, classes))
    require(
        learnt,
        f"{data}: no training label is of one of the model's classes ({', '.join(classes)})",
    )
    return dataset


def require_sound(dataset: Dataset, recipe: Recipe) -> None:
    """Stop on any fault in a sample of the frames that would spoil this recipe's training."""
    findings = checks.check(dataset, _CHECKED_FRAMES).findings
    faults = [str(finding) for finding in findings if recipe.sensor in finding.spoils]
    advice = "`boxwright check` reads all the frames, and --no-check trains as they are."
    require(not faults, "\n".join([f"{dataset.root}: would spoil training.", *faults, advice]))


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
    if isinstance(dataset, FolderDataset) and not dataset.split_file(name).is_file():
        note(f"Holding out the last {len(dataset)} frames. To choose others, {dataset.split_hint}.")
    if not len(dataset):
        note(f"Split {name!r} has no frames, so validation is skipped.")
        return None
    if dataset.folder == training.folder and (both := set(dataset.ids) & set(training.ids)):
        note(f"{len(both)} validation frames are trained on too, so the scores will be too high.")
    return dataset
