"""What the camera detectors share."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.engine.inference.network import Network
from boxwright.engine.recipe import TrainConfig
from boxwright.engine.training.objective import Objective, ParameterGroup
from boxwright.geometry import Array
from boxwright.models.image.backbone import DEVIATION, MEAN


def standardising(jitter: Array | None = None) -> Array:
    """(3, 4): the affine map of RGB that applies a colour jitter and then ImageNet's statistics."""
    jitter = np.eye(3, 4) if jitter is None else jitter
    return (jitter - np.outer(MEAN, [0, 0, 0, 1])) / np.array(DEVIATION)[:, None]


def transform_colours(images: Tensor, matrices: Tensor) -> Tensor:
    """(..., H, W, 3) bytes under their (..., 3, 4) affine maps of RGB, in float32."""
    pixels = images.flatten(0, -4).flatten(1, 2).float()
    matrices = matrices.flatten(0, -3)
    return torch.baddbmm(matrices[:, None, :, 3], pixels, matrices[..., :3].mT).view(images.shape)


class ImageObjective(Objective):
    def parameter_groups(self, config: TrainConfig) -> dict[str, ParameterGroup]:
        return {"backbone": ParameterGroup(self.model.backbone.parameters(), config.backbone_rate)}


class ImageNetwork(Network):
    colour_matrix: Tensor

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__(model, dtype)
        self.register_buffer("colour_matrix", torch.tensor(standardising(), dtype=torch.float32))

    def standardised(self, images: Tensor) -> Tensor:
        matrices = self.colour_matrix.expand(*images.shape[:-3], 3, 4)
        return transform_colours(images.float(), matrices)

    def example_views(self, seed: int, count: int) -> tuple[Tensor, Array]:
        """(count, H, W, 3) bytes of smooth noise, and a (3, 3) lens in pixels."""
        width, height = self.model.config.image_size
        random = torch.Generator().manual_seed(seed)
        patches = torch.rand(count, 3, height // 8, width // 8, generator=random)
        images = functional.interpolate(255 * patches, (height, width), mode="bilinear")
        lens = [
            [(0.6 + 0.01 * seed) * width, 0, width / 2],
            [0, 0.6 * width, height / 2],
            [0, 0, 1],
        ]
        return images.permute(0, 2, 3, 1).to(torch.uint8).contiguous(), np.array(lens)
