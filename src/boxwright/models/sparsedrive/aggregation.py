"""The layer by which queries read the images."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.layers import Linear
from boxwright.models.sparsedrive.anchors import CENTRE, SIZE, applied, ray, sizes, turned
from boxwright.models.sparsedrive.layers import Mlp, xavier
from boxwright.ops.aggregation import Pyramid, aggregate

_FIXED = [(0, 0, 0), (1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1)]
_NEAR = 1e-5  # metres; a point with less depth is behind the camera


def key_points(anchors: Tensor, shares: Tensor) -> Tensor:
    """(B, Q, 11) anchors and (B, Q, P, 3) shares of their three sides -> (B, Q, P, 3) points."""
    along, across, up = (shares * sizes(anchors)[..., None, :]).unbind(-1)
    x, y = turned(along, across, anchors[..., 7:8], anchors[..., 6:7])
    return torch.stack([x, y, up], -1) + anchors[..., None, CENTRE]


def _facing_the_sensor(anchors: Tensor) -> Tensor:
    """Roomier boxes at the same places, whose length lies along the ray."""
    _, cos, sin = ray(anchors)
    logs = anchors[..., SIZE].detach()
    side = 0.25 * (logs[..., 0] + logs[..., 1]) + 1.5
    others = torch.stack([side, side, logs[..., 2] + 0.4, sin, cos], -1)
    return torch.cat([anchors[..., CENTRE], others], -1)


def project(points: Tensor, image_from_lidar: Tensor, image_size: tuple[int, int]) -> Tensor:
    """(B, Q, P, 3) and (B, cameras, 3, 4) -> (B, Q, P, cameras, 2) shares of the image's sides.

    A point behind a camera gets -1.
    """
    matrices = image_from_lidar[:, None, None]
    u, v, depth = (applied(matrices[..., :3], points[..., None, :]) + matrices[..., 3]).unbind(-1)
    uv = torch.stack([u / image_size[0], v / image_size[1]], -1) / depth.clamp(min=_NEAR)[..., None]
    return torch.where((depth > _NEAR)[..., None], uv, -1)


class DeformableAggregation(nn.Module):
    """Samples the maps at seven fixed and some learned points of each box, with learned weights.

    It takes any number of cameras. One whose matrix is all zeros is padding, and plays no part.
    """

    fixed: Tensor

    def __init__(
        self,
        channels: int = 256,
        levels: int = 4,
        groups: int = 8,
        learned_points: int = 6,
        dropout: float = 0.15,
        polar: bool = False,
    ) -> None:
        """With `polar`, the learned points lie in a frame that faces the sensor, whatever the box's
        heading. Each group then starts on a point of its own, so that the sum still tells left
        from right, and the sum is scaled up by the number of cameras, of which most see nothing.
        """
        super().__init__()
        self.polar = polar
        self.dropout, self.shape = dropout, (levels, len(_FIXED) + learned_points, groups)
        self.register_buffer("fixed", 0.45 * torch.tensor(_FIXED), persistent=False)
        self.points = xavier(Linear(channels, 3 * learned_points))
        self.camera = xavier(Mlp(12, channels, 1, 2))
        self.weights = Linear(channels, levels * self.shape[1] * groups)
        self.out = xavier(Linear(channels, channels))
        for parameter in self.weights.parameters():
            nn.init.zeros_(parameter)
        if polar:
            self._spread_out(learned_points, groups)

    @torch.no_grad()
    def _spread_out(self, learned_points: int, groups: int) -> None:
        pairs, sides = torch.arange(learned_points) // 2, 1 - 2 * (torch.arange(learned_points) % 2)
        places = self.points.bias.view(-1, 3).zero_()
        places[:, 1], places[:, 2] = sides * 0.5 * (1 + pairs // 2 * 1.5), -1.2 * (pairs % 2)
        self.points.weight.mul_(0.1)
        own = [0, _FIXED.index((0, 0, -1)), *range(len(_FIXED), self.shape[1])]
        for group in range(groups):
            self.weights.bias.view(self.shape)[:, own[group % len(own)], group] = 4

    def forward(
        self,
        features: Tensor,
        embeddings: Tensor,
        anchors: Tensor,
        maps: Sequence[Tensor] | Pyramid,
        image_from_lidar: Tensor,
        image_size: tuple[int, int],
    ) -> Tensor:
        """(B, Q, C) features and embeddings of (B, Q, 11) anchors -> (B, Q, 2C).

        The result is what was read, followed by the features. `maps` are as for `ops.aggregate`,
        `image_from_lidar` is (B, cameras, 3, 4), and `image_size` is width and height in pixels.
        """
        learned = self.points(features).float().unflatten(-1, (-1, 3)).sigmoid() - 0.5
        if self.polar:
            own = key_points(_facing_the_sensor(anchors), learned)
            points = torch.cat([key_points(anchors, self.fixed), own], 2)
        else:
            fixed = self.fixed.expand(*learned.shape[:2], -1, -1)
            points = key_points(anchors, torch.cat([fixed, learned], 2))
        uv = project(points, image_from_lidar, image_size)
        weights = self.attention(features + embeddings, image_from_lidar)
        read = aggregate(maps, uv, weights)
        if self.polar:
            read = read * (image_from_lidar.flatten(2) != 0).any(2).sum(1)[:, None, None]
        return torch.cat([self.out(read.to(features.dtype)), features], -1)

    def attention(self, queries: Tensor, image_from_lidar: Tensor) -> Tensor:
        """(B, Q, points, cameras, levels, groups): one softmax over all samples, for each group.

        A logit is a query's term plus a camera's, so the softmax splits into two small ones.
        """
        matrices = image_from_lidar.flatten(2)
        cameras = self.camera(matrices.to(queries.dtype))
        by_camera = functional.linear(cameras, self.weights.weight.to(cameras.dtype)).float()
        by_camera = torch.where((matrices != 0).any(-1, keepdim=True), by_camera, -torch.inf)
        by_query = self.weights(queries).float() + by_camera.logsumexp(1, keepdim=True)
        by_query = (
            by_query.unflatten(-1, (-1, self.shape[2])).softmax(2).unflatten(2, self.shape[:2])
        )
        by_camera = by_camera.softmax(1).unflatten(-1, self.shape).permute(0, 3, 1, 2, 4)
        weights = (
            by_query.transpose(2, 3).contiguous()[:, :, :, None] * by_camera.contiguous()[:, None]
        )
        if self.training and self.dropout:
            weights = weights * functional.dropout(
                torch.ones_like(weights[..., :1, :1]), self.dropout
            )
        return weights
