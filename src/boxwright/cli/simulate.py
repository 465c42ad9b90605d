from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from boxwright.cli.options import Force, Seed


def simulate(
    out: Annotated[Path, Option(help="The new dataset's folder.")],
    layout: Annotated[
        Literal["kitti", "nuscenes", "folder"], Option(help="The layout to write.")
    ] = "kitti",
    train_frames: Annotated[int, Option(min=0, max=500_000)] = 400,
    val_frames: Annotated[int, Option(min=0, max=500_000)] = 100,
    scene_frames: Annotated[
        int, Option(min=1, max=100, help="Keyframes in a nuScenes scene.")
    ] = 10,
    sweeps: Annotated[int, Option(min=1, max=10, help="Scans for each nuScenes keyframe.")] = 10,
    images: Annotated[bool, Option(help="Render a camera in KITTI's layout too.")] = True,
    level: Annotated[bool, Option("--level", help="No sloping ground in KITTI's layout.")] = False,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Write a dataset of simulated streets."""
    from boxwright.errors import require
    from boxwright.layouts import layout_of
    from boxwright.layouts.folder.simulated import simulate_folder
    from boxwright.layouts.kitti.simulated import simulate_kitti
    from boxwright.layouts.nuscenes.simulated import simulate_nuscenes

    held = layout_of(out)
    require(not held or held.name == layout, f"{out}: holds a dataset in another layout")
    arguments = out, train_frames, val_frames, seed, force
    if layout == "kitti":
        simulate_kitti(*arguments, images=images, level=level)
    elif layout == "folder":
        simulate_folder(*arguments)
    else:
        simulate_nuscenes(*arguments, scene_frames=scene_frames, sweeps=sweeps)
    print(f"Wrote {train_frames} training and {val_frames} validation frames to {out}")
