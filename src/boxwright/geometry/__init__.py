"""Boxes, transforms, cameras and grids, in NumPy."""

from boxwright.geometry.boxes import BOX_EDGES, Boxes, corners, wrap_angle
from boxwright.geometry.camera import Camera
from boxwright.geometry.grid import Grid
from boxwright.geometry.transforms import Array, rotation_z, transform_points

__all__ = [
    "BOX_EDGES",
    "Array",
    "Boxes",
    "Camera",
    "Grid",
    "corners",
    "rotation_z",
    "transform_points",
    "wrap_angle",
]
