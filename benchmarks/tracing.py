"""Runs the product's GPU path on meta tensors, and records its launches, waits and memory."""

import sys
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import allocator, costs
from boxwright.engine import devices
from boxwright.engine.graphs import replay
from boxwright.engine.inference import detector
from boxwright.models.smoke import model as smoke
from boxwright.models.sparsedrive import model as sparsedrive
from boxwright.ops.gpu import formulas

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from stand_in import COMPOSITE, absent_cuda, is_composite

GPU = torch.device("meta")

_NO_LAUNCH = "empty", "new_empty", "_unsafe_view", "detach", "lift_fresh", "resize_"


class Trace(TorchDispatchMode):
    """`launches` and `host_seconds` are since `restart`. Memory is in bytes."""

    def __init__(self, filled=None):
        """`filled` is as for `costs.of_kernel`."""
        super().__init__()
        self._filled = filled or {}
        self.live = self.most_live = self.most_needed = 0
        self._pools = {None: allocator.Pool(), "side stream": allocator.Pool()}
        self._pool, self._storages, self._graphs = None, set(), {}
        self.restart()

    def restart(self):
        self.launches, self.waits, self.host_seconds = [], 0, 0

    @property
    def seconds(self):
        """The GPU runs behind the host, so the slower of the two sets the pace."""
        on_gpu = sum(cost.seconds for cost in self.launches)
        return max(on_gpu, self.host_seconds) + self.waits * costs.WAIT

    @contextmanager
    def installed(self):
        stream = SimpleNamespace(wait_stream=lambda _: None, synchronize=self._wait)
        cuda = {"CUDAGraph": lambda: _Graph(self), "graph": self._capture, "stream": self._stream}
        cuda |= {"current_stream": lambda *_: stream, "empty_cache": self._empty_cache}
        changes = (
            absent_cuda(**cuda),
            patch.object(type(formulas.lanes), "run", lambda *a, **k: self._launch(*a, **k)),
            patch.multiple(devices, _has_bfloat16=lambda _: True, device_name=str),
            patch.multiple(replay, allowances=lambda *_: {}, mismatches=lambda *_: []),
            patch.object(detector, "pick_device", torch.device),
            patch.object(smoke, "computing_in", _autocast),
            patch.object(sparsedrive, "computing_in", _autocast),
            patch.multiple(functional, scaled_dot_product_attention=_attention, dropout=_dropout),
        )
        with ExitStack() as stack:
            for change in *changes, self:
                stack.enter_context(change)
            yield self

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name, options = operator.overloadpacket.__name__, options or {}
        inputs = _tensors((arguments, options))
        if any(t.is_meta for t in inputs) and is_composite(operator):
            with self:
                return operator._op_dk(COMPOSITE, *arguments, **options)
        result = self._result(operator, name, arguments, options)
        outputs = _tensors(result)
        if not any(tensor.is_meta for tensor in inputs + outputs):
            return result
        for tensor in outputs:
            self._allocate(tensor)
        idle = operator.is_view or torch.Tag.inplace_view in operator.tags
        if not idle and not name.startswith(_NO_LAUNCH) and any(t.numel() for t in outputs):
            cost = costs.of_operator(operator, arguments, options, result, inputs, outputs)
            self.launches.append(cost)
            self.host_seconds += costs.EAGER_OPERATOR
        return result

    def _result(self, operator, name, arguments, options):
        """With the layout that cuDNN would give it. What the host reads is all ones."""
        first = arguments[0] if arguments else None
        on_gpu = isinstance(first, torch.Tensor) and first.is_meta
        if on_gpu and name == "_to_copy" and options.get("device") == torch.device("cpu"):
            self.waits += not options.get("non_blocking")
            return torch.ones((), dtype=options.get("dtype", first.dtype)).expand(first.shape)
        if on_gpu and name == "_local_scalar_dense":
            self._wait()
            return 1
        if on_gpu and name == "index" and arguments[1][0] is not None:
            (index, *_) = arguments[1]
            if index.dtype == torch.bool:
                self._wait()
                self.launches.append(costs.Cost("nonzero", 3, 0, 3 * costs.LAUNCH))
                self.host_seconds += 2 * costs.EAGER_OPERATOR
                return first.new_empty(index.numel(), *first.shape[index.ndim :])
        result = operator(*arguments, **options)
        maps = [t for t in _tensors(arguments) if t.is_meta and costs.channels_last(t)]
        if maps and name.startswith(("convolution", "native_batch_norm", "upsample", "max_pool")):
            return tree_map_only(torch.Tensor, _as_channels_last, result)
        return result

    def _wait(self):
        self.waits += 1

    def _launch(self, kernel, *arguments, **_):
        given = dict(zip(kernel.arg_names, arguments, strict=False))
        self.launches.append(costs.of_kernel(kernel.fn.__name__, given, self._filled))
        self.host_seconds += costs.EAGER_KERNEL

    @contextmanager
    def _stream(self, _):
        outer, self._pool = self._pool, "side stream"
        try:
            yield
        finally:
            self._pool = outer

    @contextmanager
    def _capture(self, graph, pool, *_, **__):
        self._empty_cache()
        self._pools.setdefault(pool, allocator.Pool(held=True))
        self._graphs.setdefault(pool, weakref.WeakSet()).add(graph)
        outer, host_seconds = self.launches, self.host_seconds
        self._pool, self.launches = pool, graph.launches
        try:
            yield
        finally:
            self._pool, self.launches, self.host_seconds = None, outer, host_seconds

    def _empty_cache(self):
        for handle, pool in self._pools.items():
            pool.held = bool(self._graphs.get(handle))
            pool.empty_cache()

    def _allocate(self, tensor):
        storage = tensor.untyped_storage()
        if not tensor.is_meta or storage._cdata in self._storages or not storage.nbytes():
            return
        block = self._pools[self._pool].allocate(storage.nbytes())
        self._storages.add(storage._cdata)
        weakref.finalize(storage, self._free, storage._cdata, block, storage.nbytes())
        self.live += storage.nbytes()
        self.most_live = max(self.most_live, self.live)
        if storage.nbytes() > allocator.MIB or len(block.segment) <= 2:
            needed = sum(pool.needed() for pool in self._pools.values())
            self.most_needed = max(self.most_needed, needed)

    def _free(self, key, block, size):
        self._storages.remove(key)
        allocator.free(block)
        self.live -= size


class _Graph:
    def __init__(self, trace):
        self.trace, self.launches = trace, []

    def replay(self):
        self.trace.launches += self.launches
        self.trace.host_seconds += costs.EAGER_KERNEL


class _Autocast(TorchFunctionMode):
    """Meta tensors have none. These are the functions of the image networks that CUDA's casts."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function in (functional.conv2d, functional.conv_transpose2d, functional.linear):
            arguments = tree_map_only(torch.Tensor, lambda t: t.to(self.dtype), arguments)
        return function(*arguments, **options or {})


def _autocast(dtype, _):
    return nullcontext() if dtype == torch.float32 else _Autocast(dtype)


def _attention(queries, keys, values, mask, dropout):
    """The fused kernel that CUDA takes where there is a mask."""
    mask = None if mask is None else mask.expand(*queries.shape[:3], keys.shape[2])
    fused = torch.ops.aten._scaled_dot_product_efficient_attention
    return fused(queries, keys, values, mask, queries.requires_grad, dropout)[0]


def _dropout(x, share=0.5, training=True, inplace=False):
    return torch.native_dropout(x, share, True)[0] if training and share else x


def _as_channels_last(tensor):
    if tensor.ndim != 4:
        return tensor
    return torch.empty_like(tensor, memory_format=torch.channels_last)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
