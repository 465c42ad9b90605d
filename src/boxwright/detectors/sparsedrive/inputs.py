"""From a frame's cameras to the tensors that a multi-view model takes."""

import numpy as np

from boxwright.data import Frame
from boxwright.data.augment.images import EDGES_FROM_CENTRES, Framing, warped
from boxwright.errors import require
from boxwright.geometry import Array
from boxwright.models.sparsedrive.config import SparseDriveConfig


def framing_of(config: SparseDriveConfig) -> Framing:
    return Framing(config.image_size, config.crop_bottom, config.pillow_resize)


def framed(frame: Frame, framing: Framing) -> tuple[Array, Array]:
    """(cameras, H, W, 3) bytes, and the (cameras, 3, 4) matrices that project into them."""
    require(frame.cameras, f"frame {frame.id} has no cameras")
    images, matrices = [], []
    for name, camera in frame.cameras.items():
        view = framing.view_from_image(camera)
        label = f"camera {name} of frame {frame.id}"
        images.append(warped(camera, label, view, framing.size, framing.pillow_resize))
        if framing.pillow_resize:  # which takes a calibration to count from the pixels' edges
            view = view @ np.linalg.inv(EDGES_FROM_CENTRES)
        matrices.append(EDGES_FROM_CENTRES @ view @ camera.image_from_lidar)
    require(np.isfinite(matrices).all(), f"frame {frame.id}: a camera's calibration is not finite")
    return np.stack(images), np.stack(matrices)
