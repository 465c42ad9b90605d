from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from typer import Option

from boxwright.cli.allocator import keep_freed_memory
from boxwright.cli.evaluate import evaluate
from boxwright.cli.options import Changes, Device, Force, Seed
from boxwright.cli.predict import predict
from boxwright.cli.simulate import simulate
from boxwright.cli.view import view


class _Demo(NamedTuple):
    folder: str
    recipe: str
    changes: tuple[str, ...]
    simulation: dict[str, Any]
    min_score: float = 0.3  # in the picture


_DEMOS = {
    # Simulated streets are many and clean, so a coarser grid and a few epochs are enough.
    "centerpoint": _Demo(
        "runs/demo",
        "centerpoint-kitti-small",
        ("model.pillar_size=0.32", "train.epochs=12", "train.validate_every=0"),
        {"images": False},
    ),
    # Simulated images are plain, so a tiny backbone learns them with no pretrained weights. On
    # level ground, the row at which a car stands shows its distance.
    "smoke": _Demo(
        "runs/demo-smoke",
        "smoke-kitti-small",
        (
            'model.backbone={name="resnet10t", pretrained=false}',
            "model.backbone.options={stem_width=8, channels=[32, 64, 96, 96]}",
            *("model.image_size=[608, 128]", "model.horizon=0.25", "model.strides=[4, 8, 16, 32]"),
            *("model.light_channels=32", "model.head_channels=32", 'data.aliases={Van="Car"}'),
            "model.loss={divisor=60, heading_weight=2, box_radius=1.5}",
            *("train.epochs=16", "train.batch_size=4", "train.learning_rate=0.008"),
            "train.batch_norm_until=0.8",
        ),
        {"train_frames": 2500, "val_frames": 200, "level": True},
    ),
    # Cameras need many different scenes, and no sweeps.
    "sparsedrive": _Demo(
        "runs/demo-sparsedrive",
        "sparsedrive-tiny",
        (),
        {
            "layout": "nuscenes",
            "train_frames": 1500,
            "val_frames": 150,
            "scene_frames": 6,
            "sweeps": 1,
        },
        min_score=0.15,
    ),
}


def demo(
    model: Annotated[
        Literal["centerpoint", "smoke", "sparsedrive"], Option(help="The detector to show.")
    ] = "centerpoint",
    out: Annotated[
        Path | None, Option(help="The folder for everything. Default: one under runs/.")
    ] = None,
    changes: Changes = None,
    seed: Seed = 0,
    device: Device = None,
    force: Force = False,
) -> None:
    """Simulate streets, train on them, score unseen ones and draw the boxes.

    Steps that are already finished in the folder are kept, unless --force is given.
    """
    from boxwright.console import note
    from boxwright.detectors import trainer
    from boxwright.detectors.model_file import load
    from boxwright.detectors.recipes import load_recipe
    from boxwright.engine.devices import pick_device
    from boxwright.engine.training.run_folder import RunFolder
    from boxwright.errors import require
    from boxwright.layouts import layout_of, open_dataset
    from boxwright.outputs import Output
    from boxwright.report.pictures import save_camera_views, save_top_views

    pick_device(device)
    keep_freed_memory()
    chosen = _DEMOS[model]
    recipe = load_recipe(chosen.recipe, [*chosen.changes, *(changes or ())])
    out, sequences = out or Path(chosen.folder), chosen.simulation.get("layout") == "nuscenes"
    data = out / "data"
    run = RunFolder(out / "run")
    held = layout_of(data)
    require(
        (not held or held.name == chosen.simulation.get("layout", "kitti"))
        and (force or not run.recipe.is_file() or load_recipe(run.recipe).kind == model),
        f"{out}: holds the demo of another model. Use another --out.",
    )
    if force or not layout_of(data):
        simulate(data, seed=seed, force=force, **chosen.simulation)
    if force or not run.finished:
        trainer.train(recipe, data, run.path, seed=seed, device=device, force=force)
    else:
        note(f"Keeping the finished run in {run.path}; --force would train it again.")
    results = out / ("detections.json" if sequences else "predictions")
    predict(run.model, data, results, device=device, force=force)
    evaluate(data, results, json=out / "scores.json", force=force)
    if model == "smoke":
        evaluate(data, results, json=out / "loose-scores.json", loose=True, force=force)
    if sequences:
        predict(run.model, data, out / "tracks.json", tracks=True, device=device, force=force)
        evaluate(data, out / "tracks.json", json=out / "tracking-scores.json", force=force)

    view(data, results, out / "report.html", force=force)

    dataset = open_dataset(data)
    picture = out / "boxes.png"
    found = list(islice(load(run.model, device).detect_all(dataset), 3))
    frames = [
        replace(frame, boxes=frame.boxes and recipe.data.labels(frame.boxes, recipe.model.classes))
        for frame in islice(dataset, 3)
    ]
    with Output.of(picture, "demo", "picture", force).writing() as (path,):
        if "lidar" not in recipe.sensors:
            save_camera_views(path, frames[-1], found[-1], chosen.min_score)
        else:
            save_top_views(path, frames, found, chosen.min_score)
    print(f"Saved a picture of the boxes to {picture}")
