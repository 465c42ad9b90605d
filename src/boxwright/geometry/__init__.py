"""Boxes, transforms, cameras and grids, in NumPy."""

from boxwright.geometry.boxes import BOX_EDGES, Boxes, corners, wrap_angle
from boxwright.geometry.camera import Camera, mirrored_boxes, mirrored_projection
from boxwright.geometry.grid import Grid
from boxwright.geometry.transforms import (
    Array,
    as_array,
    as_pose,
    chosen_rows,
    pose_matrices,
    quaternion_yaws,
    rotation_matrices,
    rotation_z,
    transform_points,
    yaw_quaternions,
)

__all__ = [
    "BOX_EDGES",
    "Array",
    "Boxes",
    "Camera",
    "Grid",
    "as_array",
    "as_pose",
    "chosen_rows",
    "corners",
    "mirrored_boxes",
    "mirrored_projection",
    "pose_matrices",
    "quaternion_yaws",
    "rotation_matrices",
    "rotation_z",
    "transform_points",
    "wrap_angle",
    "yaw_quaternions",
]
