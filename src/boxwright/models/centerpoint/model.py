"""CenterPoint, whole: points to boxes, and points with labels to losses."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from boxwright.errors import require
from boxwright.models.centerpoint.coder import Coder
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.centerpoint.decoder import Decoder
from boxwright.models.centerpoint.flip import FlipTest
from boxwright.models.centerpoint.loss import Criterion
from boxwright.models.centerpoint.network import CenterHead, LinearHead, Neck
from boxwright.models.centerpoint.second_stage import SecondStage
from boxwright.models.centerpoint.skipping import SkippingHead, SkippingNeck, joined
from boxwright.models.detections import Detections
from boxwright.models.lidar.choice import encoder_type
from boxwright.models.lidar.encoder import Capacity
from boxwright.ops import workspace
from boxwright.ops.cell_maps import CellMap

# The logits, what gives the codes at cells, the neck's output, and which frames have points.
_Heads = tuple[Tensor, Callable[[Tensor], Tensor], Tensor, Tensor]


class CenterPoint(nn.Module):
    """Points are (B, N, point_fields) float32, padded with NaN.

    `dtype` is the type that the convolutions run in. Weights, losses and boxes stay float32.
    No method waits for the host, provided that a voxel model is given its `capacity`.
    """

    def __init__(self, config: CenterPointConfig, point_fields: int) -> None:
        super().__init__()
        self.config, self._is_frozen = config, False
        sizes = [len(group) for group in config.groups]
        loss = config.loss
        options = config.double_angle, loss.direction_weight > 0, loss.iou_score_weight > 0
        self.coder = coder = Coder(config.map_grid, config.velocity, *options)
        self.encoder = encoder_type(config)(point_fields, config)
        self.neck = Neck(
            self.encoder.out_channels, config.neck, config.stride, config.encoder_stride
        )
        width = self.neck.out_channels
        self.head = (
            CenterHead(width, config.head_channels, sizes, coder.widths, config.box_gain)
            if config.head == "branches"
            else LinearHead(width, sizes, coder.widths)
        )
        self.criterion = Criterion(sizes, coder, loss)
        self.decoder = Decoder(sizes, coder, config.decode)
        second = config.second_stage
        self.second_stage = SecondStage(width, coder.grid, second) if second.enabled else None

    def forward(
        self,
        points: Tensor,
        dtype: torch.dtype = torch.float32,
        capacity: Capacity | None = None,
        flip: FlipTest | None = None,
    ) -> Detections:
        """A frame with no point in range has no boxes. With `flip`, `points` are its `views`."""
        found, features = self.proposals(points, dtype, capacity, flip)
        return found if self.second_stage is None else self.second_stage(features, found)

    def proposals(
        self,
        points: Tensor,
        dtype: torch.dtype,
        capacity: Capacity | None,
        flip: FlipTest | None = None,
    ) -> tuple[Detections, Tensor]:
        """The first stage's boxes, and the features that a second stage needs."""
        skips = self._is_frozen and torch.is_inference_mode_enabled() and _is_served(points, dtype)
        heads = self._skipping_heads if skips else self._heads
        logits, codes_at, features, seen = heads(points, dtype, capacity)
        if flip:
            logits = flip.logits(logits)
            codes_at = partial(flip.codes, codes_at)
        found = self.decoder(logits, codes_at, sparing=skips)
        frames = len(logits)
        labels = torch.where(seen[:frames, None], found.labels, -1)
        return found._replace(labels=labels), features[:frames]

    def fold(self, dtype: torch.dtype) -> None:
        self._is_frozen = True

    def _heads(self, points: Tensor, dtype: torch.dtype, capacity: Capacity | None) -> _Heads:
        features, seen = self.features(points, dtype, capacity)
        logits, shared = self.head(features)
        return logits, partial(self.head.boxes, shared), features, seen

    def _skipping_heads(
        self, points: Tensor, dtype: torch.dtype, capacity: Capacity | None
    ) -> _Heads:
        cells, seen = self._encoded(points, dtype, capacity)
        cells = cells if isinstance(cells, CellMap) else CellMap.without_zeros(cells.float())
        parts = workspace.kept(partial(SkippingNeck, self.neck), self.neck)(cells)
        head = self.head
        if isinstance(head, LinearHead):
            logits, features = head(joined(parts))
            return logits, partial(head.boxes, features), features, seen
        logits, codes_at = workspace.kept(partial(SkippingHead, head, len(parts)), head)(parts)
        return logits, codes_at, logits[:, :0] if self.second_stage is None else joined(parts), seen

    def losses(
        self,
        points: Tensor,
        boxes: Tensor,
        labels: Tensor,
        dtype: torch.dtype = torch.float32,
        capacity: Capacity | None = None,
        heat_only: bool = False,
    ) -> dict[str, Tensor]:
        """The first stage's named scalars, to be summed.

        `boxes` are (B, M, 9), and `labels` (B, M) are padded with -1.
        """
        targets = self.criterion.targets(boxes, labels)
        logits, shared = self.head(self.features(points, dtype, capacity)[0])
        cells = targets.cells.flatten(1)[:, None].expand(-1, len(self.config.groups), -1)
        codes = None if heat_only else self.head.boxes(shared, cells)
        return {name: term.sum() for name, term in self.criterion(logits, codes, targets).items()}

    def features(
        self, points: Tensor, dtype: torch.dtype, capacity: Capacity | None = None
    ) -> tuple[Tensor, Tensor]:
        """The neck's output, and whether each frame has a point in range."""
        maps, seen = self._encoded(points, dtype, capacity)
        return self.neck(maps), seen

    def _encoded(
        self, points: Tensor, dtype: torch.dtype, capacity: Capacity | None
    ) -> tuple[Tensor | CellMap, Tensor]:
        if _is_served(points, dtype) and (sparse := self.encoder.occupied(points, capacity)):
            return sparse
        encoded = self.encoder(points, dtype, capacity)
        require(isinstance(encoded, tuple), "an encoder must give its map, and which frames it saw")
        maps, seen = encoded
        sides = (side // self.encoder.stride for side in self.config.pillar_grid.shape)
        expected = self.encoder.out_channels, *sides
        require(
            maps.shape[1:] == expected,
            f"the encoder's map has the shape {tuple(maps.shape[1:])}, but its out_channels and "
            f"stride say {expected}",
        )
        return maps, seen


def _is_served(points: Tensor, dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and workspace.serves(points)
