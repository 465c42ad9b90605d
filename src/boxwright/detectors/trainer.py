"""From a recipe and a dataset to a model file: what is settled before the first step."""

import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch

from boxwright.console import note, usable_cores
from boxwright.data import Dataset
from boxwright.engine.training import checkpoints
from boxwright.engine.training.checkpoints import State
from boxwright.engine.training.coverage import count_labels, count_points
from boxwright.engine.devices import describe, pick_device, pick_dtype
from boxwright.detectors.centerpoint.first_stage import read_first_stage
from boxwright.engine.header import FORMAT, Header
from boxwright.engine.training.loop import Loop
from boxwright.engine.memory import explaining_memory, explaining_shared_memory, training_advice
from boxwright.engine.methods import batches_for, empty_model, objective_for, starting_model
from boxwright.engine.recipe import Recipe
from boxwright.engine.training.run_folder import RunFolder
from boxwright.engine.training.splits import (
    frames_digest,
    require_sound,
    scans_digest,
    training_split,
    validation_split,
)
from boxwright.engine.training.step import TrainStep
from boxwright.engine.distributed.world import ALONE, World
from boxwright.errors import require
from boxwright.metrics import Results
from boxwright.omissions import Ledger, accounted


def train(
    recipe: Recipe,
    data: Path,
    out: Path,
    *,
    seed: int = 0,
    device: str | None = None,
    workers: int | None = None,
    force: bool = False,
    first_stage: Path | None = None,
    checked: bool = True,
    world: World = ALONE,
    report: Callable[[Results | None], None] = lambda _: None,
) -> Results | None:
    """Train into the folder `out`, continuing the run there if it was interrupted.

    With `first_stage`, a finished CenterPoint, only the recipe's second stage is trained.
    Unless `checked` is off, a fault in a sample of the data stops the run before it starts.
    In the first process, returns the final validation results, if there is a validation split.
    `report` gets them before the run counts as finished.
    """
    run, target = RunFolder(out), pick_device(device)
    dtype = pick_dtype(recipe.train.precision, target)
    run.require_unfinished(force)
    if world.is_main:
        run.require_own_files(recipe, force)
    with accounted(strict=checked):
        dataset = training_split(data, recipe)
        count_labels(dataset, recipe)
        if checked and world.is_main:
            require_sound(dataset, recipe)
        count_points(dataset, recipe)
        validation = validation_split(data, recipe, dataset)
        fields = recipe.data.fields_of(dataset) if recipe.sensor == "lidar" else ()
        given, start = read_first_stage(first_stage, recipe, fields)
        header = _header(recipe, dataset, validation, fields, seed, start, world)
    changed = header.differences(world.broadcast(lambda: header))
    require(not changed, f"process {world.rank} differs from the first in its {changed}")

    with (
        run.claimed() if world.is_main else nullcontext(),
        explaining_memory(target, training_advice(recipe.train)),
        explaining_shared_memory(),
        Ledger(),  # what the steps leave out has been counted above
    ):
        weights, state = world.broadcast(lambda: _start(run, header, dataset, given, force))
        with torch.random.fork_rng(devices=[]):
            model = empty_model(recipe, fields)
            model.load_state_dict(weights)
        batches = batches_for(recipe, dataset, seed, target, world)
        objective = objective_for(model.to(target), recipe, dtype)
        step = TrainStep(objective, recipe.train, len(batches), world)
        step.load(state)
        del weights, state
        loop = Loop(run, header, batches, validation, model, step, target, world)
        if world.is_main:
            loop.rehearse_validation()
            run.write_recipe(recipe)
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
    recipe: Recipe,
    dataset: Dataset,
    validation: Dataset | None,
    fields: tuple[str, ...],
    seed: int,
    first_stage: str,
    world: World,
) -> Header:
    fingerprints, held_out = dataset.fingerprints(recipe.sensor), {}
    if validation and validation.split == "val" and validation.chosen_val:
        held_out = dict(zip(validation.ids, validation.fingerprints(recipe.sensor), strict=True))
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
    )


def _start(
    run: RunFolder, header: Header, dataset: Dataset, given: State, force: bool
) -> tuple[State, State]:
    """The model's weights and the step's state, from a checkpoint or for a fresh run."""
    with torch.random.fork_rng(devices=[]):
        if found := checkpoints.find(run, header, force):
            return found[0].state_dict(), found[1]
        torch.default_generator.manual_seed(header.seed)
        return starting_model(header.recipe, dataset, header.seed).state_dict() | given, {}


def _loaders() -> int:
    cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(0, min(12, cores - 1))
