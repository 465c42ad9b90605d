"""CenterPoint, as the engine sees it."""

from pathlib import Path

import torch
from torch import Tensor

from boxwright.data import Dataset
from boxwright.detectors.centerpoint.batches import PointBatches
from boxwright.detectors.centerpoint.detector import LidarDetector
from boxwright.detectors.centerpoint.first_stage import read_first_stage
from boxwright.detectors.centerpoint.network import LidarNetwork
from boxwright.detectors.centerpoint.objectives import PointObjective, SecondStageObjective
from boxwright.engine import devices
from boxwright.engine.distributed.world import World
from boxwright.engine.inference.detector import Detector, RunOptions
from boxwright.engine.inference.network import Exported, Network
from boxwright.engine.method import Method
from boxwright.engine.training.batches import Batches
from boxwright.engine.training.objective import Objective
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.centerpoint.model import CenterPoint


class CenterPointMethod(Method[CenterPointConfig, CenterPoint]):
    settings_type = CenterPointConfig

    def build(self) -> CenterPoint:
        return CenterPoint(self.config, len(self.point_fields))

    def given_weights(self, first_stage: Path | None) -> tuple[dict[str, Tensor], str]:
        return read_first_stage(first_stage, self.recipe, self.point_fields)

    def batches(self, dataset: Dataset, seed: int, world: World, device: torch.device) -> Batches:
        return PointBatches(dataset, self.recipe, seed, world, fixed_shapes=devices.is_gpu(device))

    def objective(self, model: CenterPoint, dtype: torch.dtype) -> Objective:
        if model.second_stage:
            return SecondStageObjective(model, dtype)
        return PointObjective(model, dtype, self.recipe.train)

    def network(self, model: CenterPoint, dtype: torch.dtype) -> Network:
        return LidarNetwork(model, self.point_fields, dtype)

    def detector(self, model: CenterPoint | Exported, options: RunOptions) -> Detector:
        return LidarDetector(self, model, options)


METHOD = CenterPointMethod
