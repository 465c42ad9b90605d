"""A detector's whole step on tensors alone: what replays on a GPU, and what is exported."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from boxwright.engine.graphs.graph import Step
from boxwright.models.layers import frozen

FOUND = "boxes", "scores", "labels"


class Exported(NamedTuple):
    """A network that runs outside PyTorch. It takes and gives tensors on the CPU."""

    run: Step
    runtime: str  # what runs it and where, in words
    outputs: tuple[str, ...]
    cameras: int = 0  # how many a multi-camera network takes


class Network(nn.Module, ABC):
    """`forward` takes `inputs` and gives `outputs`, for a batch of one frame. Label -1 marks a row
    that is not used.
    """

    inputs: ClassVar[tuple[str, ...]]
    outputs: ClassVar[tuple[str, ...]] = FOUND
    dynamic_axes: ClassVar[Mapping[str, int]] = {}  # an input's axis that may have any length
    tables: ClassVar[tuple[tuple[str, ...], ...]] = (FOUND,)  # outputs that share their rows
    carried: ClassVar[Mapping[str, str]] = {}  # inputs that are the last frame's outputs
    why_not_exported = ""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model: Any = frozen(model, dtype)
        self.dtype = dtype

    @abstractmethod
    def example_inputs(self, seed: int, cameras: int) -> list[Tensor]:
        """To trace and to check an export. Noise everywhere keeps the scores from being equal."""
