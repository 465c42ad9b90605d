"""The training loop, with its figures, checkpoints and validation."""

import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from boxwright.console import note, progress
from boxwright.data import Dataset
from boxwright.engine import devices
from boxwright.engine.distributed.world import World
from boxwright.engine.header import Header
from boxwright.engine.inference.detector import Detector, RunOptions
from boxwright.engine.inference.sharing import detect_shared
from boxwright.engine.method import Method
from boxwright.engine.model_file import write_model
from boxwright.engine.training import checkpoints
from boxwright.engine.training.batches import Batches, Tensors
from boxwright.engine.training.board import Board
from boxwright.engine.training.forecast import Forecast
from boxwright.engine.training.run_folder import RunFolder
from boxwright.engine.training.signals import deferred_stops
from boxwright.engine.training.step import TrainStep
from boxwright.errors import require
from boxwright.layouts import gathered, score
from boxwright.layouts.results import Results

_LOG_EVERY = 20  # steps; the host waits for the device only this often
_MAX_STREAK = 20  # non-finite steps in a row
_LEAST_INTERVAL = 2  # seconds between checkpoints
_NOT_YET, _AT_EPOCH, _NOW = range(3)  # when the next is due


@dataclass
class Loop:
    run: RunFolder
    header: Header
    batches: Batches
    validation: Dataset | None
    method: Method[Any, Any]
    model: nn.Module
    step: TrainStep
    device: torch.device
    world: World
    _figures: list[Tensor] = field(default_factory=list)  # of the steps that are not logged yet

    def __post_init__(self) -> None:
        self._board = Board(self.run.logs)
        self._done = int(self.step.state["steps"])
        self._forecast = Forecast(self._done, len(self.batches))
        self._advance = self.step.replayed(self.device)
        self._sides: list[int] = []  # of the last batch's tensors
        self._began = self._saved = self._reported = time.monotonic()

    def rehearse_validation(self) -> None:
        """Check every validation file and score one frame now, so that neither fails hours in."""
        if dataset := self.validation:
            detector = self._detector()
            first = dataset.subset([0])
            for index in progress(range(len(dataset)), "Checking validation files"):
                dataset.boxes(index)
                detector.check(dataset, index)
            score(first, detector.detect_all(first))

    def fit(self, workers: int) -> Results | None:
        if devices.is_gpu(self.device) and self._advance.why_eager:
            note(f"Training without CUDA graphs, since {self._advance.why_eager}.")
        total = len(self.batches)
        loaded = self.batches.stream(self._done, workers, pin=self.device.type == "cuda")
        stream = progress(loaded, "Training", total, self._done)
        self._began = self._saved = self._reported = time.monotonic()
        try:
            while self._until_validation(stream) < total:
                self._validate()
        finally:
            stream.close()
            loaded.close()
        self._advance.release()
        if skipped := int(self.step.state["skipped"]):
            note(f"Skipped {skipped} of {total} steps, whose loss or gradient was not finite.")
        if self.world.is_main:
            self.run.previous.unlink(missing_ok=True)
            write_model(self.run.model, self.header, self.model)
        return self._validate()

    def _until_validation(self, stream: Iterator[Tensors]) -> int:
        """Take steps, save, and return the run's count of them."""
        epochs_after, config = self.batches.epochs_after, self.header.recipe.train
        with deferred_stops() as asked, devices.own_generator(self.device) as generator:
            for own in stream:
                # All must save at one step, and on GPUs capture and replay like graphs together.
                stop, due, *sides = self.world.all_reduce_max(
                    [max(asked, default=0), self._due(), *(n for t in own for n in t.shape)]
                )
                self._take(self._padded(own, sides), generator)
                epoch, before = epochs_after(self._done), epochs_after(self._done - 1)
                every, last = config.validate_every, self._done == len(self.batches)
                pause = last or (every and epoch // every > before // every)
                if stop:
                    saved = self._save()
                    advice = " The same command continues the run." if saved else ""
                    note(f"Stopped by {signal.Signals(stop).name} after step {self._done}.{advice}")
                    raise SystemExit(128 + stop)
                if pause or due == _NOW or (due == _AT_EPOCH and epoch > before):
                    self._save()
                if pause:
                    break
        return self._done

    def _padded(self, batch: Tensors, sides: list[int]) -> Tensors:
        """On a GPU, to the largest shapes so far, so that one graph serves until they grow."""
        if devices.is_gpu(self.device):
            sides = self._sides = list(map(max, sides, self._sides or sides))
        moved = tuple(tensor.to(self.device, non_blocking=True) for tensor in batch)
        return self.batches.padded(moved, sides)

    def _take(self, batch: Tensors, generator: torch.Generator) -> None:
        done = self._done + 1
        total = len(self.batches)
        config = self.header.recipe.train
        objective = self.step.objective
        mode = objective.mode()
        objective.advance(config, done / total)
        if objective.mode() != mode and self._figures:  # the next ones may have other names
            self._log()
        # Dropout and noise, like the batches, depend only on the seed, the step and the process.
        offset = 2_654_435_761 * self.world.rank
        generator.manual_seed((self.header.seed + (done << 20) + done + offset) % 2**63)
        self._figures.extend(self._advance(*batch))
        self._done = done
        if self._forecast.step(done, time.monotonic()):
            note(f"The other {total - done:,} steps will take about {self._forecast.rest(done)}.")
        if done % _LOG_EVERY == 0 or done == total:
            loss = self._log()
            now = time.monotonic()
            if now - self._reported > _interval(now - self._began, 10) or done == total:
                epoch = self.batches.epochs_after(done)
                self._reported = now
                rest = self._forecast.rest(done)
                line = f"epoch {epoch}/{config.epochs}, step {done}/{total}, loss {loss:.3f}"
                note(f"{line}, about {rest} left" if rest else line)

    def _due(self) -> int:
        now = time.monotonic()
        waited = now - self._saved
        if waited > _interval(now - self._began, _LEAST_INTERVAL):
            return _NOW
        return _AT_EPOCH if waited > 10 else _NOT_YET

    def _save(self) -> bool:
        state = self.step.whole_state()
        saved = self.world.broadcast(
            lambda: checkpoints.save(self.run, self.header, self.model, state)
        )
        self._saved = time.monotonic()
        return saved

    def _log(self) -> float:
        """Record the recent steps' means and return the loss. Stops a run that has diverged."""
        means = torch.stack(self._figures).nanmean(0).tolist()
        state = self.step.state
        self._figures.clear()
        if self.world.is_main:
            figures = dict(zip(self.step.figure_names, means, strict=True))
            self._board.add("train", figures | {"skipped_steps": int(state["skipped"])}, self._done)
        streak = int(state["streak"])
        require(
            streak < min(_MAX_STREAK, max(1, len(self.batches) // 2)),
            f"stopped at step {self._done}: the loss or gradient was not finite {streak} times in "
            "a row. Lower train.learning_rate, or look for extreme values in the data.",
        )
        return means[0]

    def _validate(self) -> Results | None:
        if not self.validation:
            return None
        self._advance.release()  # validation's own graphs would come on top
        found = detect_shared(self._detector(), self.validation, self.world)
        if not self.world.is_main:
            return None
        results = gathered(self.validation, found).aliased(self.header.recipe.data.aliases)
        scores = results.scores()[0]
        self._board.add("val", scores.scalars(), self._done)
        headline = (f"{name} {value:.3g}" for name, value in scores.headline().items())
        note(f"validation at step {self._done}: {', '.join(headline)}")
        return results

    def _detector(self) -> Detector:
        precision = self.header.recipe.train.precision
        options = RunOptions(self.device, precision, intensity_scale=self.header.intensity_scale)
        return self.method.detector(self.model, options)


def _interval(elapsed: float, least: float) -> float:
    """Seconds between checkpoints or reports: a twentieth of the time so far, up to 10 minutes."""
    return min(max(elapsed / 20, least), 600)
