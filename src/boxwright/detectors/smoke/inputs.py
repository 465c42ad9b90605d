"""From one camera to the tensors that a monocular model takes."""

import numpy as np

from boxwright.data import Frame
from boxwright.data.augment.images import warped
from boxwright.errors import require
from boxwright.geometry import Array, Camera, transform_points
from boxwright.models.smoke.config import SmokeConfig


def camera_of(frame: Frame, config: SmokeConfig) -> tuple[Camera, str]:
    """The frame's only camera, or the one that the recipe names, and its name for messages."""
    name = next(iter(frame.cameras)) if len(frame.cameras) == 1 else config.camera
    require(
        name in frame.cameras,
        f"frame {frame.id} has no camera {name!r} (model.camera); it has {list(frame.cameras)}",
    )
    camera, label = frame.cameras[name], f"camera {name} of frame {frame.id}"
    matrix = camera.image_from_cam
    require(
        np.isfinite(matrix).all() and np.allclose(matrix[2, :3], [0, 0, 1]) and matrix[1, 1] > 0,
        f"{label}: the projection must have a positive focal length, and a last row of 0 0 1",
    )
    require(
        0.1 < matrix[0, 2] / camera.size[0] < 0.9,
        f"{label}: the calibration's centre, at column {matrix[0, 2]:.0f}, does not fit an image "
        f"{camera.size[0]} wide. If the image was resized, scale the calibration with it",
    )
    require(
        abs(np.linalg.det(camera.cam_from_lidar[[0, 2], :2])) > 0.05,
        f"{label}: its calibration has it looking straight up or down, or lying on its side. "
        "cam_from_lidar must start from a frame whose z is up",
    )
    return camera, label


def upright_in(camera: Camera, boxes: Array, config: SmokeConfig) -> Array:
    """(N, 7) LiDAR-frame boxes -> the camera boxes that SMOKE learns.

    Unless they are to be KITTI's rows, they keep their middle, which is the key point, and stand
    along the camera's own y. The two differ for a pitched camera.
    """
    if config.code.kitti_rows:
        return camera.boxes_to_camera(boxes)
    position = transform_points(camera.cam_from_lidar, boxes[:, :3]) + boxes[:, 5:6] * [0, 0.5, 0]
    x, z = camera.cam_from_lidar[[0, 2], :2] @ [np.cos(boxes[:, 6]), np.sin(boxes[:, 6])]
    return np.column_stack([position, boxes[:, [3, 5, 4]], np.arctan2(-z, x)])


def upright_in_lidar(camera: Camera, boxes: Array, config: SmokeConfig) -> Array:
    """The exact inverse of `upright_in`."""
    if config.code.kitti_rows:
        return camera.boxes_from_camera(boxes)
    middles, facing = boxes[:, :3] - boxes[:, 4:5] * [0, 0.5, 0], boxes[:, 6]
    centres = transform_points(np.linalg.inv(camera.cam_from_lidar), middles)
    x, y = np.linalg.inv(camera.cam_from_lidar[[0, 2], :2]) @ [np.cos(facing), -np.sin(facing)]
    return np.column_stack([centres, boxes[:, [3, 5, 4]], np.arctan2(y, x)])


def view_from_image(
    camera: Camera, config: SmokeConfig, zoom: float = 1.0, shift: Array | None = None
) -> Array:
    """(3, 3): the image scaled to the network's width, about its centre.

    If it is then too tall, the rows kept are those that put the horizon at `config.horizon`, or
    the middle ones if that is 0. `shift` moves the window by shares of the image's sides.
    """
    size, own = np.array(config.image_size), np.array(camera.size)
    scale = size[0] / own[0]
    slack = max(own[1] - size[1] / scale, 0) / 2 if config.horizon else 0
    wanted = camera.image_from_cam[1, 2] + (0.5 - config.horizon) * size[1] / scale
    centre = own / 2 + [0, np.clip(wanted - own[1] / 2, -slack, slack)]
    centre = centre + (0 if shift is None else shift * own)
    matrix = np.diag([scale * zoom] * 2 + [1])
    matrix[:2, 2] = size / 2 - scale * zoom * centre
    return matrix


def viewed(camera: Camera, label: str, matrix: Array, config: SmokeConfig) -> tuple[Array, Array]:
    """The (H, W, 3) bytes under a `view_from_image`, and the (3, 4) projection into them."""
    return warped(camera, label, matrix, config.image_size), matrix @ camera.image_from_cam


def in_cells(view_from_cam: Array, config: SmokeConfig) -> Array:
    """`grid_from_cam`, in float32."""
    return (view_from_cam / [[config.strides[0]], [config.strides[0]], [1]]).astype(np.float32)
