"""Choosing the frames that a run trains and validates on."""

import hashlib
from pathlib import Path
from typing import Any

from boxwright import checks
from boxwright.console import note
from boxwright.data import Dataset
from boxwright.data.dataset import with_sensors
from boxwright.engine.recipe import Recipe
from boxwright.errors import require
from boxwright.files import some_checksums
from boxwright.layouts import open_dataset

_CHECKED_FRAMES = 64


def training_split(data: Path, recipe: Recipe[Any]) -> Dataset:
    """The frames of the training split that can be trained on."""
    dataset = open_dataset(data, recipe.data.train_split)
    require(len(dataset), f"{data}: split {dataset.split!r} has no frames")
    return with_sensors(dataset.trainable(), recipe.sensors)


def require_sound(dataset: Dataset, recipe: Recipe[Any]) -> None:
    """Stop on any fault in a sample of the frames that would spoil this recipe's training."""
    findings = checks.check(dataset, _CHECKED_FRAMES).findings
    faults = [str(finding) for finding in findings if set(recipe.sensors) & set(finding.spoils)]
    advice = "`boxwright check` reads all the frames, and --no-check trains as they are."
    require(not faults, "\n".join([f"{dataset.root}: would spoil training.", *faults, advice]))


def frames_digest(dataset: Dataset) -> str:
    """Tells one training set from another by its ids and labels, wherever it is stored."""
    labelled = [(name, dataset.label_record(index)) for index, name in enumerate(dataset.ids)]
    return hashlib.sha256(repr(labelled).encode()).hexdigest()


def scans_digest(dataset: Dataset, recipe: Recipe[Any], fingerprints: list[str]) -> str:
    """Changes with the sensor files, with how they are read, and with the calibration."""
    reading = dataset.scans.format if "lidar" in recipe.sensors else None
    declared = reading and (reading.columns, reading.declared_scale)
    places = [boxes.geometry.round(2).tolist() for boxes in map(dataset.boxes, _some(dataset))]
    wholes = [some_checksums(dataset.ids, dataset.sensor_paths(own)) for own in recipe.sensors]
    parts = fingerprints, *wholes, declared, places
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _some(dataset: Dataset) -> range:
    return range(0, len(dataset), len(dataset) // _CHECKED_FRAMES + 1)


def validation_split(data: Path, recipe: Recipe[Any], training: Dataset) -> Dataset | None:
    """The validation split, or None, with a note, if there is nothing to validate on."""
    name = recipe.data.val_split
    if name == "val" and not training.has_split(name):
        note(
            f"Training on all {len(training)} frames of {training.split!r}, with no validation. "
            f"To hold frames out, {training.split_hint}, keeping each drive on one side: a random "
            "split leaks between neighbouring frames."
        )
        return None
    dataset = open_dataset(data, name)
    for sensor in recipe.sensors:
        dataset = dataset.present(sensor)
    if name == "val" and dataset.chosen_val:
        note(f"Holding out the last {len(dataset)} frames. To choose others, {dataset.split_hint}.")
    if not len(dataset):
        note(f"Split {name!r} has no frames, so validation is skipped.")
        return None
    if dataset.folder == training.folder and (both := set(dataset.ids) & set(training.ids)):
        note(f"{len(both)} validation frames are trained on too, so the scores will be too high.")
    return dataset
