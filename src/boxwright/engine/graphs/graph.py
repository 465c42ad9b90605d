"""One CUDA graph: capturing it, replaying it, and clearing up after a capture that failed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from boxwright.console import first_line
from boxwright.engine import devices

Step = Callable[..., Sequence[Tensor]]

# After a failed capture, PyTorch's allocators may still point to the graph's object.
_ABANDONED: list[torch.cuda.CUDAGraph] = []


class Graph:
    """A step on fixed `inputs`, which every replay overwrites."""

    def __init__(self, inputs: Sequence[Tensor], device: torch.device) -> None:
        self.inputs = [tensor.to(device, copy=True, non_blocking=True) for tensor in inputs]
        self.captured = False
        self._device = device

    def capture(self, step: Step, stream: torch.cuda.Stream, pool: Any) -> str:
        """Returns why it failed, or "". This thread must have just run the step on `stream`:
        cuDNN and cuBLAS keep their handles and plans by thread, and cannot make them in a capture.
        """
        self._graph = torch.cuda.CUDAGraph()
        generator = devices.generator_of(self._device)
        spare = generator.clone_state() if self._device.type == "cuda" else None
        try:
            # The outer context puts the stream back, which the inner one does not if it fails.
            # Other threads, such as the loader's, may use CUDA meanwhile.
            with (
                torch.cuda.stream(stream),
                torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"),
            ):
                self._outputs = step(*self.inputs)
        except Exception as error:  # the step has just run, so the capture is the cause
            if spare is not None:
                generator.graphsafe_set_state(spare)  # its own state still expects a capture
            return first_line(error.__context__ or error)
        self.captured = True
        return ""

    def replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for fixed, tensor in zip(self.inputs, inputs, strict=True):
            fixed.copy_(tensor, non_blocking=True)
        self._graph.replay()
        return [tensor.clone() for tensor in self._outputs]

    def abandon(self, pool: Any) -> None:
        """After a failed capture, and once the pool's other graphs are gone, free its memory.

        PyTorch does all of this, part of it or none, by its version.
        """
        _ABANDONED.append(self._graph)
        self._graph.reset()
        index = torch.cuda.current_device()
        with suppress(RuntimeError):  # if the allocator has already been told
            torch._C._cuda_endAllocateToPool(index, pool)
        torch.cuda.empty_cache()
        left = [s for s in torch.cuda.memory_snapshot() if tuple(s["segment_pool_id"]) == pool]
        if any(not segment["active_size"] for segment in left):  # which only a held pool keeps
            torch._C._cuda_releasePool(index, pool)
            torch.cuda.empty_cache()
