"""From a frame's cameras to the tensors that a camera model takes."""

import numpy as np
import torch
from torch import Tensor

from boxwright.data import Frame
from boxwright.data.augment.images import EDGES_FROM_CENTRES, Framing, warped
from boxwright.errors import require
from boxwright.geometry import Array
from boxwright.models.image.backbone import DEVIATION, MEAN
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


def standardising(jitter: Array | None = None) -> Array:
    """(3, 4): the affine map of RGB that applies a colour jitter and then ImageNet's statistics."""
    jitter = np.eye(3, 4) if jitter is None else jitter
    return (jitter - np.outer(MEAN, [0, 0, 0, 1])) / np.array(DEVIATION)[:, None]


def transform_colours(images: Tensor, matrices: Tensor) -> Tensor:
    """(..., H, W, 3) bytes under their (..., 3, 4) affine maps of RGB, in float32."""
    pixels = images.flatten(0, -4).flatten(1, 2).float()
    matrices = matrices.flatten(0, -3)
    return torch.baddbmm(matrices[:, None, :, 3], pixels, matrices[..., :3].mT).view(images.shape)
