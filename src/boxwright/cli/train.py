from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxwright.cli.options import Changes, Data, Device, Force, Seed
from boxwright.errors import require


def train(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A built-in name or a TOML file.")],
    data: Data,
    out: Annotated[Path, Option(help="The run's folder.")],
    changes: Changes = None,
    seed: Seed = 0,
    device: Device = None,
    workers: Annotated[
        int | None, Option(min=0, help="Loader processes. Default: up to 12 on a GPU, else 0.")
    ] = None,
    force: Force = False,
    first_stage: Annotated[
        Path | None, Option(help="A finished CenterPoint. Train a second stage on it.")
    ] = None,
) -> None:
    """Train a model. The same command continues an interrupted run."""
    from boxwright.engine.recipe import load_recipe
    from boxwright.engine.run_folder import RunFolder

    settings, run = load_recipe(recipe, changes or ()), RunFolder(out)
    if first_stage:
        require(settings.kind == "centerpoint", "--first-stage is only for centerpoint")
        settings = load_recipe(recipe, [*(changes or ()), "model.second_stage.enabled=true"])
    run.require_unfinished(force)  # before the second that importing PyTorch takes

    from boxwright.engine import trainer
    from boxwright.report.tables import table

    scores = trainer.train(
        settings,
        data,
        out,
        seed=seed,
        device=device,
        workers=workers,
        force=force,
        first_stage=first_stage,
    )
    if scores:
        print(table(scores))
    print(f"Saved {run.model}")
