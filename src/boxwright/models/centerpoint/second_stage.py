"""The second stage: each box is judged and refined from the features under it."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.geometry import Grid
from boxwright.models.box_losses import paired_iou
from boxwright.models.centerpoint.config import SecondStageConfig
from boxwright.models.centerpoint.network import read_cells
from boxwright.models.detections import Detections
from boxwright.models.layers import Linear, norm_relu_rows
from boxwright.models.sync import global_sum

_FOUND, _NEAR, _NEAR_SHARE = (
    0.55,
    0.1,
    0.8,
)  # two IoUs that part the samples, and a share


def features_under(maps: Tensor, boxes: Tensor, grid: Grid) -> Tensor:
    """(B, C, H, W), (B, K, 7) -> (B, K, 5 C): at the centre, front, back, left and right.

    As published, a cell's value lies at its corner. Points off the map read its edge.
    """
    cos = boxes[..., 6:7].cos()
    sin = boxes[..., 6:7].sin()
    along = torch.cat([cos, sin], -1) * boxes[..., 3:4] / 2
    across = torch.cat([-sin, cos], -1) * boxes[..., 4:5] / 2
    points = boxes[..., None, :2] + torch.stack([0 * along, along, -along, across, -across], 2)
    taps = []
    for axis, cells in enumerate(grid.shape[::-1]):
        place = ((points[..., axis] - grid.low[axis]) / grid.cell[axis]).clamp(0, cells - 1)
        first = place.nan_to_num().long()
        both = torch.stack([first, (first + 1).clamp(max=cells - 1)], -1)
        taps.append((both, torch.stack([1 - place.frac(), place.frac()], -1)))
    (columns, by_x), (rows, by_y) = taps
    values = read_cells(maps, (rows[..., None] * grid.shape[1] + columns[..., None, :]).flatten(3))
    shares = (by_y[..., None] * by_x[..., None, :]).flatten(3).to(maps.dtype)
    return (values * shares[..., None]).sum(3).flatten(2)


def residuals(proposals: Tensor, boxes: Tensor) -> Tensor:
    """(..., 7): the centre's shift in the proposal's frame, the sizes' in metres, and the least
    turn that lays one axis on the other.
    """
    change = boxes[..., :7] - proposals[..., :7]
    turn = (change[..., 6:] + math.pi / 2) % math.pi - math.pi / 2
    return torch.cat([_rotated(change, -proposals[..., 6:7]), change[..., 2:6], turn], -1)


def refined(proposals: Tensor, changes: Tensor) -> Tensor:
    """The inverse of `residuals`. A side keeps at least a tenth of its length."""
    centre = proposals[..., :3] + torch.cat(
        [_rotated(changes, proposals[..., 6:7]), changes[..., 2:3]], -1
    )
    size = (proposals[..., 3:6] + changes[..., 3:6]).maximum(proposals[..., 3:6] / 10)
    yaw = (proposals[..., 6:7] + changes[..., 6:7] + math.pi) % (2 * math.pi) - math.pi
    return torch.cat([centre, size, yaw, proposals[..., 7:]], -1)


def _rotated(vectors: Tensor, yaw: Tensor) -> Tensor:
    x = vectors[..., :1]
    y = vectors[..., 1:2]
    cos = yaw.cos()
    sin = yaw.sin()
    return torch.cat([cos * x - sin * y, sin * x + cos * y], -1)


def sampled(overlaps: Tensor, real: Tensor, count: int) -> Tensor:
    """(B, count) rows of the (B, K) proposals, drawn at random by their IoU with a label.

    Up to half are finds. Of the rest, 80% are near misses, or as many as there are. A kind that
    has too few for its places repeats them.
    """
    kinds = (overlaps < _FOUND).long() + (overlaps < _NEAR)
    kinds = torch.where(real, kinds, 3)
    order = (2 * kinds + torch.rand_like(overlaps)).argsort(1)
    found, near, far = ((kinds == kind).sum(1, keepdim=True) for kind in range(3))
    finds = torch.where(near + far > 0, found.clamp(max=count // 2), count)
    nears = torch.where(far > 0, ((count - finds) * _NEAR_SHARE).long().minimum(near), count)
    slot = torch.arange(count, device=overlaps.device)
    miss = slot - finds
    misses = torch.where(
        miss < nears, miss % near.clamp(min=1), near + (miss - nears) % far.clamp(min=1)
    )
    return order.gather(1, torch.where(miss < 0, slot % found.clamp(min=1), found + misses))


class _Layers(nn.Module):
    """Two of linear, batch norm and ReLU, with dropout between. Padding enters no statistic."""

    def __init__(self, inputs: int, config: SecondStageConfig) -> None:
        super().__init__()
        width = config.channels
        self.linears = nn.ModuleList(Linear(n, width, bias=False) for n in (inputs, width))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(2))
        self.dropouts = nn.ModuleList([nn.Dropout(config.dropout), nn.Identity()])

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        for linear, norm, dropout in zip(self.linears, self.norms, self.dropouts, strict=True):
            x = dropout(norm_relu_rows(norm, linear(x) * real, real.sum(), packed=False))  # type: ignore[arg-type]
        return x


class SecondStage(nn.Module):
    def __init__(self, inputs: int, grid: Grid, config: SecondStageConfig) -> None:
        super().__init__()
        self.grid, self.config = grid, config
        self.shared = _Layers(5 * inputs, config)
        self.towers = nn.ModuleList(_Layers(config.channels, config) for _ in range(2))
        self.confidence, self.change = (nn.Linear(config.channels, width) for width in (1, 7))
        nn.init.normal_(self.change.weight, std=0.001)
        nn.init.zeros_(self.change.bias)

    def forward(self, maps: Tensor, found: Detections) -> Detections:
        """`maps` are the neck's output. Nothing is suppressed again."""
        logits, changes = self._judge(maps, found.boxes, found.labels >= 0)
        scores = (found.scores * logits.sigmoid()).sqrt()
        return Detections(refined(found.boxes, changes), scores, found.labels)

    def losses(
        self, maps: Tensor, found: Detections, boxes: Tensor, labels: Tensor
    ) -> dict[str, Tensor]:
        """Each proposal is paired with the label of its class that it overlaps most."""
        pairs = torch.broadcast_tensors(found.boxes[:, :, None, :7], boxes[:, None, :, :7])
        same = found.labels[:, :, None] == labels[:, None]
        overlaps, partners = torch.where(same, paired_iou(*pairs), 0).max(2)
        rows = sampled(overlaps, found.labels >= 0, self.config.samples)
        overlaps = overlaps.gather(1, rows)
        real = found.labels.gather(1, rows) >= 0
        proposals = found.boxes.take_along_dim(rows[..., None], 1)
        truth = boxes.take_along_dim(partners.gather(1, rows)[..., None], 1)

        logits, changes = self._judge(maps, proposals, real)
        confidence = functional.binary_cross_entropy_with_logits(
            logits, (2 * overlaps - 0.5).clamp(0, 1), reduction="none"
        )
        close = real & (overlaps > _FOUND)
        errors = torch.where(close[..., None], changes - residuals(proposals, truth), 0).abs()
        judged, refined = global_sum(torch.stack([real.sum(), close.sum()])).clamp(min=1)
        return {
            "confidence": (confidence * real).sum() / judged,
            "refinement": errors.sum() / refined,
        }

    def _judge(self, maps: Tensor, boxes: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """Confidence logits (B, K) and residuals (B, K, 7)."""
        rows = real.view(-1, 1)
        shared = self.shared(features_under(maps, boxes, self.grid).flatten(0, 1), rows)
        trust, shape = (tower(shared, rows).float() for tower in self.towers)
        return self.confidence(trust).view(real.shape), self.change(shape).view(*real.shape, 7)
