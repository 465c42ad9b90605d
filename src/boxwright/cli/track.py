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
    from boxwright.data import open_dataset
    from boxwright.omissions import accounted
    from boxwright.tracking.submissions import track_file

    with accounted():
        count = track_file(open_dataset(data, split), detections, out, partial, force)
    print(f"Wrote the tracks of {count} frame{'' if count == 1 else 's'} to {out}")
