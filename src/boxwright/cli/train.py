from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxwright import console
from boxwright.cli.allocator import keep_freed_memory
from boxwright.cli.launch import spread_over
from boxwright.cli.options import Changes, Data, Device, Devices, Force, Seed


def train(
    recipe: Annotated[
        str,
        Argument(metavar="RECIPE", help="A built-in name, a TOML file, or a model to fine-tune."),
    ],
    data: Data,
    out: Annotated[Path, Option(help="The run's folder.")],
    from_model: Annotated[
        Path | None, Option("--from", help="A trained model to start from.")
    ] = None,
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

    run = RunFolder(out)
    run.require_unfinished(force)  # before the second that importing PyTorch takes
    spread_over(devices)
    keep_freed_memory()

    from boxwright.jobs.train import train

    scores = train(
        recipe,
        data,
        out,
        from_model=from_model,
        changes=changes or (),
        seed=seed,
        device=device,
        workers=workers,
        force=force,
        first_stage=first_stage,
        check=check,
    )
    if scores:
        print(scores)
    if not console.quiet:  # as all processes but the first are
        print(f"Saved {run.model}\nWrote a report to {run.report}")
