"""All-reduced sums, over the processes that share a training step."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, distributed

_SYNCED: ContextVar[tuple[str, ...]] = ContextVar("synced", default=())


@contextmanager
def syncing(*kinds: str) -> Iterator[None]:
    """Within this, `global_sum` all-reduces these kinds of sums. Gradients must follow."""
    before = _SYNCED.set(kinds)
    try:
        yield
    finally:
        _SYNCED.reset(before)


def is_synced(kind: str) -> bool:
    return kind in _SYNCED.get()


def global_sum(sums: Tensor, kind: str = "counts") -> Tensor:
    """A loss's `counts` or a norm's `moments`, over the whole batch and not only this share."""
    return _AllReduce.apply(sums) if is_synced(kind) else sums


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, own: Tensor) -> Tensor:
        total = own.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return _AllReduce.apply(gradient)
