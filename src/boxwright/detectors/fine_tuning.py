"""Starting a run from a trained model: its recipe, its schedule, and what carries over."""

import math
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import nn

from boxwright.console import note
from boxwright.data import Dataset
from boxwright.data.listing import class_names
from boxwright.detectors.centerpoint.auto import chosen_recipe
from boxwright.detectors.kinds import method_for
from boxwright.detectors.model_file import detector_for, model_path, read_model
from boxwright.detectors.recipes import (
    as_changes,
    built_in_recipes,
    changed_recipe,
    changed_tree,
    written_tree,
)
from boxwright.engine.header import Header
from boxwright.engine.inference.detector import Detector
from boxwright.engine.inference.runtimes import ENGINE_SUFFIXES
from boxwright.engine.inheritance import places_of, take_over
from boxwright.engine.method import Method, Trained
from boxwright.engine.recipe import Recipe
from boxwright.engine.training.run_folder import RunFolder
from boxwright.engine.training.splits import training_split
from boxwright.errors import require
from boxwright.geometry.boxes import class_key
from boxwright.layouts import open_dataset

_EXPORTED = ".onnx", *ENGINE_SUFFIXES
_LEAST_KEPT = 0.2  # of the parameters
_SLOWER = 3  # than the recipe's rate


def is_model(name: str) -> bool:
    """Whether what was given as a recipe is a model file or a run's folder."""
    path = Path(name)
    is_weights = path.suffix.lower() in (".safetensors", ".pth", ".pt", *_EXPORTED)
    return name not in built_in_recipes() and (is_weights or path.is_dir())


def read_source(given: Path, out: Path) -> Trained[Any]:
    path, run = model_path(given), RunFolder(given)
    require(
        path.exists() or not run.unfinished,
        f"{given}: holds an unfinished run. Finish it, or give {run.checkpoint}.",
    )
    require(
        path.suffix not in _EXPORTED,
        f"{path}: an exported model cannot be trained. Give the file that it was exported from.",
    )
    require(
        path.resolve().parent != out.resolve(),
        f"{path}: lies in the run's own folder, where it would be replaced. Use another --out.",
    )
    return Trained(path, *read_model(path)[:2])


def tuning_recipe(
    name: str, changes: Sequence[str], data: Path, source: Trained[Any]
) -> Recipe[Any]:
    """The named recipe or the source's own, with a schedule for fine-tuning on this data.

    What `changes` or a recipe file of the user's says is left as it is.
    """
    theirs, stated = source.header.recipe, changed_tree(changes).get("train", {})
    if is_model(name):
        recipe = theirs
        chosen = _for_dataset(source, changes, data)
    else:
        has_pillars = theirs.kind == "centerpoint" and theirs.model.encoder == "pillars"
        recipe, chosen = (
            chosen_recipe(name, changes, data, theirs.model if has_pillars else None),
            {},
        )
        require(
            recipe.kind == theirs.kind,
            f"{source.path}: is {theirs.kind}, but the recipe {name} is {recipe.kind}",
        )
        if name not in built_in_recipes():
            stated = written_tree(name).get("train", {}) | stated
    given = changed_recipe(recipe, [*as_changes(chosen), *changes], name)
    is_slowed = is_model(name) and bool(source.header.starting_model)
    schedule = _schedule(given, len(training_split(data, given)), stated, is_slowed)
    chosen |= {f"train.{key}": value for key, value in schedule.items()}
    tuned = changed_recipe(recipe, [*as_changes(chosen), *changes], name)
    values = {key: attrgetter(key)(tuned) for key in chosen}
    if lines := as_changes({k: v for k, v in values.items() if v != attrgetter(k)(recipe)}):
        note("\n  ".join(["Chosen for fine-tuning:", *lines]))
    return tuned


def _for_dataset(source: Trained[Any], changes: Sequence[str], data: Path) -> dict[str, Any]:
    """The source's splits were those of its own dataset, and this one may have further classes."""
    fields = [change for change in changes if change.strip().startswith("data.point_fields")]
    recipe = changed_recipe(source.header.recipe, fields, source.path)
    reading = changed_tree(changes).get("data", {})
    require(isinstance(reading, dict), "--set data: is a section, not a value")
    dataset = open_dataset(data, reading.get("train_split", "train"))
    require(len(dataset), f"{data}: split {dataset.split!r} has no frames")
    dataset = dataset.trainable()
    found = class_names(
        [boxes[boxes.learnable] for boxes in map(dataset.boxes, range(len(dataset)))]
    )
    aliases = reading.get("aliases", ())
    known = *recipe.model.classes, *recipe.data.aliases, *aliases, *dataset.background_classes
    new = [name for name, place in zip(found, places_of(found, known), strict=True) if place < 0]
    chosen = {"data.train_split": "train", "data.val_split": "val"}
    chosen |= _for_classes(recipe, changed_tree(changes).get("model"))
    return chosen | method_for(recipe, source.header.point_fields).changes_for(source, dataset, new)


def _for_classes(recipe: Recipe[Any], stated: Any) -> dict[str, Any]:
    """Where `--set` states the classes, the keys that name classes follow them."""
    given = stated.get("groups", [stated.get("classes")]) if isinstance(stated, dict) else None
    if not (isinstance(given, list) and all(isinstance(group, list) for group in given)):
        return {}
    own = {class_key(str(name)): name for group in given for name in group}
    paste, aliases = recipe.augment.paste.items(), recipe.data.aliases.items()
    return {
        "augment.paste": {own[class_key(k)]: count for k, count in paste if class_key(k) in own},
        "data.aliases": {k: own[class_key(name)] for k, name in aliases if class_key(name) in own},
    }


def teachers(
    method: Method[Any, Any],
    source: Trained[Any],
    header: Header,
    dataset: Dataset,
    device: torch.device,
) -> Iterator[Detector]:
    """The source, and for data that it cannot read, the same weights arranged for that."""
    yield detector_for(source.model, source.header, device)
    with torch.random.fork_rng(devices=[]):
        model, weights = method.start_from(source, dataset, header.seed)
    if take_over(model, weights)[0] == 1:
        yield detector_for(model, header, device)


def _schedule(
    recipe: Recipe[Any], frames: int, stated: Mapping[str, Any], is_slowed: bool
) -> dict[str, Any]:
    """20 frames are met 50 times each, and more frames less often, by the square root."""
    train = recipe.train
    epochs = train.epochs if "epochs" in stated else max(5, round(50 * math.sqrt(20 / frames)))
    batch = (
        train.batch_size if "batch_size" in stated else min(train.batch_size, max(2, frames // 8))
    )
    chosen: dict[str, Any] = {"epochs": epochs, "batch_size": batch}
    if not is_slowed:
        chosen["learning_rate"] = float(f"{train.learning_rate / _SLOWER:.3g}")
    if train.schedule == "cosine":
        chosen["warmup_steps"] = min(train.warmup_steps, epochs * frames // batch // 10)
    return {key: value for key, value in chosen.items() if key not in stated}


def inheriting(
    method: Method[Any, Any], source: Trained[Any], dataset: Dataset, seed: int
) -> nn.Module:
    """The model before its first step. A note says what it has from the source."""
    model, weights = method.start_from(source, dataset, seed)
    share, fresh = take_over(model, weights)
    require(
        share >= _LEAST_KEPT,
        f"{source.path}: only {share:.0%} of the recipe's weights fit it, since its layers differ. "
        "Give the model in place of the recipe, to go on with its own.",
    )
    percent = math.floor(1000 * share) / 10
    lines = [f"Starting from {source.path}, which gives {percent:g}% of the weights."]
    lines += [f"Layers that are new in whole or in part: {', '.join(fresh)}"] * bool(fresh)
    for what, own, theirs in (
        ("Classes", method.config.classes, source.header.classes),
        ("Point fields", method.point_fields, source.header.point_fields),
    ):
        new, dropped = _missing(own, theirs), _missing(theirs, own)
        kinds = {"kept": _missing(own, new), "new": new, "dropped": dropped}
        lines += [f"{what} {kind}: {', '.join(names)}" for kind, names in kinds.items() if names]
    note("\n  ".join(lines))
    return model


def _missing(names: Sequence[str], among: Sequence[str]) -> list[str]:
    return [name for name, place in zip(names, places_of(names, among), strict=True) if place < 0]
