"""Carrying a trained model's weights into another, whose classes and shapes may differ."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from boxwright.engine.model_file import State
from boxwright.geometry.boxes import class_key


def places_of(names: Sequence[str], among: Sequence[str]) -> list[int]:
    """Where each class or field is among the others, in any letter case, or -1."""
    known = {class_key(name): place for place, name in enumerate(among)}
    return [known.get(class_key(name), -1) for name in names]


def picked(values: Tensor, places: Sequence[int], axis: int = 0, fill: float = torch.nan) -> Tensor:
    """The slices at these places, with `fill` for -1. NaN stands for a value that starts afresh."""
    spare = torch.full_like(values.narrow(axis, 0, 1), fill)
    return torch.cat([spare, values], axis).index_select(axis, torch.tensor(places) + 1)


def class_rows(weights: State, layer: str, places: Sequence[int]) -> State:
    """A layer with an output for each class. A new class starts as a faint mean of the others,
    which already tells objects from background.
    """
    weight, bias = weights[f"{layer}.weight"], weights[f"{layer}.bias"]
    rows = torch.tensor(places)  # -1 is the row that is added here
    return {
        f"{layer}.weight": torch.cat([weight, weight.mean(0, keepdim=True)])[rows],
        f"{layer}.bias": torch.cat([bias, bias.mean(0, keepdim=True) - 1])[rows],
    }


def take_over(model: nn.Module, weights: State) -> tuple[float, list[str]]:
    """Load all that has the model's names and shapes, but for NaN. Returns the share of its
    parameters that this makes, and the layers that get nothing or only some.
    """
    state, taken, fresh = model.state_dict(), 0, []
    parameters = dict(model.named_parameters())
    for name, own in state.items():
        given = weights.get(name)
        known = torch.zeros_like(own, dtype=torch.bool)
        if given is not None and given.shape == own.shape:
            known = ~given.isnan()
            own.copy_(given.where(known, own))
        if name in parameters:
            taken += int(known.sum())
            fresh += [".".join(name.split(".")[:-1][:2]) or name] * (not known.all())
    return taken / max(1, sum(map(Tensor.numel, parameters.values()))), list(dict.fromkeys(fresh))
