"""Between KITTI's camera-frame rows and LiDAR-frame boxes. The two directions invert each other."""

import numpy as np

from boxwright.geometry import Array, Boxes, Camera, corners, wrap_angle
from boxwright.layouts.kitti import rows as kitti
from boxwright.layouts.kitti.rows import Rows

_OCCLUSIONS = np.array(["fully visible", "partly occluded", "largely occluded", ""])


def boxes_from_rows(rows: Rows, camera: Camera) -> Boxes:
    """The rows that have a 3D box. The classes are KITTI's eight, then any others in the file."""
    solid = rows.boxed
    values = rows.values[solid]
    types = [rows.types[i] for i in np.flatnonzero(solid)]
    classes = tuple(dict.fromkeys((*kitti.CLASSES, *types)))
    sizes = values[:, kitti.HWL][:, [2, 0, 1]]
    placed = np.column_stack([values[:, kitti.LOCATION], sizes, values[:, kitti.ROTATION]])
    levels = np.where(np.isin(values[:, kitti.OCCLUSION], (0, 1, 2)), values[:, kitti.OCCLUSION], 3)
    scored = values.shape[1] > kitti.SCORE
    return Boxes(
        camera.boxes_from_camera(placed),
        np.array([classes.index(name) for name in types], np.int64),
        classes,
        scores=values[:, kitti.SCORE] if scored else None,
        visibility=None if scored else _OCCLUSIONS[levels.astype(int)],
    )


def rows_from_boxes(boxes: Boxes, camera: Camera, all_round: bool = False) -> Rows:
    """Rows for the boxes that reach into the image; the benchmark counts any other as false.

    With `all_round` the others are kept, with a 2D box of zeros. Truncation and occlusion are
    written as unknown, -1.
    """
    outlines, visible = seen_outlines(boxes, camera)
    if not all_round:
        boxes, outlines = boxes[visible], outlines[visible]
    geometry = boxes.geometry.astype(np.float64)
    placed = camera.boxes_to_camera(geometry)
    location, rotation = placed[:, :3], placed[:, 6]
    alpha = wrap_angle(rotation - np.arctan2(location[:, 0], location[:, 2]))
    unknown = np.full((len(boxes), 2), -1)
    scores = [] if boxes.scores is None else [boxes.scores]
    columns = unknown, alpha, outlines, geometry[:, 5:2:-1], location, rotation, *scores
    return Rows(boxes.names, np.column_stack(columns))


def seen_outlines(boxes: Boxes, camera: Camera) -> tuple[Array, Array]:
    """(N, 4) 2D boxes, and (N,) whether each reaches into the image. The others have zeros."""
    outlines = camera.clip(camera.outlines(corners(boxes.geometry)))
    visible = (outlines[:, 2] > outlines[:, 0]) & (outlines[:, 3] > outlines[:, 1])
    visible &= has_lens(camera)
    return np.where(visible[:, None], outlines, 0), visible


def has_lens(camera: Camera) -> bool:
    """Whether the calibration is a real camera's, whose focal length is many pixels."""
    return not camera.is_placeholder and abs(camera.image_from_cam[0, 0]) > 10


def levelled(rows: Rows) -> Rows:
    """Rows of a placeholder calibration, which lie in the LiDAR's axes, in a level camera's."""
    values = rows.values.copy()
    x, y, z = rows.values[rows.solid, kitti.LOCATION].T
    values[rows.solid, kitti.LOCATION] = np.column_stack([-y, -z, x])
    return Rows(rows.types, values)
