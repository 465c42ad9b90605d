"""The training loop: from a recipe and a dataset to a model file."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from boxwright.console import note, progress
from boxwright.data import Dataset
from boxwright.data.intensity import intensity_scale
from boxwright.engine.batches import Batches
from boxwright.engine.detector import Detector
from boxwright.engine.devices import own_generator, pick_device, pick_dtype
from boxwright.engine.first_stage import read_first_stage
from boxwright.engine.header import FORMAT, Header
from boxwright.engine.methods import Model, batches_for, detector_for, objective_for, starting_model
from boxwright.engine.model_file import read_model, write_model
from boxwright.engine.recipe import Recipe
from boxwright.engine.replay import replayed
from boxwright.engine.run_folder import RunFolder
from boxwright.engine.splits import frames_digest, require_sound, training_split, validation_split
from boxwright.engine.step import TrainStep
from boxwright.errors import InputError, require
from boxwright.metrics import Results, gathered, score

_LOG_EVERY = 20  # steps; the host waits for the device only this often
_MAX_STREAK = 20  # non-finite steps in a row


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
) -> Results | None:
    """Train into the folder `out`, continuing the run there if it was interrupted.

    With `first_stage`, a finished CenterPoint, only the recipe's second stage is trained.
    Unless `checked` is off, a fault in a sample of the data stops the run before it starts.
    Returns the final validation results, if the dataset has a validation split.
    """
    run, target = RunFolder(out), pick_device(device)
    run.require_unfinished(force)
    dataset = training_split(data, recipe)
    if checked:
        require_sound(dataset, recipe)
    validation = validation_split(data, recipe, dataset)
    digest = frames_digest(dataset)
    fields = dataset.point_fields if recipe.sensor == "lidar" else ()
    weights, start = read_first_stage(first_stage, recipe, fields)
    scale = intensity_scale(dataset) if fields else 0.0
    header = Header(FORMAT, recipe, recipe.model.classes, fields, seed, digest, start, scale)

    with run.claimed():
        model, state = _resume(run, header, force) or (_fresh_model(header, dataset, weights), {})
        batches = batches_for(recipe, dataset, seed, target)
        dtype = pick_dtype(recipe.train.precision, target)
        step = TrainStep(objective_for(model.to(target), recipe, dtype), recipe.train, len(batches))
        for name, value in state.items():
            step.state[name].copy_(value)
        trainer = _Trainer(run, header, batches, validation, model, step, target)
        trainer.rehearse_validation()
        run.recipe.write_text(recipe.toml(), encoding="utf-8")
        if workers is None:
            # On a CPU the step wants every core, and loading is a small part of it.
            workers = min(12, torch.get_num_threads() - 1) if target.type == "cuda" else 0
        return trainer.fit(workers)


def _fresh_model(header: Header, dataset: Dataset, weights: dict[str, Tensor]) -> Model:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(header.seed)
        model = starting_model(header.recipe, dataset, header.seed)
    model.load_state_dict(weights, strict=False)
    return model


def _resume(run: RunFolder, header: Header, force: bool) -> tuple[Model, dict[str, Tensor]] | None:
    """The model and the optimiser's state, if the folder holds this same run unfinished."""
    if not run.checkpoint.exists():
        return None
    try:
        saved, model, state = read_model(run.checkpoint)
        fields = (
            name for name in header.__struct_fields__ if name not in ("format", "intensity_scale")
        )
        changed = [n.replace("_", " ") for n in fields if getattr(saved, n) != getattr(header, n)]
        require(
            not changed,
            f"{run.path}: holds an unfinished run that differs in its {' and '.join(changed)}",
        )
    except InputError as error:
        require(force, f"{error}. Use another --out, or --force to start again.")
        return None
    note(f"Continuing {run.path} from step {state['steps']}.")
    return model, state


class _Trainer:
    def __init__(
        self,
        run: RunFolder,
        header: Header,
        batches: Batches,
        validation: Dataset | None,
        model: Model,
        step: TrainStep,
        device: torch.device,
    ) -> None:
        self.run, self.header, self.batches, self.model = run, header, batches, model
        self.validation, self.step, self.device = validation, step, device

    def rehearse_validation(self) -> None:
        """Check every validation file and score one frame now, so that neither fails hours in."""
        if dataset := self.validation:
            detector, first = self._detector(), dataset.subset([0])
            for index in progress(range(len(dataset)), "Checking validation files"):
                dataset.boxes(index)
                detector.check(dataset, index)
            score(first, detector.detect_all(first))

    def fit(self, workers: int) -> Results | None:
        batches, config = self.batches, self.header.recipe.train
        start, total = int(self.step.state["steps"]), len(batches)
        advance = replayed(self.step, self.device)
        stream = batches.stream(start, workers, pin=self.device.type == "cuda")
        began = saved = reported = time.monotonic()
        figures: list[Tensor] = []
        with (
            SummaryWriter(str(self.run.logs), purge_step=start + 1) as board,
            own_generator(self.device) as generator,
        ):
            for done, batch in enumerate(progress(stream, "Training", total, start), start + 1):
                if self.step.objective.advance(config, done / total):
                    if figures:  # the next ones may have other names
                        self._log(board, figures, done - 1)
                        figures.clear()
                    advance = replayed(self.step, self.device)  # the old graphs no longer apply
                # Dropout and noise, like the batches, depend only on the seed and the step.
                generator.manual_seed((self.header.seed + (done << 20) + done) % 2**63)
                figures.extend(advance(*batch))
                epoch, now = batches.epochs_after(done), time.monotonic()
                if done % _LOG_EVERY == 0 or done == total:
                    loss = self._log(board, figures, done)
                    figures.clear()
                    if now - reported > _interval(now - began, 10) or done == total:
                        note(f"epoch {epoch}/{config.epochs}, step {done}/{total}, loss {loss:.3f}")
                        reported = now
                if now - saved > _interval(now - began, 2) and done < total:
                    write_model(self.run.checkpoint, self.header, self.model, self.step.state)
                    saved = time.monotonic()
                every, before = config.validate_every, batches.epochs_after(done - 1)
                if every and epoch // every > before // every and epoch < config.epochs:
                    self._validate(board, done)
            if skipped := int(self.step.state["skipped"]):
                note(f"Skipped {skipped} of {total} steps, whose loss or gradient was not finite.")
            write_model(self.run.model, self.header, self.model)
            self.run.checkpoint.unlink(missing_ok=True)
            return self._validate(board, total)

    def _log(self, board: SummaryWriter, figures: Sequence[Tensor], done: int) -> float:
        """Record the recent steps' means and return the loss. Stops a run that has diverged."""
        means = torch.stack(list(figures)).nanmean(0).tolist()
        for name, value in zip(self.step.figure_names, means, strict=True):
            board.add_scalar(f"train/{name}", value, done)
        board.add_scalar("train/skipped_steps", int(self.step.state["skipped"]), done)
        streak = int(self.step.state["streak"])
        require(
            streak < min(_MAX_STREAK, max(1, len(self.batches) // 2)),
            f"stopped at step {done}: the loss or gradient was not finite {streak} times in a row. "
            "Lower train.learning_rate, or look for extreme values in the data.",
        )
        return means[0]

    def _validate(self, board: SummaryWriter, done: int) -> Results | None:
        if not self.validation:
            return None
        results = gathered(self.validation, self._detector().detect_all(self.validation))
        scores = results.scores()[0]
        for name, value in scores.scalars().items():
            board.add_scalar(f"val/{name}", value, done)
        headline = (f"{name} {value:.3g}" for name, value in scores.headline().items())
        note(f"validation at step {done}: {', '.join(headline)}")
        return results

    def _detector(self) -> Detector:
        return detector_for(
            self.model, self.header, self.device, self.header.recipe.train.precision
        )


def _interval(elapsed: float, least: float) -> float:
    """Seconds between checkpoints or reports: a twentieth of the time so far, up to 10 minutes."""
    return min(max(elapsed / 20, least), 600)
