"""From a recipe and a dataset to a model file: what is settled before the first step."""

import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch

from boxwright.console import note, usable_cores
from boxwright.data import Dataset
from boxwright.data.ground import ground_of
from boxwright.detectors.fine_tuning import inheriting, teachers
from boxwright.detectors.kinds import method_for
from boxwright.detectors.model_file import read_model
from boxwright.detectors.recipes import load_recipe
from boxwright.engine.devices import describe, pick_device, pick_dtype
from boxwright.engine.distributed.world import ALONE, World
from boxwright.engine.header import FORMAT, Header, as_continued
from boxwright.engine.memory import explaining_memory, explaining_shared_memory, training_advice
from boxwright.engine.method import Method, Trained
from boxwright.engine.model_file import State
from boxwright.engine.recipe import Recipe
from boxwright.engine.training import checkpoints
from boxwright.engine.training.coverage import count_labels, count_points
from boxwright.engine.training.loop import Loop
from boxwright.engine.training.remembering import model_labels
from boxwright.engine.training.run_folder import RunFolder
from boxwright.engine.training.splits import (
    frames_digest,
    require_sound,
    scans_digest,
    training_split,
    validation_split,
)
from boxwright.engine.training.step import TrainStep
from boxwright.errors import InputError, require
from boxwright.files import checksum
from boxwright.layouts.results import Results
from boxwright.omissions import Ledger, accounted
from boxwright.outputs import Output
from boxwright.plugins import package_of


def train(
    recipe: Recipe[Any],
    data: Path,
    out: Path,
    *,
    seed: int = 0,
    device: str | None = None,
    workers: int | None = None,
    force: bool = False,
    first_stage: Path | None = None,
    source: Trained[Any] | None = None,
    checked: bool = True,
    world: World = ALONE,
    report: Callable[[Results | None], None] = lambda _: None,
) -> Results | None:
    """Train into the folder `out`, continuing the run there if it was interrupted.

    With `first_stage`, a finished CenterPoint, only the recipe's second stage is trained.
    With a `source`, the run starts from its weights.
    Unless `checked` is off, a fault in a sample of the data stops the run before it starts.
    In the first process, returns the final validation results, if there is a validation split.
    `report` gets them before the run counts as finished.
    """
    run = RunFolder(out)
    target = pick_device(device)
    dtype = pick_dtype(recipe.train.precision, target)
    run.require_unfinished(force)
    if world.is_main:
        _require_own_files(run, recipe, force)
    with accounted(strict=checked):
        dataset = training_split(data, recipe)
        unlabelled = count_labels(dataset, recipe, source.header.classes if source else ())
        if checked and world.is_main:
            require_sound(dataset, recipe)
        count_points(dataset, recipe)
        validation = validation_split(data, recipe, dataset)
        fields = recipe.data.fields_of(dataset) if "lidar" in recipe.sensors else ()
        method = method_for(recipe, fields)
        given, start = method.given_weights(first_stage)
        header = _header(recipe, dataset, validation, fields, seed, start, world)
        header = _with_source(header, source) if source else header
    changed = header.differences(world.broadcast(lambda: header))
    require(not changed, f"process {world.rank} differs from the first in its {changed}")

    with (
        run.claimed() if world.is_main else nullcontext(),
        explaining_memory(target, training_advice(recipe.train)),
        explaining_shared_memory(),
        Ledger(),  # what the steps leave out has been counted above
    ):
        begin = partial(_start, run, method, header, dataset, given, source, force)
        weights, state = world.broadcast(begin)
        with torch.random.fork_rng(devices=[]):
            model = method.build()
            model.load_state_dict(weights)
        batches = method.batches(dataset, seed, world, target)
        if source and unlabelled:
            able = teachers(method, source, header, dataset, target)
            batches.model_labelled = world.broadcast(
                lambda: model_labels(able, dataset, unlabelled)
            )
        objective = method.objective(model.to(target), dtype)
        step = TrainStep(objective, recipe.train, len(batches), world)
        step.load(state)
        del weights, state
        loop = Loop(run, header, batches, validation, method, model, step, target, world)
        if world.is_main:
            loop.rehearse_validation()
            _write_recipe(run, recipe)
        if workers is None:
            # On a CPU the step wants every core, and loading is a small part of it.
            workers = _loaders() if target.type == "cuda" else 0
        note(f"Training on {describe(target, recipe.train.precision, chosen=device is not None)}.")
        results = loop.fit(workers)
        if world.is_main:
            report(results)
            run.checkpoint.unlink(missing_ok=True)
        return results


def _header(
    recipe: Recipe[Any],
    dataset: Dataset,
    validation: Dataset | None,
    fields: tuple[str, ...],
    seed: int,
    first_stage: str,
    world: World,
) -> Header:
    fingerprints = dataset.fingerprints(recipe.sensors[0])
    packages = {package_of(part, name) for part, name in recipe.model.parts.items()}
    ground = ground_of(dataset) if recipe.sensors == ("lidar",) else None
    held_out = {}
    if validation and validation.split == "val" and validation.chosen_val:
        held_out = dict(
            zip(validation.ids, validation.fingerprints(recipe.sensors[0]), strict=True)
        )
    return Header(
        format=FORMAT,
        recipe=recipe,
        classes=recipe.model.classes,
        point_fields=fields,
        seed=seed,
        frames=frames_digest(dataset),
        first_stage=first_stage,
        intensity_scale=dataset.scans.format.intensity_scale if "intensity" in fields else 0.0,
        total_batch=recipe.train.process_batch * world.size,
        scans=scans_digest(dataset, recipe, fingerprints),
        trained_on=tuple(sorted(set(fingerprints) - {""})),
        held_out=held_out,
        ground=tuple(round(value, 4) for value in ground or ()),
        packages=tuple(sorted(packages - {""})),
    )


def _with_source(header: Header, source: Trained[Any]) -> Header:
    """The frames that the source was trained on count as trained on."""
    seen = tuple(sorted({*(header.trained_on or ()), *(source.header.trained_on or ())}))
    return msgspec.structs.replace(
        header, trained_on=seen, starting_model=f"{checksum(source.path):08x}"
    )


def _start(
    run: RunFolder,
    method: Method[Any, Any],
    header: Header,
    dataset: Dataset,
    given: State,
    source: Trained[Any] | None,
    force: bool,
) -> tuple[State, State]:
    """The model's weights and the step's state, from a checkpoint or for a fresh run."""
    with torch.random.fork_rng(devices=[]):
        if found := checkpoints.find(run, header, force, read_model):
            return found[0].state_dict(), found[1]
        torch.default_generator.manual_seed(header.seed)
        if source:
            return inheriting(method, source, dataset, header.seed).state_dict(), {}
        return method.start(dataset, header.seed).state_dict() | given, {}


def _require_own_files(run: RunFolder, recipe: Recipe[Any], force: bool) -> None:
    """That the report and the recipe will take the place of no file of the user's."""
    run.report_output(force)
    held = _held_recipe(run)
    continues = held and run.unfinished and as_continued(held) == as_continued(recipe)
    if held != recipe and not continues:
        Output.of(run.recipe, "train", "recipe", force)


def _write_recipe(run: RunFolder, recipe: Recipe[Any]) -> None:
    """A file that says the same may be the one that was given, with the user's comments."""
    if _held_recipe(run) != recipe:
        Output.of(run.recipe, "train", "recipe", force=True).write([recipe.toml()])


def _held_recipe(run: RunFolder) -> Recipe[Any] | None:
    with suppress(InputError):
        return load_recipe(run.recipe)
    return None


def _loaders() -> int:
    cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(0, min(12, cores - 1))
