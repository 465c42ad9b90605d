"""The memory that a CPU's steps use again, and within which layers take Boxwright's CPU kernels.

The system's allocator unmaps a large block when it is freed, and faulting its pages in again can
take as long as the convolution that fills them.
"""

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache, wraps
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from boxwright.geometry import Array
from boxwright.ops import dispatch

_KINDS = {getattr(torch, name): np.dtype(name) for name in ("float32", "int32", "int64")}
_SMALL = 1 << 14  # numbers, below which the allocator reuses memory by itself
_LINE = 64
_ACTIVE: ContextVar["Workspace | None"] = ContextVar("workspace", default=None)


class Workspace:
    """Lends blocks, each of which comes back when its last tensor dies. Threads may share it."""

    def __init__(self, frozen: bool = False) -> None:
        """`frozen` says that no weights change while it lasts."""
        self.frozen = frozen
        # By size, each block and its latest loan. A callback at a loan's end could swallow Ctrl+C.
        self._blocks: dict[int, list[Array]] = defaultdict(list)
        self._loans: dict[int, weakref.ref[Array]] = {}
        self._lock = threading.Lock()
        self._caches: dict[Callable[..., Any], Callable[..., Any]] = {}
        self._kept: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Workspace, (self.frozen,)

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def lend(self, shape: Sequence[int], kind: np.dtype[Any], axes: Sequence[int] | None) -> Tensor:
        size = math.prod(shape) * kind.itemsize
        own = 1 << (size - 1).bit_length()
        with self._lock:
            fitting = chain(self._blocks[own], self._blocks[2 * own])
            block = next((b for b in fitting if self._loans[id(b)]() is None), None)
            is_new = block is None
            if block is None:  # untouched pages take no memory, and NumPy asks for huge ones
                block = np.empty(own + _LINE, np.uint8)
                block = block[-block.ctypes.data % _LINE :]
            loan = np.ndarray(shape, kind, block).transpose(axes or range(len(shape)))
            self._loans[id(block)] = weakref.ref(loan)
            if is_new:
                self._blocks[own].append(block)
        return torch.from_numpy(loan)


def serves(x: Tensor) -> bool:
    """Whether a workspace is active, and the CPU's own layers can take this tensor."""
    if _ACTIVE.get() is None or not x.is_cpu or x.dtype != torch.float32:
        return False
    return not torch.is_autocast_enabled("cpu") and not dispatch.uses_triton(x)


def empty(
    like: Tensor,
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
    axes: Sequence[int] | None = None,
) -> Tensor:
    """`like.new_empty`, from the active workspace if there is one, and permuted by any `axes`.

    It is no view, so autograd lets it change in place.
    """
    workspace, dtype = _ACTIVE.get(), dtype or like.dtype
    if workspace and like.is_cpu and dtype in _KINDS and math.prod(shape) >= _SMALL:
        return workspace.lend(shape, _KINDS[dtype], axes)
    fresh = like.new_empty(shape, dtype=dtype)
    return fresh.permute(*axes).data if axes else fresh


def kept[T](make: Callable[[], T], *parts: object) -> T:
    """`make()`, which a frozen workspace remembers for these parts of a network and settings.

    Tensors other than parameters last only for a step, so what they make is not remembered.
    """
    workspace = _ACTIVE.get()
    if workspace is None or not workspace.frozen or Tensor in map(type, parts):
        return make()
    key = tuple(id(part) if isinstance(part, Tensor) else part for part in parts)
    if key not in workspace._kept:
        workspace._kept[key] = parts, make()
    return workspace._kept[key][1]


def cached[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """For tables that follow from shapes. The latest are kept for as long as the workspace."""

    @wraps(function)
    def looked_up(*arguments: P.args, **options: P.kwargs) -> R:
        caches = workspace._caches if (workspace := _ACTIVE.get()) else {}
        if function not in caches:
            caches[function] = lru_cache(64)(function)
        return caches[function](*arguments, **options)

    return looked_up
