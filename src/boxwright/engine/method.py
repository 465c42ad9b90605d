"""Everything that differs from one kind of detector to another."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from boxwright.data import Dataset
from boxwright.engine.distributed.world import World
from boxwright.engine.header import Header
from boxwright.engine.inference.detector import Detector, RunOptions
from boxwright.engine.inference.network import Exported, Network
from boxwright.engine.model_file import State
from boxwright.engine.recipe import Recipe
from boxwright.engine.training.batches import Batches
from boxwright.engine.training.objective import Objective
from boxwright.errors import require
from boxwright.models.settings import ModelSettings


class Trained[M: nn.Module](NamedTuple):
    """A model that a run starts from."""

    path: Path
    header: Header
    model: M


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

    def start_from(self, source: Trained[M], dataset: Dataset, seed: int) -> tuple[M, State]:
        """To fine-tune: a model as from `start`, and the source's weights arranged for it.

        Those with its names and shapes are taken over, but for NaN.
        """
        return self.start(dataset, seed), source.model.state_dict()

    def changes_for(
        self, source: Trained[M], dataset: Dataset, new_classes: Sequence[str]
    ) -> dict[str, Any]:
        """The recipe's keys that must change, for a trained model to go on with this dataset."""
        has_key = "classes" in self.config.__struct_fields__ and new_classes
        return {"model.classes": [*self.config.classes, *new_classes]} if has_key else {}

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
