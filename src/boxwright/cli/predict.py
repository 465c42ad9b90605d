from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from boxwright.cli.allocator import keep_freed_memory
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
    columns: Annotated[
        str | None, Option(help="For loose .bin or .npy scans, such as x,y,z,ring,intensity.")
    ] = None,
    intensity_scale: Annotated[
        float | None,
        Option(min=1e-9, max=1e9, help="For loose scans: the brightest return's value."),
    ] = None,
    flip: Annotated[
        bool, Option("--flip", help="CenterPoint: average over mirrored copies of each scan.")
    ] = False,
    ground: Annotated[
        str, Option(help="auto, none, the ground's z in the scans, or its plane as a,b,c,d.")
    ] = "auto",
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
    keep_freed_memory()

    import functools

    from boxwright.data.io.sensors import IMAGE_SUFFIXES
    from boxwright.detectors.model_file import load, model_path
    from boxwright.detectors.smoke.single_image import predict_image
    from boxwright.engine.distributed.world import joined
    from boxwright.engine.inference.predict import Prediction
    from boxwright.errors import require
    from boxwright.layouts import layout_of

    require(source.exists(), f"{source}: no such file or folder")
    is_image = source.suffix in IMAGE_SUFFIXES
    is_dataset = bool(layout_of(source))
    require(is_dataset or not split, f"{source}: is not a dataset, so it has no split {split!r}")
    require(is_image or not calibration, f"{source}: --calibration is only for a PNG or JPEG image")
    require(
        not ((is_image or is_dataset) and (columns or intensity_scale)),
        "--columns and --intensity-scale are for loose scans; a dataset has them in dataset.toml",
    )
    require(not (is_image and tracks), f"{source}: one image has no tracks")
    require(not is_image or devices == 1, f"{source}: one image takes one device")
    with joined(device) as (world, device):
        detector = load(model, device, precision, flip, ground)
        job = Prediction(detector, model_path(model), out, force, tracks, world)
        if is_image:
            from boxwright.report.pictures import save_camera_views

            draw = functools.partial(save_camera_views, min_score=0)
            picture = predict_image(job, source, calibration, draw)
            print(f"Wrote the results, and a picture of them to {picture}")
            return
        if is_dataset:
            count = job.of_dataset(source, split, partial)
        else:
            count = job.of_scans(source, (columns or "").replace(",", " ").split(), intensity_scale)
    if world.is_main:
        print(f"Wrote the results of {count} frame{'' if count == 1 else 's'} to {out}")
