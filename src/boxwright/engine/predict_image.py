"""Running a monocular detector on one image file."""

from pathlib import Path

from boxwright.console import note
from boxwright.data import Frame
from boxwright.data.kitti.calibration import read_calibration
from boxwright.data.kitti.convert import rows_from_boxes
from boxwright.data.result_files import require_only_results
from boxwright.data.sensors import image_size
from boxwright.engine.detector import Detector
from boxwright.engine.mono_detector import MonoDetector
from boxwright.errors import require
from boxwright.geometry import Boxes, Camera


def predict_image(
    detector: Detector, image: Path, calibration: Path | None, out: Path, force: bool = False
) -> tuple[Frame, Boxes, Path]:
    """Write the image's KITTI rows. Returns what to draw, and the path that is free for a picture.

    `out` is a folder, or either of the two files. In a dataset, the calibration is found by itself.
    """
    require(isinstance(detector, MonoDetector), f"{image}: only a SMOKE model takes a single image")
    require(image.is_file(), f"{image}: no such file")
    calibration = calibration or image.resolve().parent.parent / f"calib/{image.stem}.txt"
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
    if not force:
        require_only_results([rows])
        require(
            rows.exists() or not picture.exists(),
            f"{picture}: exists. Use another --out, or --force.",
        )

    camera = Camera(*read_calibration(calibration, lidar=False), image_size(image), image)
    note(f"Predicting on {detector.runtime}.")
    boxes = detector.detect(frame := Frame(image.stem, cameras={image.name: camera}))
    rows.parent.mkdir(parents=True, exist_ok=True)
    rows.write_text(rows_from_boxes(boxes, camera).text(), encoding="utf-8")
    return frame, boxes, picture
