"""Running a step over and over: as a CUDA graph, or on a CPU with its memory kept."""

import ctypes
import os
import platform
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Step = Callable[..., Sequence[Tensor]]


def replayed(step: Step, device: torch.device) -> Step:
    """On a GPU, `step` as a graph for each set of input shapes. On a CPU, `step` itself.

    The step must not wait for the host, and must change its state only in place. Each call runs it
    exactly once. The inputs may be on any device.
    """
    if device.type == "cuda":
        return _Graphs(step, device)
    _keep_freed_memory()
    return step


def _keep_freed_memory() -> None:
    """Have glibc reuse large blocks, as PyTorch does on a GPU, unless the user has tuned it.

    By default it unmaps each freed feature map, and faulting the pages in again takes a quarter to
    a half of a step.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, 2**31 - 1)


class _Graphs:
    def __init__(self, step: Step, device: torch.device) -> None:
        self._step, self._device = step, device
        self._stream = torch.cuda.Stream(device)
        # One pool serves all graphs: they never overlap, and results are copied out at once.
        self._pool = torch.cuda.graph_pool_handle()
        self._inputs: dict[tuple[torch.Size, ...], list[Tensor]] = {}
        self._graphs: dict[
            tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, Sequence[Tensor]]
        ] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        key = tuple(tensor.shape for tensor in inputs)
        with torch.cuda.device(self._device):
            if key not in self._inputs:
                self._inputs[key] = [tensor.to(self._device, copy=True) for tensor in inputs]
                return self._warm_up(self._inputs[key])
            for fixed, tensor in zip(self._inputs[key], inputs, strict=True):
                fixed.copy_(tensor, non_blocking=True)
            if key not in self._graphs:
                graph = torch.cuda.CUDAGraph()
                # Other threads, such as the loader's, may use CUDA during the capture.
                with torch.cuda.graph(
                    graph, self._pool, self._stream, capture_error_mode="thread_local"
                ):
                    self._graphs[key] = graph, self._step(*self._inputs[key])
            graph, outputs = self._graphs[key]
            graph.replay()
            return [tensor.clone() for tensor in outputs]

    def _warm_up(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        """The first call with new shapes runs eagerly, to compile kernels and tune convolutions."""
        self._stream.wait_stream(torch.cuda.current_stream())
        tuned, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            with torch.cuda.stream(self._stream):
                outputs = self._step(*inputs)
        finally:
            torch.backends.cudnn.benchmark = tuned
        torch.cuda.current_stream().wait_stream(self._stream)
        return [tensor.clone() for tensor in outputs]
