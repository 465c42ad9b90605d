"""Everything that differs from one kind of detector to another."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from boxwright.data import Dataset
from boxwright.engine.distributed.world import World
from boxwright.engine.inference.detector import Detector, RunOptions
from boxwright.engine.inference.network import Exported, Network
from boxwright.engine.recipe import Recipe
from boxwright.engine.training.batches import Batches
from boxwright.engine.training.objective import Objective
from boxwright.errors import require
from boxwright.models.settings import ModelSettings


class Method[S: ModelSettings, M: nn.Module](ABC):
    """How a recipe's model is built, fed, trained, run and exported."""

    settings_type: ClassVar[type[ModelSettings]]  # of the recipe's `model` section

    def __init__(self, recipe: Recipe[S], point_fields: tuple[str, ...] = ()) -> None:
        self.recipe = recipe
        self.config = recipe.model
        self.point_fields = point_fields

    @abstractmethod
    def build(self) -> M:
        """A model to load weights into. Nothing is downloaded."""

    def start(self, dataset: Dataset, seed: int) -> M:
        """The model before its first step, with any pretrained weights and the dataset's priors."""
        return self.build()

    def given_weights(self, first_stage: Path | None) -> tuple[dict[str, Tensor], str]:
        """Those that a run takes from the finished model `first_stage`, and a digest of that."""
        require(first_stage is None, f"{self.recipe.kind} has no second stage to train")
        return {}, ""

    @abstractmethod
    def batches(
        self, dataset: Dataset, seed: int, world: World, device: torch.device
    ) -> Batches: ...

    @abstractmethod
    def objective(self, model: M, dtype: torch.dtype) -> Objective: ...

    @abstractmethod
    def network(self, model: M, dtype: torch.dtype) -> Network: ...

    @abstractmethod
    def detector(self, model: M | Exported, options: RunOptions) -> Detector: ...
