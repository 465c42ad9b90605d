"""Copies of a step's state and results, to go back to and to compare."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

# A replay may differ from the eager step by this many times what two eager steps differ by, since
# a GPU sums in no fixed order; but by no more than a share of what the step changed.
_NOISES, _LEAST_SHARE, _GREATEST_SHARE = 4, 0.005, 0.5


class Snapshot(NamedTuple):
    """On the host, so that it takes none of the GPU's memory."""

    tensors: dict[str, Tensor]
    random: Tensor

    @classmethod
    def of(
        cls, state: Mapping[str, Tensor], generator: torch.Generator, outputs: Sequence[Tensor] = ()
    ) -> Self:
        named = {**state, **{f"output {k}": tensor for k, tensor in enumerate(outputs)}}
        copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in named.items()}
        return cls(copies, generator.get_state())

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor], generator: torch.Generator) -> None:
        for name, tensor in state.items():
            tensor.copy_(self.tensors[name])
        generator.set_state(self.random)

    def distances(self, other: "Snapshot") -> dict[str, float]:
        """Of each tensor from the other's, or from 0 if the other has none of that name."""
        return {
            name: _distance(tensor, other.tensors.get(name, tensor.new_zeros(())))
            for name, tensor in self.tensors.items()
        }


def allowances(before: Snapshot, eager: Snapshot, again: Snapshot) -> dict[str, float]:
    """How far each tensor may be from `eager`, given two eager steps from the state `before`."""
    changes = eager.distances(before)
    noises = eager.distances(again)
    allowed = {}
    for name, tensor in eager.tensors.items():
        least = _LEAST_SHARE * changes[name] if tensor.is_floating_point() else 0
        allowed[name] = least + min(_NOISES * noises[name], _GREATEST_SHARE * changes[name])
    return allowed


def mismatches(found: Snapshot, eager: Snapshot, allowed: Mapping[str, float]) -> list[str]:
    """The names of the tensors that are too far from the eager step's."""
    return [
        name
        for name, distance in found.distances(eager).items()
        if distance > allowed[name]
        or not torch.equal(found.tensors[name].isfinite(), eager.tensors[name].isfinite())
    ]


def _distance(a: Tensor, b: Tensor) -> float:
    """Euclidean, over the entries that are finite in both."""
    return float(torch.linalg.vector_norm((a.double() - b.double()).nan_to_num_(0, 0, 0)))
