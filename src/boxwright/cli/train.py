from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxwright.cli.launch import spread_over
from boxwright.cli.options import Changes, Data, Device, Devices, Force, Seed
from boxwright.cli.recipes import chosen_recipe
from boxwright.errors import require
from boxwright.omissions import Ledger

_REPORTED_FRAMES = 50  # of the training split, where there is no validation


def train(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A built-in name or a TOML file.")],
    data: Data,
    out: Annotated[Path, Option(help="The run's folder.")],
    changes: Changes = None,
    seed: Seed = 0,
    device: Device = None,
    devices: Devices = 1,
    workers: Annotated[
        int | None, Option(min=0, help="Loader processes. Default: up to 12 on a GPU, else 0.")
    ] = None,
    force: Force = False,
    first_stage: Annotated[
        Path | None, Option(help="A finished CenterPoint. Train a second stage on it.")
    ] = None,
    check: Annotated[bool, Option(help="Stop if a sample of the data has a fault.")] = True,
) -> None:
    """Train a model. The same command continues an interrupted run."""
    from boxwright.engine.training.run_folder import RunFolder

    run, changes = RunFolder(out), list(changes or ())
    run.require_unfinished(force)  # before the second that importing PyTorch takes
    spread_over(devices)
    with Ledger():  # training counts the same again
        settings = chosen_recipe(recipe, changes, data)
        if first_stage:
            require(settings.kind == "centerpoint", "--first-stage is only for centerpoint")
            settings = chosen_recipe(recipe, [*changes, "model.second_stage.enabled=true"], data)

    from boxwright.detectors import trainer
    from boxwright.detectors.model_file import load
    from boxwright.engine.training.splits import training_split
    from boxwright.engine.distributed.world import joined
    from boxwright.metrics import Results, gathered
    from boxwright.report.page import report_page
    from boxwright.report.tables import table

    def report(results: Results | None) -> None:
        if validated := results is not None:
            print(table(results.scores()[0]))
        print(f"Saved {run.model}", flush=True)
        if results is None:
            seen = training_split(data, settings)
            seen = seen.subset(range(min(len(seen), _REPORTED_FRAMES)))
            results = gathered(seen, load(run.model, device).detect_all(seen))
        page = report_page(results.dataset, results, 0 if validated else len(results.dataset))
        run.report_output(force).write([page])
        print(f"Wrote a report to {run.report}")

    with joined(device) as (world, device):
        trainer.train(
            settings,
            data,
            out,
            seed=seed,
            device=device,
            workers=workers,
            force=force,
            first_stage=first_stage,
            checked=check,
            world=world,
            report=report,
        )
