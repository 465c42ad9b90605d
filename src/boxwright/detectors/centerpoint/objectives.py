"""What CenterPoint's two stages minimise."""

from collections.abc import Hashable

import torch
from torch import Tensor

from boxwright.detectors.centerpoint.batches import PointBatch, capacity_of
from boxwright.engine.recipe import TrainConfig
from boxwright.engine.training.objective import Objective
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.layers import frozen


class PointObjective(Objective):
    """CenterPoint's first stage."""

    batch_type = PointBatch

    def __init__(self, model: CenterPoint, dtype: torch.dtype, config: TrainConfig) -> None:
        super().__init__(model, dtype)
        self.config, self.heat_only = config, False

    def __call__(self, batch: PointBatch) -> dict[str, Tensor]:
        capacity = capacity_of(batch.capacity)
        return self.model.losses(
            batch.points, batch.boxes, batch.labels, self.dtype, capacity, self.heat_only
        )

    def advance(self, config: TrainConfig, progress: float) -> None:
        super().advance(config, progress)
        self.heat_only = progress <= config.heat_until

    def mode(self) -> Hashable:
        return super().mode(), self.heat_only

    def own_decay(self) -> list[tuple[Tensor, float]]:
        rate = self.config.offset_decay
        return [(weights, rate) for weights in self.model.head.offset_weights() if rate]


class SecondStageObjective(Objective):
    """Trains only the second stage, on what a frozen copy of the first one finds."""

    batch_type = PointBatch

    def __init__(self, model: CenterPoint, dtype: torch.dtype) -> None:
        assert model.second_stage is not None
        super().__init__(model.second_stage, dtype)
        self.first = frozen(model, dtype)

    def __call__(self, batch: PointBatch) -> dict[str, Tensor]:
        found, features = self.first.proposals(
            batch.points, self.dtype, capacity_of(batch.capacity)
        )
        return self.model.losses(features, found, batch.boxes, batch.labels)
