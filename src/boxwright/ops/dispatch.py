"""One way to run a kernel, whatever kind of array holds the data."""

import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import wraps
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from boxwright.errors import InputError
from boxwright.ops import cpu

type Data = Any  # a NumPy array or a PyTorch tensor, on any device

STAND_INS: ContextVar[Mapping[str, Callable[..., Any]] | None] = ContextVar("ops", default=None)


def exportable[**P, R](operation: Callable[P, R]) -> Callable[P, R]:
    """During an export, any function of this name in `ops.portable` runs instead."""

    @wraps(operation)
    def chosen(*arguments: P.args, **options: P.kwargs) -> R:
        forms = STAND_INS.get() or {}
        return forms.get(operation.__name__, operation)(*arguments, **options)

    return chosen


def formulas_for(
    module: ModuleType, scope: dict[str, Any], compiled: Callable[[Any], Any]
) -> dict[str, Any]:
    """Adds a module's formulas to a scope that has its own `xp`, each passed through `compiled`."""
    scope["__builtins__"] = vars(module)["__builtins__"]  # PyTorch imports from a caller's frame
    for name, function in vars(module).items():
        if isinstance(function, FunctionType) and function.__module__ == module.__name__:
            scope[name] = compiled(FunctionType(function.__code__, scope))
    return scope


def is_tensor(data: Data) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(data, torch.Tensor)


def uses_triton(data: Data) -> bool:
    """Whether this data's kernels are Triton's. All others run in Numba, on the host."""
    if not is_tensor(data) or data.is_cpu:
        return False
    if data.untyped_storage().device.type == "meta":
        return True  # a GPU's step is being traced, and there are no values to take to the host
    from boxwright.ops import probe

    return data.is_cuda and not probe.triton_problem(data.device)


def namespace(data: Data) -> Any:
    """`torch` for a tensor, else `numpy`."""
    return sys.modules["torch"] if is_tensor(data) else np


def as_floats(*inputs: Data) -> list[Data]:
    """The inputs as one kind of array, in float64 if any has it and else in float32."""
    device = next((data.device for data in inputs if is_tensor(data)), None)
    arrays: list[Data] = [data if is_tensor(data) else np.asarray(data) for data in inputs]
    if device is None:
        dtype = np.result_type(np.float32, *arrays)
        return [np.ascontiguousarray(data, dtype) for data in arrays]
    torch = sys.modules["torch"]
    arrays = [data if is_tensor(data) else torch.tensor(data.copy()) for data in arrays]
    wide = any(a.dtype == torch.float64 for a in arrays) and device.type != "mps"  # it has none
    dtype = torch.float64 if wide else torch.float32
    return [data.to(device, dtype).contiguous() for data in arrays]


def working_type(tensor: Data) -> Any:
    """The type in which kernels sum this tensor's values: float32, or its own if that is wider."""
    return namespace(tensor).promote_types(tensor.dtype, namespace(tensor).float32)


def require_rows(name: str, data: Data, columns: int) -> None:
    if data.ndim != 2 or data.shape[1] < columns:
        raise InputError(f"{name} must have shape (N, {columns}), not {tuple(data.shape)}")


def empty(like: Data, shape: tuple[int, ...], dtype: str | None = None) -> Data:
    """An unfilled array of the same kind, on the same device."""
    xp = namespace(like)
    kind = like.dtype if dtype is None else getattr(xp, dtype)
    return like.new_empty(shape, dtype=kind) if is_tensor(like) else np.empty(shape, kind)


def run(kernel: str, *arguments: Any, writes: int = 1) -> None:
    """Run the named kernel for its first argument's device. It fills the last `writes` arrays.

    Arrays must be contiguous. On a device that Triton cannot serve, they go to the host and back.
    """
    if uses_triton(arguments[0]):
        from boxwright.ops import gpu

        with sys.modules["torch"].cuda.device_of(arguments[0]):
            getattr(gpu, kernel)(*arguments)
        return
    tensors = {place: a.detach() for place, a in enumerate(arguments) if is_tensor(a)}
    copies = {place: tensor.cpu() for place, tensor in tensors.items()}
    getattr(cpu, kernel)(
        *(copies[place].numpy() if place in copies else a for place, a in enumerate(arguments))
    )
    for place in list(tensors)[-writes:]:
        if copies[place] is not tensors[place]:
            tensors[place].copy_(copies[place])
