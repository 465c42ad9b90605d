"""CenterPoint, whole: points to boxes, and points with labels to losses."""

from functools import partial

import torch
from torch import Tensor, nn

from boxwright.models.centerpoint.coder import Coder
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.centerpoint.decoder import Decoder
from boxwright.models.centerpoint.loss import Criterion
from boxwright.models.centerpoint.network import CenterHead, Neck, PillarEncoder
from boxwright.models.detections import Detections
from boxwright.ops.pillars import group_points


class CenterPoint(nn.Module):
    """Points are (B, N, point_fields) float32, padded with NaN. No method waits for the host.

    `dtype` is the type that the convolutions run in. Weights, losses and boxes stay float32.
    """

    def __init__(self, config: CenterPointConfig, point_fields: int) -> None:
        super().__init__()
        self.config, sizes = config, [len(group) for group in config.groups]
        coder = Coder(config.map_grid, config.velocity, config.double_angle)
        self.encoder = PillarEncoder(
            point_fields, config.encoder_channels, config.pillar_grid, config.field_units
        )
        self.neck = Neck(self.encoder.out_channels, config.neck, config.stride)
        self.head = CenterHead(
            self.neck.out_channels, config.head_channels, sizes, coder.widths, config.box_gain
        )
        self.criterion = Criterion(sizes, coder, config.loss)
        self.decoder = Decoder(sizes, coder, config.decode)

    def forward(self, points: Tensor, dtype: torch.dtype = torch.float32) -> Detections:
        """A frame with no point in range has no boxes."""
        logits, shared, cells = self.maps(points, dtype)
        found = self.decoder(logits, partial(self.head.boxes, shared))
        seen = (cells >= 0).any(1, keepdim=True)
        return found._replace(labels=torch.where(seen, found.labels, -1))

    def losses(
        self, points: Tensor, boxes: Tensor, labels: Tensor, dtype: torch.dtype = torch.float32
    ) -> dict[str, Tensor]:
        """Named scalars to be summed. `boxes` are (B, M, 9); `labels` (B, M), padded with -1."""
        targets = self.criterion.targets(boxes, labels)
        logits, shared, _ = self.maps(points, dtype)
        cells = targets.cells.flatten(1)[:, None].expand(-1, len(self.config.groups), -1)
        codes = self.head.boxes(shared, cells)
        return {name: term.sum() for name, term in self.criterion(logits, codes, targets).items()}

    def maps(self, points: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """The heat logits, the head's shared features, and each point's pillar."""
        cells, features = group_points(points, self.config.pillar_grid)
        logits, shared = self.head(self.neck(self.encoder(cells, features, dtype)))
        return logits, shared, cells
