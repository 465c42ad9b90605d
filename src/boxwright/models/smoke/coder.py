"""SMOKE's code: a heat-map cell and eight numbers, to a 3D box and back.

A camera box is (x, y, z, length, height, width, rotation_y), as KITTI has it: x right, y down and
z forward, placed by the centre of its bottom face, and facing +x when rotation_y is 0.

The eight numbers are (δz, δu, δv, δw, δh, δl, sin, cos), as the network gives them, before any
sigmoid or normalisation. `grid_from_cam` is the (3, 4) projection to cells: the resize to the heat
map, times the whole camera matrix. All arguments broadcast against each other.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

POSITION, SIZE = slice(0, 3), slice(3, 6)

_TINY = 1e-6
# A corner's share of the length, the height and the width, from the centre of the bottom face.
_CORNERS = [(x, y, z) for x in (-0.5, 0.5) for y in (0, -1) for z in (-0.5, 0.5)]


class Encoded(NamedTuple):
    cells: Tensor  # (..., 2) column and row
    codes: Tensor  # (..., 8)
    expressible: Tensor  # (...) False if a side is out of the code's reach; it then gets the limit


class Coder(nn.Module):
    """The priors are buffers, so a model file keeps them.

    `sizes` (classes, 3) are mean length, height and width. `depths` are each class's mean and
    deviation, (classes, 2), or one pair for all. They hold for a camera whose focal length is
    `focal_length` cells, and scale in proportion for one that differs by a share of over
    `focal_tolerance`. With a focal length of 0 they hold for all.
    """

    sizes: Tensor
    depths: Tensor
    focal_length: Tensor
    unit_corners: Tensor

    def __init__(
        self,
        sizes: Tensor,
        depths: Tensor,
        focal_length: float = 0.0,
        size_range: float = 1.0,
        size_order: Literal["whl", "lhw"] = "whl",
        focal_tolerance: float = 0.0,
    ) -> None:
        super().__init__()
        self.size_range, self.size_order = size_range, size_order
        self.focal_tolerance = focal_tolerance
        self.register_buffer("sizes", sizes.clone())
        self.register_buffer("depths", depths.expand(len(sizes), 2).clone())
        self.register_buffer("focal_length", sizes.new_tensor(focal_length))
        self.register_buffer("unit_corners", sizes.new_tensor(_CORNERS), persistent=False)

    def encode(self, boxes: Tensor, labels: Tensor, grid_from_cam: Tensor) -> Encoded:
        """(..., 7) camera boxes in front of the camera, and their (...) classes."""
        x, z, rotation = boxes[..., 0], boxes[..., 2], boxes[..., 6]

        # The key point's cell leaves a fraction over.
        point = key_point(boxes, grid_from_cam)
        cells = point.floor()

        mean, deviation = self.depth_priors(labels, grid_from_cam)
        depth = (z - mean) / deviation

        share = (boxes[..., SIZE] / self.sizes[labels]).log() / self.size_range + 0.5
        sides = self.ordered(share.logit(_TINY))

        # The image shows the heading against the ray, not against the camera's axis.
        alpha = rotation - torch.atan2(x, z)
        pair = torch.stack([alpha.cos(), -alpha.sin()], -1)  # the sine and cosine of alpha + π/2

        codes = torch.cat([depth[..., None], point - cells, sides, pair], -1)
        return Encoded(cells.long(), codes, ((share > 0) & (share < 1)).all(-1))

    def decode(self, cells: Tensor, codes: Tensor, labels: Tensor, grid_from_cam: Tensor) -> Tensor:
        """The inverse of `encode`: (..., 7) camera boxes, with rotation_y from -π to π."""
        mean, deviation = self.depth_priors(labels, grid_from_cam)
        z = mean + codes[..., 0] * deviation

        x, middle = unproject(cells + codes[..., 1:3], z, grid_from_cam)

        share = self.ordered(codes[..., 3:6]).sigmoid()
        length, height, width = (
            self.sizes[labels] * ((share - 0.5) * self.size_range).exp()
        ).unbind(-1)

        rotation = wrapped(alpha_of(codes) + torch.atan2(x, z))
        return torch.stack([x, middle + height / 2, z, length, height, width, rotation], -1)

    def corners(self, boxes: Tensor) -> Tensor:
        """(..., 7) camera boxes -> (..., 8, 3)."""
        along, down, across = (boxes[..., None, SIZE] * self.unit_corners).unbind(-1)
        cos = boxes[..., 6:7].cos()
        sin = boxes[..., 6:7].sin()
        turned = torch.stack([along * cos + across * sin, down, across * cos - along * sin], -1)
        return boxes[..., None, POSITION] + turned

    def depth_priors(self, labels: Tensor, grid_from_cam: Tensor) -> tuple[Tensor, Tensor]:
        """With twice the focal length, an object that looks the same is twice as far away."""
        zoom = grid_from_cam[..., 1, 1] / self.focal_length.clamp(min=_TINY)
        zoom = torch.where(
            (self.focal_length > 0) & ((zoom - 1).abs() > self.focal_tolerance), zoom, 1
        )
        mean, deviation = self.depths[labels].unbind(-1)
        return mean * zoom, deviation * zoom

    def ordered(self, sides: Tensor) -> Tensor:
        """Between the code's order and (length, height, width), either way."""
        return sides.flip(-1) if self.size_order == "whl" else sides


def key_point(boxes: Tensor, grid_from_cam: Tensor) -> Tensor:
    """(..., 2): where the middle of each box appears."""
    x, y, z, _, height, _, _ = boxes.unbind(-1)
    return project(torch.stack([x, y - height / 2, z], -1), grid_from_cam)


def alpha_of(codes: Tensor) -> Tensor:
    """The observation angle. It is the same formula on both sides of the image."""
    sin, cos = codes[..., 6], codes[..., 7]
    # Only the pair's direction counts. A pair of no length is read as (0, 1), with no gradient.
    sound = sin * sin + cos * cos > _TINY**2
    return wrapped(
        torch.atan2(torch.where(sound, sin, 0), torch.where(sound, cos, 1)) - math.pi / 2
    )


def wrapped(angle: Tensor) -> Tensor:
    return (angle + math.pi) % (2 * math.pi) - math.pi


def project(points: Tensor, grid_from_cam: Tensor) -> Tensor:
    """(..., 3) -> (..., 2)."""
    scaled = (grid_from_cam[..., :3] * points[..., None, :]).sum(-1) + grid_from_cam[..., 3]
    return scaled[..., :2] / scaled[..., 2:]


def unproject(point: Tensor, z: Tensor, grid_from_cam: Tensor) -> tuple[Tensor, Tensor]:
    """The x and y at depth z that project to the (..., 2) point, with the fourth column counted."""
    # Each coordinate of the point is a plane: a x + b y + c z + d = 0.
    a, b, c, d = (grid_from_cam[..., :2, :] - point[..., None] * grid_from_cam[..., 2:, :]).unbind(
        -1
    )
    (a0, a1), (b0, b1), (e0, e1) = a.unbind(-1), b.unbind(-1), (c * z[..., None] + d).unbind(-1)
    determinant = a0 * b1 - a1 * b0
    return (b0 * e1 - b1 * e0) / determinant, (a1 * e0 - a0 * e1) / determinant
