"""Inputs that a graph was not traced on, and the comparison of its outputs with PyTorch's."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from boxwright.engine.inference.network import Network
from boxwright.errors import require

# A tolerance, and the share of the rows that must meet it: a near tie may fall either way.
_STRICT, _LOOSE = (5e-4, 0.9), (0.1, 0.5)


def trials(network: Network, cameras: int) -> Iterator[tuple[Sequence[Tensor], Sequence[Tensor]]]:
    """Fresh inputs, each with what the network gives. The second has the memory of the first."""
    first, second = (network.example_inputs(seed, cameras) for seed in (1, 2))
    outputs = network(*first)
    yield first, outputs
    for name, source in network.carried.items():
        second[network.inputs.index(name)] = outputs[network.outputs.index(source)]
    yield second, network(*second)


def require_same(
    expected: Sequence[Tensor], found: Sequence[Tensor], network: Network, loose: bool = False
) -> None:
    """Rows may come in any order. `loose` is for half precision, in which ranks change freely."""
    ours, theirs = (
        dict(zip(network.outputs, outputs, strict=True)) for outputs in (expected, found)
    )
    tolerance, least = _LOOSE if loose else _STRICT
    shown = [int((outputs["labels"] >= 0).sum()) for outputs in (ours, theirs)]
    require(
        abs(shown[0] - shown[1]) <= 1 + (1 - least) * shown[0],
        f"the exported graph finds {shown[1]} boxes in a trial where the model finds {shown[0]}",
    )
    for table in network.tables:
        if ours[table[0]].numel():
            a, b = (
                torch.cat([torch.atleast_3d(o[n]).double() for n in table], 2)[0]
                for o in (ours, theirs)
            )
            # Rows that tie at a score of 0 are any of the cells that have no peak.
            scored = ours["scores"][0] != 0 if "scores" in table else torch.tensor(False)
            a = a[scored] if scored.any() else a
            a = a.unique(dim=0)  # a row that is not used repeats another
            gaps = torch.cdist(a, b, torch.inf).nan_to_num(torch.inf).amin(1)
            share = (gaps <= tolerance * (1 + a.abs().amax(1) / 50)).double().mean()
            require(
                share >= least,
                f"the exported graph's {table[0]} differ from the model's in a trial: "
                f"only {share:.0%} of the rows agree",
            )
