"""Writing simulated towns as a plain folder."""

import os
from functools import partial
from pathlib import Path
from random import Random

import numpy as np

from boxwright.console import progress
from boxwright.data.simulator.output import new_dataset
from boxwright.data.simulator.town.plan import random_town
from boxwright.data.simulator.town.rigs import random_rig, scanned
from boxwright.files import read_ahead


def simulate_folder(out: Path, train: int, val: int, seed: int = 0, force: bool = False) -> None:
    """Each frame has a town and a LiDAR of its own. The same seed gives the same files."""
    ids = [f"{number:06d}" for number in range(train + val)]
    with new_dataset(out, force, whole=("points", "labels")) as scratch:
        for folder in "points", "labels", "ImageSets":
            (scratch / folder).mkdir()
        write = partial(_write_frame, scratch, seed)
        for _ in progress(read_ahead(write, ids, os.cpu_count() or 1), "Simulating", len(ids)):
            pass
        for split, members in {"train": ids[:train], "val": ids[train:]}.items():
            (scratch / f"ImageSets/{split}.txt").write_text("".join(f"{i}\n" for i in members))


def _write_frame(folder: Path, seed: int, frame: str) -> None:
    rng = np.random.default_rng([seed, int(frame)])
    town = random_town(Random(int(rng.integers(2**63))))
    points, boxes = scanned(town, random_rig(rng), rng)
    np.save(folder / f"points/{frame}.npy", points)
    rows = (
        " ".join(f"{value:.3f}" for value in box) + f" {name}\n"
        for box, name in zip(boxes.geometry.tolist(), boxes.names, strict=True)
    )
    (folder / f"labels/{frame}.txt").write_text("".join(rows))
