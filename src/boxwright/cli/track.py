from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxwright.cli.options import Data, Force, Partial, Split


def track(
    data: Data,
    detections: Annotated[Path, Argument(metavar="DETECTIONS", help="What `predict` wrote.")],
    out: Annotated[Path, Option(help="A JSON file for nuScenes, or else a folder.")],
    split: Split = None,
    partial: Partial = False,
    force: Force = False,
) -> None:
    """Link detections into tracks, and write those in the dataset's format."""
    from boxwright.jobs.track import track_file
    from boxwright.layouts import open_dataset
    from boxwright.omissions import accounted

    with accounted():
        dataset = open_dataset(data, split)
        count = track_file(dataset, detections, out, partial, force)
    frames = "1 frame" if count == 1 else f"{count} frames"
    print(f"Wrote the tracks of {frames} of split {dataset.split} to {out}")
