"""Between KITTI's camera-frame rows and LiDAR-frame boxes. The two directions invert each other."""

import numpy as np

from boxwright.data.kitti import rows as kitti
from boxwright.data.kitti.rows import Rows
from boxwright.geometry import Array, Boxes, Camera, corners, transform_points, wrap_angle


def _ground_map(camera: Camera) -> Array:
    """(2, 2): a level LiDAR direction (x, y) -> its camera (x, z), small tilts included."""
    return camera.cam_from_lidar[[0, 2], :2]


def boxes_from_rows(rows: Rows, camera: Camera) -> Boxes:
    """The rows that have a 3D box. The classes are KITTI's eight, then any others in the file."""
    solid = rows.solid & np.array([name != kitti.DONT_CARE for name in rows.types], bool)
    values, types = rows.values[solid], [rows.types[i] for i in np.flatnonzero(solid)]
    classes = tuple(dict.fromkeys((*kitti.CLASSES, *types)))
    sizes, rotation = values[:, kitti.HWL][:, ::-1], values[:, kitti.ROTATION]
    centres = values[:, kitti.LOCATION] - sizes[:, 2:] * [0, 0.5, 0]
    centres = transform_points(np.linalg.inv(camera.cam_from_lidar), centres)
    x, y = np.linalg.inv(_ground_map(camera)) @ [np.cos(rotation), -np.sin(rotation)]
    return Boxes(
        np.column_stack([centres, sizes, np.arctan2(y, x)]),
        np.array([classes.index(name) for name in types], np.int64),
        classes,
        scores=values[:, kitti.SCORE] if values.shape[1] > kitti.SCORE else None,
    )


def rows_from_boxes(boxes: Boxes, camera: Camera) -> Rows:
    """Rows for the boxes that reach into the image; the benchmark counts any other as false.

    Truncation and occlusion are written as unknown, -1.
    """
    outlines = camera.clip(camera.outlines(corners(boxes.geometry)))
    visible = (outlines[:, 2] > outlines[:, 0]) & (outlines[:, 3] > outlines[:, 1])
    boxes = boxes[visible]
    geometry = boxes.geometry.astype(np.float64)
    location = transform_points(camera.cam_from_lidar, geometry[:, :3])
    location[:, 1] += geometry[:, 5] / 2
    x, z = _ground_map(camera) @ [np.cos(geometry[:, 6]), np.sin(geometry[:, 6])]
    rotation = np.arctan2(-z, x)
    alpha = wrap_angle(rotation - np.arctan2(location[:, 0], location[:, 2]))
    unknown, scores = np.full((len(boxes), 2), -1), [] if boxes.scores is None else [boxes.scores]
    columns = unknown, alpha, outlines[visible], geometry[:, 5:2:-1], location, rotation, *scores
    return Rows(boxes.names, np.column_stack(columns))
