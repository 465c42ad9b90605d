"""Whether a camera's calibration fits its image and the scan."""

import numpy as np

from boxwright.geometry import Array, Camera


def misfit(camera: Camera, points: Array | None) -> tuple[str, str] | None:
    """What is wrong, and its fix."""
    lens, turn = camera.image_from_cam, camera.cam_from_lidar[:3, :3]
    centre = lens[:2, 2] / camera.size
    shift = np.linalg.norm(camera.cam_from_lidar[:3, 3])
    if not (0.35 < centre[0] < 0.65 and 0 < centre[1] < 1):
        return (
            f"has its centre at ({lens[0, 2]:.0f}, {lens[1, 2]:.0f}) in an image of {camera.size}",
            "If the image was resized or cropped, change the intrinsics to match.",
        )
    if abs(turn @ turn.T - np.eye(3)).max() > 0.02 or np.linalg.det(turn) < 0:
        return "has an extrinsic matrix that is no rotation", "Check its numbers and their order."
    if shift > 100:
        return f"lies {shift:.0f} m from the LiDAR", "Give its translation in metres."
    # An upright camera has the world's z as its −y.
    if turn[1, 2] > -0.5 and turn[2, 1] < -0.85:
        return (
            "is on its side, but would be upright with its extrinsic matrix inverted",
            "The matrix must take LiDAR points into the camera's frame; invert it.",
        )
    if (
        points is not None
        and len(points) > 1000
        and not camera.sees(points[:: len(points) // 1000]).any()
    ):
        return (
            "sees none of the scan's points",
            "The camera's frame has x right, y down and z forward; check the extrinsic matrix.",
        )
    return None
