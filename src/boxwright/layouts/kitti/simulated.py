"""Writing simulated streets in KITTI's layout."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from boxwright.data.simulator.camera import render
from boxwright.data.simulator.lidar import Scan, scan
from boxwright.data.simulator.output import new_dataset, write_frames
from boxwright.data.simulator.street import Street, random_street
from boxwright.geometry import Boxes, Camera, corners
from boxwright.layouts.kitti import rows as kitti
from boxwright.layouts.kitti.calibration import calibration_text
from boxwright.layouts.kitti.convert import rows_from_boxes
from boxwright.layouts.kitti.dataset import USUAL_IMAGE_SIZE

_CAMERA = Camera(
    np.array([[720.0, 0, 610, 44], [0, 720, 173, 0], [0, 0, 1, 0]]),
    np.array([[0.0, -1, 0, 0], [0, 0, -1, -0.08], [1, 0, 0, -0.27], [0, 0, 0, 1]]),
    USUAL_IMAGE_SIZE,
)
_SLOPE = 0.007
_MIN_POINTS = 5  # an object with fewer is marked DontCare
_VISIBILITY = (0.9, 0.5)  # the least for occlusion levels 0 and 1
_PLACEHOLDERS = [
    -1,
    -1,
    kitti.NO_ANGLE,
    *[0] * 4,
    *[-1] * 3,
    *[kitti.NO_LOCATION] * 3,
    kitti.NO_ANGLE,
]


def simulate_kitti(
    out: Path,
    train: int,
    val: int,
    seed: int = 0,
    force: bool = False,
    images: bool = True,
    level: bool = False,
) -> None:
    """Write `train` and `val` frames, each of a street of its own. The same seed gives the same
    files. `force` replaces the folders and lists that it writes, and touches nothing else.
    """
    with new_dataset(out, force) as scratch:
        for folder in ("training/velodyne", "training/label_2", "training/calib"):
            (scratch / folder).mkdir(parents=True)
        (scratch / "training/image_2").mkdir()
        write = partial(_write_frame, scratch / "training", seed, images, 0 if level else _SLOPE)
        write_frames(scratch, train, val, write)


def _write_frame(folder: Path, seed: int, with_image: bool, slope: float, frame: str) -> None:
    rng = np.random.default_rng([seed, int(frame)])
    street = random_street(rng, slope)
    seen = scan(street, rng)
    seen.points.astype("<f4").tofile(folder / f"velodyne/{frame}.bin")
    (folder / f"label_2/{frame}.txt").write_text(_labels(street, seen).text())
    (folder / f"calib/{frame}.txt").write_text(calibration_text(_CAMERA))
    if with_image:
        pixels = render(street, _CAMERA, rng.uniform(0, 8, 2), rng)
        Image.fromarray(pixels).save(folder / f"image_2/{frame}.jpg", quality=90)


def _labels(street: Street, seen: Scan) -> kitti.Rows:
    geometry = street.boxes
    whole = _CAMERA.outlines(corners(geometry))
    shown = np.prod(np.diff(_CAMERA.clip(whole).reshape(-1, 2, 2), axis=1)[:, 0].clip(0), axis=1)
    names = [thing.name for thing in street.things]
    labelled = np.flatnonzero(np.isin(names, kitti.CLASSES) & (shown > 0) & (seen.visibility > 0))
    labels = np.array([kitti.CLASSES.index(names[i]) for i in labelled], np.int64)

    rows = rows_from_boxes(Boxes(geometry[labelled], labels, kitti.CLASSES), _CAMERA)
    area = np.prod(whole[labelled, 2:] - whole[labelled, :2], axis=1)
    rows.values[:, kitti.TRUNCATION] = 1 - shown[labelled] / area
    rows.values[:, kitti.OCCLUSION] = np.digitize(seen.visibility[labelled], _VISIBILITY)
    for i in np.flatnonzero(seen.counts[labelled] < _MIN_POINTS):
        outline = rows.values[i, kitti.OUTLINE].copy()
        rows.types[i], rows.values[i] = kitti.DONT_CARE, _PLACEHOLDERS
        rows.values[i, kitti.OUTLINE] = outline
    return rows
