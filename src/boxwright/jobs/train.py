"""Training a recipe, as `boxwright train` does."""

import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from boxwright.detectors import trainer
from boxwright.detectors.centerpoint.auto import chosen_recipe
from boxwright.detectors.fine_tuning import is_model, read_source, tuning_recipe
from boxwright.detectors.model_file import load
from boxwright.detectors.recipes import as_changes
from boxwright.engine.distributed.world import joined
from boxwright.engine.method import Trained
from boxwright.engine.recipe import Recipe
from boxwright.engine.training.run_folder import RunFolder
from boxwright.engine.training.splits import training_split
from boxwright.errors import require
from boxwright.files import as_path
from boxwright.jobs.evaluate import Evaluation, evaluation
from boxwright.layouts import gathered
from boxwright.layouts.results import Results
from boxwright.omissions import Ledger
from boxwright.report.page import report_page

_REPORTED_FRAMES = 50  # of the training split, where there is no validation


def train(
    recipe: str | PathLike[str],
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    from_model: str | PathLike[str] | None = None,
    changes: Mapping[str, Any] | Sequence[str] = (),
    seed: int = 0,
    device: str | torch.device | None = None,
    workers: int | None = None,
    force: bool = False,
    first_stage: str | PathLike[str] | None = None,
    check: bool = True,
) -> Evaluation | None:
    """Train a built-in recipe or a TOML file into the folder `out`, or continue the run there.

    With `from_model`, it starts from that one's weights. A model in place of the recipe gives both.
    `changes` are recipe keys and their values, or texts such as "train.epochs=10". Returns the
    validation scores; or None without a validation split, and in all processes but the first.
    """
    root = as_path(data, "a dataset")
    run = RunFolder(as_path(out, "a run's folder"))
    first = None if first_stage is None else as_path(first_stage, "a model")
    require(isinstance(seed, Integral) and 0 <= seed < 2**63, "seed is a whole number from 0")
    require(workers is None or workers >= 0, "workers is a whole number from 0")
    run.require_unfinished(force)
    name = str(as_path(recipe, "a recipe"))
    require(not (from_model and is_model(name)), f"{name}: is a model, so leave out --from")
    given = name if is_model(name) else from_model
    require(
        not (given and first), "--first-stage is not for fine-tuning: give a recipe, and no --from"
    )
    source = None if given is None else read_source(as_path(given, "a model"), run.path)
    settings = _recipe(name, changes, root, source, second_stage=bool(first))
    figures = None

    def report(results: Results | None) -> None:
        nonlocal figures
        trained_on = 0
        if results is None:
            seen = training_split(root, settings)[:_REPORTED_FRAMES]
            results = gathered(seen, load(run.model, chosen).detect_all(seen))
            results = results.aliased(settings.data.aliases)
            trained_on = len(seen)
        else:
            scores = results.scores()
            figures = evaluation(results, scores)
            figures.text = scores[0].text()
        run.report_output(force).write([report_page(results.dataset, results, trained_on)])

    with (
        _interruptible(),
        torch.inference_mode(False),
        torch.enable_grad(),
        joined(None if device is None else str(device)) as (world, chosen),
    ):
        trainer.train(
            settings,
            root,
            run.path,
            seed=int(seed),
            device=chosen,
            workers=workers,
            force=force,
            first_stage=first,
            source=source,
            checked=check,
            world=world,
            report=report,
        )
    return figures


def _recipe(
    name: str,
    changes: Mapping[str, Any] | Sequence[str],
    data: Path,
    source: Trained[Any] | None,
    second_stage: bool,
) -> Recipe[Any]:
    if isinstance(changes, Mapping):
        changes = as_changes(changes)
    require(
        isinstance(changes, list | tuple) and all(isinstance(text, str) for text in changes),
        'changes is a mapping, such as {"train.epochs": 10}, or a list of texts for --set',
    )
    with Ledger():  # training counts the same again
        if source:
            return tuning_recipe(name, changes, data, source)
        recipe = chosen_recipe(name, changes, data)
        if not second_stage:
            return recipe
        require(recipe.kind == "centerpoint", "--first-stage is only for centerpoint")
        return chosen_recipe(name, [*changes, "model.second_stage.enabled=true"], data)


@contextmanager
def _interruptible() -> Iterator[None]:
    """The loop saves and exits on Ctrl+C. A notebook or a caller must live on."""
    try:
        yield
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise
