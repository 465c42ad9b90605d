from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from boxwright.cli.evaluate import evaluate
from boxwright.cli.options import Changes, Device, Force, Seed
from boxwright.cli.predict import predict
from boxwright.cli.simulate import simulate

# Simulated streets are many and clean, so a coarser grid and a few epochs are enough.
_CHANGES = (
    "model.pillar_size=0.32",
    "train.epochs=12",
    "train.validate_every=0",
)


def demo(
    model: Annotated[Literal["centerpoint"], Option(help="The detector to show.")] = "centerpoint",
    out: Annotated[Path, Option(help="The folder for everything.")] = Path("runs/demo"),
    changes: Changes = None,
    seed: Seed = 0,
    device: Device = None,
    force: Force = False,
) -> None:
    """Simulate streets, train on them, score unseen ones and draw the boxes.

    Steps that are already finished in the folder are kept, unless --force is given.
    """
    from boxwright.console import note
    from boxwright.data import is_dataset, open_dataset
    from boxwright.engine import detector, trainer
    from boxwright.engine.recipe import load_recipe
    from boxwright.engine.run_folder import RunFolder
    from boxwright.report.pictures import save_top_views

    recipe = load_recipe(f"{model}-kitti-small", [*_CHANGES, *(changes or ())])
    data, run, results = out / "data", RunFolder(out / "run"), out / "predictions"
    if force or not is_dataset(data):
        simulate(data, seed=seed, force=force)
    if force or not run.finished:
        trainer.train(recipe, data, run.path, seed=seed, device=device, force=force)
    else:
        note(f"Keeping the finished run in {run.path}; --force would train it again.")
    predict(run.model, data, results, device=device)
    evaluate(data, results, json=out / "scores.json")

    dataset, detect = open_dataset(data), detector.load(run.model, device).detect
    trained = recipe.model.classes, recipe.data.aliases
    frames = [
        replace(f, boxes=f.boxes and f.boxes.relabelled(*trained)) for f in islice(dataset, 3)
    ]
    save_top_views(out / "boxes.png", frames, [detect(frame) for frame in frames], min_score=0.3)
    print(f"Saved a picture of the boxes to {out / 'boxes.png'}")
