from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from boxwright.cli.options import Device, Force, Split


def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="A model file, or a run's folder.")],
    source: Annotated[
        Path, Argument(metavar="INPUT", help="A dataset, a folder of .bin scans, or one scan.")
    ],
    out: Annotated[
        Path,
        Option(help="A JSON file for nuScenes. Otherwise a folder, with a file for each frame."),
    ],
    split: Split = None,
    tracks: Annotated[bool, Option("--tracks", help="Write tracks, not detections.")] = False,
    device: Device = None,
    precision: Annotated[
        Literal["auto", "float32", "bfloat16"],
        Option(help="auto is bfloat16 where the hardware has it."),
    ] = "auto",
    force: Force = False,
) -> None:
    """Find boxes. A dataset's results are in its official submission format."""
    from boxwright.engine.model_file import load
    from boxwright.engine.predict import predict as write_predictions

    count = write_predictions(load(model, device, precision), source, out, split, force, tracks)
    print(f"Wrote the results of {count} frame{'s' * (count != 1)} to {out}")
