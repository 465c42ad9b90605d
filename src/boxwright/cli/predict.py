from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from boxwright.cli.launch import spread_over
from boxwright.cli.options import Device, Devices, Force, Model, Split


def predict(
    model: Model,
    source: Annotated[
        Path, Argument(metavar="INPUT", help="A dataset, a folder of scans, a scan or an image.")
    ],
    out: Annotated[
        Path,
        Option(help="A JSON file for nuScenes. Otherwise a folder, with a file for each frame."),
    ],
    split: Split = None,
    tracks: Annotated[bool, Option("--tracks", help="Write tracks, not detections.")] = False,
    calibration: Annotated[
        Path | None, Option(help="For one image: its KITTI calibration.")
    ] = None,
    partial: Annotated[
        bool,
        Option("--partial", help="Leave out frames or scenes whose files were not downloaded."),
    ] = False,
    flip: Annotated[
        bool, Option("--flip", help="CenterPoint: average over mirrored copies of each scan.")
    ] = False,
    device: Device = None,
    devices: Devices = 1,
    precision: Annotated[
        Literal["auto", "float32", "bfloat16"],
        Option(help="auto is bfloat16 where the hardware has it."),
    ] = "auto",
    force: Force = False,
) -> None:
    """Find boxes. A dataset's results are in its official submission format."""
    spread_over(devices)

    from boxwright.data.sensors import IMAGE_SUFFIXES
    from boxwright.engine.model_file import load
    from boxwright.engine.predict import predict as write_predictions
    from boxwright.engine.predict_image import predict_image
    from boxwright.engine.ranks import joined
    from boxwright.errors import require

    if source.suffix in IMAGE_SUFFIXES:
        from boxwright.report.pictures import save_camera_views

        require(not (split or tracks), f"{source}: one image has neither splits nor tracks")
        require(devices == 1, f"{source}: one image takes one device")
        detector = load(model, device, precision, flip)
        frame, boxes, picture = predict_image(detector, source, calibration, out, force)
        save_camera_views(picture, frame, boxes, min_score=0)
        print(f"Wrote the results, and a picture of them to {picture}")
        return
    require(not calibration, f"{source}: --calibration is only for a PNG or JPEG image")
    with joined(device) as (ranks, device):
        detector = load(model, device, precision, flip)
        count = write_predictions(detector, source, out, split, force, tracks, partial, ranks)
    if ranks.first:
        print(f"Wrote the results of {count} frame{'s' * (count != 1)} to {out}")
