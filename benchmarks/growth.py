"""Each command and each step at a usual size and at ten times that."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import boxwright as bw
from benchmarks import workloads
from benchmarks.files import BOXWRIGHT, Command, made
from benchmarks.runtimes import detector_of
from boxwright.data.io.clouds import FIELDS
from boxwright.detectors.centerpoint.batches import collate
from boxwright.detectors.kinds import method_for
from boxwright.detectors.recipes import load_recipe
from boxwright.engine.devices import pick_dtype
from boxwright.engine.training.batches import flattened
from boxwright.engine.training.step import TrainStep

RECIPES = {"kitti": "centerpoint-kitti-small", "nuscenes": "centerpoint-nuscenes-small"}


def _words(name, layout, frames, out):
    """A command, after making what it needs. One model serves both sizes."""

    def result(name, frames):
        words = partial(_words, name, layout, frames)
        return made(f"{name}-{layout}-{frames}", lambda path: Command(*words(path))())

    data, model = partial(result, "simulate", frames), partial(result, "train", 40)
    found, sizes = partial(result, "predict", frames), ("--train-frames", "--val-frames")
    arguments = {
        "simulate": lambda: [f"--layout={layout}", "--seed=77", *(f"{s}={frames}" for s in sizes)],
        "check": lambda: [data()],
        "train": lambda: [RECIPES[layout], data(), "--set=train.epochs=2"],
        "predict": lambda: [model(), data()],
        "export": lambda: [model(), "--int8", data()],
        **dict.fromkeys(("eval", "track", "view"), lambda: [data(), found()]),
    }[name]()
    writes = name not in ("check", "eval")
    return *BOXWRIGHT, name, *arguments, *("--out", out, "--force") * writes


def command(name, layout, frames, rng, device):
    scratch = made(f"out-{name}-{layout}-{frames}", Path.mkdir)
    return Command(*_words(name, layout, frames, scratch / ("a.onnx" if name == "export" else "a")))


def starting(words, rng, device):
    return Command(sys.executable, *words)


def step(recipe, training, points, boxes, rng, device):
    recipe = load_recipe(recipe, ["train.batch_size=1"])
    model = method_for(recipe, FIELDS).build().to(device)
    scan = np.vstack([workloads.cloud(rng) for _ in range(points)])
    batch = [
        tensor.to(device)
        for tensor in flattened(collate([(scan, workloads.boxes(rng, 35 * boxes))]))
    ]
    if not training:
        return partial(detector_of(model, device, "auto", FIELDS).detect, batch[0][0])
    objective = method_for(recipe).objective(model, pick_dtype("auto", device))
    return partial(TrainStep(objective, recipe.train, 10**6).replayed(device), *batch)


def tracking(times, rng, device):
    boxes = workloads.boxes(rng, 200 * times)
    boxes, tracker = replace(boxes, scores=rng.random(len(boxes))), bw.Tracker()
    clock = iter(range(10**9))
    return lambda: tracker.update(boxes, next(clock) / 10)


CASES = {
    "start": {
        "--help": partial(starting, ["-m", "boxwright", "--help"]),
        "recipes": partial(starting, ["-m", "boxwright", "recipes"]),
        "import boxwright": partial(starting, ["-c", "import boxwright"]),
    },
    **{
        f"command-{name}-{layout}": {
            f"{frames} frames": partial(command, name, layout, frames) for frames in (40, 400)
        }
        for layout in RECIPES
        for name in ("simulate", "check", "train", "predict", "eval", "track", "view", "export")
        if (name, layout) not in (("track", "kitti"), ("export", "nuscenes"))
    },
    **{
        f"growth-{name}": {
            "usual": partial(step, RECIPES["nuscenes"], training, 1, 1),
            "10 × points": partial(step, RECIPES["nuscenes"], training, 10, 1),
            **({"10 × boxes": partial(step, RECIPES["nuscenes"], True, 1, 10)} if training else {}),
        }
        for name, training in (("train", True), ("detect", False))
    },
    "growth-track": {"usual": partial(tracking, 1), "10 × boxes": partial(tracking, 10)},
}
