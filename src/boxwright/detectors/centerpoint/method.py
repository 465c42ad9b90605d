"""CenterPoint, as the engine sees it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from boxwright.data import Dataset
from boxwright.data.ground import CLEAR_RISE, Ground, ground_of
from boxwright.data.selection import DataConfig
from boxwright.detectors.centerpoint.auto import usual_size
from boxwright.detectors.centerpoint.batches import PointBatches
from boxwright.detectors.centerpoint.detector import LidarDetector
from boxwright.detectors.centerpoint.first_stage import read_first_stage
from boxwright.detectors.centerpoint.inheritance import arranged
from boxwright.detectors.centerpoint.network import LidarNetwork
from boxwright.detectors.centerpoint.objectives import PointObjective, SecondStageObjective
from boxwright.engine import devices
from boxwright.engine.distributed.world import World
from boxwright.engine.inference.detector import Detector, RunOptions
from boxwright.engine.inference.network import Exported, Network
from boxwright.engine.method import Method, Trained
from boxwright.engine.model_file import State
from boxwright.engine.training.batches import Batches
from boxwright.engine.training.objective import Objective
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.centerpoint.model import CenterPoint


class CenterPointMethod(Method[CenterPointConfig, CenterPoint]):
    settings_type = CenterPointConfig

    def build(self) -> CenterPoint:
        return CenterPoint(self.config, len(self.point_fields))

    def start_from(
        self, source: Trained[CenterPoint], dataset: Dataset, seed: int
    ) -> tuple[CenterPoint, State]:
        model, scale = self.build(), dataset.scans.format.intensity_scale
        return model, arranged(source, model, self.point_fields, scale, _rise(source, dataset))

    def changes_for(
        self, source: Trained[CenterPoint], dataset: Dataset, new_classes: Sequence[str]
    ) -> dict[str, Any]:
        """New classes join the last group, which costs less than one of their own."""
        *groups, last = self.config.groups
        stored = {*dataset.point_fields, *dataset.stored_fields}
        asked = [name for name in self.recipe.data.point_fields if name in stored]
        fields = asked or DataConfig().fields_of(dataset)
        rise = np.tile([0, 0, _rise(source, dataset)], 2)
        return {
            "model.point_range": (self.config.point_range + rise).round(6),
            "model.decode.centre_range": (self.config.decode.centre_range + rise).round(6),
            "model.groups": [*groups, [*last, *new_classes]],
            "model.field_units": [usual_size(dataset, name) for name in fields[3:]],
            "model.second_stage.enabled": False,
            "data.point_fields": asked,
        }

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


def _rise(source: Trained[CenterPoint], dataset: Dataset) -> float:
    """By how much the dataset's ground is clearly higher than the source's."""
    theirs, own = source.header.ground, ground_of(dataset)
    if not (theirs and own):
        return 0.0
    rise = round(own.level - Ground(*theirs).level, 1)
    return rise if abs(rise) > CLEAR_RISE else 0.0


METHOD = CenterPointMethod
