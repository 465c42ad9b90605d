"""Writing simulated towns as a plain folder."""

from functools import partial
from pathlib import Path
from random import Random

import numpy as np

from boxwright.data.simulator.output import new_dataset, write_frames
from boxwright.data.simulator.town.plan import random_town
from boxwright.data.simulator.town.rigs import random_rig, scanned


def simulate_folder(out: Path, train: int, val: int, seed: int = 0, force: bool = False) -> None:
    """Each frame has a town and a LiDAR of its own. The same seed gives the same files."""
    with new_dataset(out, force, whole=("points", "labels")) as scratch:
        for folder in "points", "labels":
            (scratch / folder).mkdir()
        write = partial(_write_frame, scratch, seed)
        write_frames(scratch, train, val, write)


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
