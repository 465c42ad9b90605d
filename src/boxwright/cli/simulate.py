from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from boxwright.cli.options import Force, Seed


def simulate(
    out: Annotated[Path, Option(help="The new dataset's folder.")],
    layout: Annotated[Literal["kitti"], Option(help="The layout to write.")] = "kitti",
    train_frames: Annotated[int, Option(min=0, max=500_000)] = 400,
    val_frames: Annotated[int, Option(min=0, max=500_000)] = 100,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Write a dataset of simulated streets."""
    from boxwright.data.simulator.kitti import simulate_kitti

    simulate_kitti(out, train_frames, val_frames, seed, force)
    print(f"Wrote {train_frames} training and {val_frames} validation frames to {out}")
