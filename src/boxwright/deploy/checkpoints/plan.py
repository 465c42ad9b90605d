"""Which of a checkpoint's tensors make each of ours."""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from boxwright.errors import InputError, require

_COUNTER = "num_batches_tracked"


class Plan:
    """Collects rules first, so that every tensor that is missing or left over can be named."""

    def __init__(self, model: nn.Module, theirs: Mapping[str, Tensor]) -> None:
        self.model = model
        self.ours = model.state_dict()
        self.theirs = {name: t for name, t in theirs.items() if not name.endswith(_COUNTER)}
        self._rules: dict[str, tuple[tuple[str, ...], Callable[..., Tensor]]] = {}
        self._fixed: dict[str, Tensor] = {}
        self._unused: set[str] = set()

    def tensor(self, ours: str, *theirs: str, make: Callable[..., Tensor] = torch.clone) -> None:
        self._rules[ours] = theirs, make

    def keep(self, ours: str) -> None:
        """Ours has no counterpart, and stays as the model was built."""
        self.tensor(ours, make=lambda: self.ours[ours])

    def module(self, ours: str, theirs: str) -> None:
        """Both have the same tensors under these prefixes."""
        for name in self.ours:
            if name.startswith(f"{ours}.") and not name.endswith(_COUNTER):
                self.tensor(name, theirs + name.removeprefix(ours))

    def expect(self, theirs: str, value: Tensor) -> None:
        """Theirs is a constant in our model."""
        self._fixed[theirs] = value

    def ignore(self, *prefixes: str) -> None:
        self._unused |= {name for name in self.theirs if name.startswith(prefixes)}

    def apply(self) -> None:
        """Load the model. Nothing may be missing, left over, or of another shape."""
        needed = {name for names, _ in self._rules.values() for name in names} | set(self._fixed)
        problems = {
            "missing": needed - set(self.theirs),
            "left over": set(self.theirs) - needed - self._unused,
            "not finite": {
                n for n in needed & set(self.theirs) if not self.theirs[n].isfinite().all()
            },
        }
        found = [f"{problem}: {_listed(names)}" for problem, names in problems.items() if names]
        require(not found, "; ".join(found))
        for name, value in self._fixed.items():
            given = self.theirs[name].float()
            same = given.shape == value.shape and torch.allclose(given, value, atol=1e-3)
            require(
                same, f"{name} differs from the published constant, which the model has built in"
            )
        state = {name: self._made(name) for name in self.ours if not name.endswith(_COUNTER)}
        self.model.load_state_dict(self.ours | state)

    def _made(self, ours: str) -> Tensor:
        names, make = self._rules[ours]
        try:
            made = make(*(self.theirs[name].float() for name in names))
            if made.shape == self.ours[ours].shape:
                return made
        except (RuntimeError, IndexError):
            pass
        shapes = (f"{name} {tuple(self.theirs[name].shape)}" for name in names)
        raise InputError(f"{_listed(shapes)} cannot make {ours} {tuple(self.ours[ours].shape)}")


def _listed(names: Iterable[str], most: int = 40) -> str:
    names = sorted(names)
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
