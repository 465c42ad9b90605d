"""Running a monocular detector on one image file."""

from collections.abc import Callable
from pathlib import Path

from boxwright.console import note
from boxwright.data import Frame
from boxwright.data.io.sensors import image_size
from boxwright.detectors.smoke.detector import MonoDetector
from boxwright.engine.inference.predict import Prediction
from boxwright.errors import require
from boxwright.files import spelt
from boxwright.geometry import Boxes, Camera
from boxwright.layouts.kitti.calibration import read_calibration
from boxwright.layouts.kitti.convert import rows_from_boxes
from boxwright.outputs import Output


def predict_image(
    job: Prediction,
    image: Path,
    calibration: Path | None,
    draw: Callable[[Path, Frame, Boxes], None],
) -> Path:
    """Write the image's KITTI rows, and a picture by `draw`, whose path it returns.

    `job.out` is a folder, or either of the two files. In a dataset, the calibration is found by
    itself.
    """
    detector, out = job.detector, job.out
    require(isinstance(detector, MonoDetector), f"{image}: only a SMOKE model takes a single image")
    calibration = calibration or spelt(image.resolve().parent.parent / f"calib/{image.stem}.txt")
    require(
        calibration.is_file(),
        f"{calibration}: no such file. Give the image's calibration with --calibration: a KITTI "
        "file, of which only the P2 row is needed",
    )
    named = out.suffix in (".txt", ".png")
    rows = out.with_suffix(".txt") if named else out / f"{image.stem}.txt"
    picture = out if out.suffix == ".png" else rows.with_name(f"{rows.stem}-boxes.png")
    require(
        picture.resolve() != image.resolve(), f"{picture}: is the image itself. Use another --out."
    )
    origin = job.origin(image.parent, "", [image.stem], [image])
    outputs = [Output(path, None, origin, job.force) for path in (rows, picture)]

    camera = Camera(*read_calibration(calibration, lidar=False), image_size(image), image)
    note(f"Predicting on {detector.runtime}.")
    frame = Frame(image.stem, cameras={image.name: camera})
    boxes = detector.detect(frame)
    with outputs[0].writing() as (text,), outputs[1].writing() as (drawn,):
        text.write_text(rows_from_boxes(boxes, camera).text(), encoding="utf-8")
        draw(drawn, frame, boxes)
    return picture
