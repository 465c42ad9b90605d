"""What a training step minimises: a model's losses on one batch."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from boxwright.engine.recipe import TrainConfig


class ParameterGroup(NamedTuple):
    parameters: Iterable[nn.Parameter]
    rate: float = 1.0  # a share of the learning rate


class Objective(ABC):
    """Calling it with a batch gives named scalars, to be summed. It must not wait for the host.

    `state` is carried on, and is in checkpoints. It has a row for each frame of a step, and `rows`
    are those of the pass in hand.
    """

    batch_type: ClassVar[Any]  # the named tuple that its `Batches` make

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.model: Any = model
        self.dtype = dtype
        self.state: dict[str, Tensor] = {}
        self.rows = slice(None)

    @abstractmethod
    def __call__(self, batch: Any) -> dict[str, Tensor]: ...

    def parameter_groups(self, config: TrainConfig) -> dict[str, ParameterGroup]:
        """Those that do not learn at the plain rate. A frozen parameter never changes."""
        return {}

    def advance(self, config: TrainConfig, progress: float) -> None:
        """Prepare for the step that ends this share of the run."""
        if self.model.training and progress > config.batch_norm_until:
            self.model.eval()

    def mode(self) -> Hashable:
        """All that decides a step's work, other than tensors. A graph serves one mode."""
        return self.model.training

    def own_decay(self) -> list[tuple[Tensor, float]]:
        """Views of weights that decay further, each with its rate."""
        return []
