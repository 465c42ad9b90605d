"""Sums over all the processes that share a training step."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, distributed

_POOLED: ContextVar[tuple[str, ...]] = ContextVar("pooled", default=())


@contextmanager
def pooling(*kinds: str) -> Iterator[None]:
    """Within this, `pooled` adds up these kinds of sums. The gradients must then be added too."""
    before = _POOLED.set(kinds)
    try:
        yield
    finally:
        _POOLED.reset(before)


def is_pooled(kind: str) -> bool:
    return kind in _POOLED.get()


def pooled(sums: Tensor, kind: str = "counts") -> Tensor:
    """A loss's `counts` or a norm's `moments`, over the whole batch and not only this share."""
    return all_reduced(sums) if is_pooled(kind) else sums


def all_reduced(sums: Tensor) -> Tensor:
    return _Total.apply(sums)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, own: Tensor) -> Tensor:
        distributed.all_reduce(total := own.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return _Total.apply(gradient)
