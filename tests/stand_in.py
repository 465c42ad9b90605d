"""A stand-in for CUDA graphs on a CPU.

A capture records each operator and kernel with the tensors that it got, and a replay repeats them
with none of the Python between. Like CUDA's, a capture refuses to read a value on the host, to
take one from it, or to start on a thread that has not run before. Memory that a step leaves
unfilled is poisoned in each replay.
"""

import threading
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from boxwright.engine import devices
from boxwright.ops import cpu, dispatch, probe

_NOT_CAPTURABLE = "_local_scalar_dense", "nonzero", "lift_fresh", "masked_select"
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def is_composite(operator):
    """Whether it only calls others. A mode meets such operators in inference mode."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), COMPOSITE)


@contextmanager
def absent_cuda(**functions):
    """The engine takes every device for a GPU, and `torch.cuda` does these things or nothing."""
    stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=lambda: None)
    idle = {
        **dict.fromkeys(("Stream", "current_stream"), lambda *_: stream),
        **dict.fromkeys(("stream", "device"), lambda _: nullcontext()),
        **dict.fromkeys(("synchronize", "empty_cache"), lambda *_: None),
        **{"graph_pool_handle": object, "current_device": int, "memory_snapshot": list},
    }
    with ExitStack() as patches:
        patches.enter_context(patch.multiple(torch.cuda, **idle | functions))
        patches.enter_context(patch("torch._C._cuda_endAllocateToPool", create=True))
        patches.enter_context(patch.object(devices, "is_gpu", lambda _: True))
        patches.enter_context(patch.object(probe, "triton_problem", lambda _: ""))
        yield


class Graph:
    def __init__(self, gpu):
        self.gpu, self.tape = gpu, []
        gpu.alive.add(self)

    def replay(self):
        self.gpu.replays += 1
        with torch.inference_mode():
            for action in self.tape:
                action()

    def reset(self):
        self.tape.clear()


class _Recorder(TorchDispatchMode):
    def __init__(self, tape):
        super().__init__()
        self.tape = tape

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name, options = operator.overloadpacket.__name__, options or {}
        if name in _NOT_CAPTURABLE:
            raise RuntimeError(f"operation not permitted when stream is capturing: {name}")
        if is_composite(operator):
            with self:
                return operator._op_dk(COMPOSITE, *arguments, **options)
        result = operator(*arguments, **options)
        if operator.is_view or torch.Tag.inplace_view in operator.tags or name == "_unsafe_view":
            return result
        # A graph holds addresses and shapes, whatever later happens to the tensors' objects.
        arguments, options, held = tree_map_only(
            torch.Tensor, lambda tensor: tensor.data, (arguments, options, result)
        )
        if "empty" in name:
            self.tape.append(partial(_poison, held))
        else:
            self.tape.append(partial(_repeat, partial(operator, *arguments, **options), held))
        return result


def _poison(tensor):
    tensor.fill_(torch.nan if tensor.is_floating_point() else 101)


def _repeat(operation, held):
    for place, values in zip(tree_leaves(held), tree_leaves(operation()), strict=True):
        if isinstance(place, torch.Tensor) and place.data_ptr() != values.data_ptr():
            place.copy_(values)


class StandIn:
    """Within `installed`, the engine captures and replays on the CPU. The counts are for tests."""

    def __init__(self):
        self.captures = self.replays = self.most_alive = 0
        self.alive = weakref.WeakSet()
        self._tape, self._warm_threads = None, set()

    @contextmanager
    def installed(self):
        kernels = {name: partial(self._kernel, getattr(cpu, name)) for name in cpu.__all__}
        cuda = {"CUDAGraph": partial(Graph, self), "graph": self.capture, "stream": self._stream}
        with absent_cuda(**cuda), patch.object(dispatch, "cpu", SimpleNamespace(**kernels)):
            yield self

    @contextmanager
    def capture(self, graph, pool, stream, capture_error_mode):
        if threading.get_ident() not in self._warm_threads:
            raise RuntimeError("CUBLAS_STATUS_NOT_INITIALIZED")
        self.captures, self._tape = self.captures + 1, graph.tape
        self.most_alive = max(self.most_alive, len(self.alive))
        try:
            with _Recorder(graph.tape):
                yield
        finally:
            self._tape = None

    @contextmanager
    def _stream(self, _):
        yield
        self._warm_threads.add(threading.get_ident())

    def _kernel(self, kernel, *arguments):
        if self._tape is not None:
            self._tape.append(partial(kernel, *arguments))
        with _disable_current_modes():
            kernel(*arguments)
