"""Choosing where, and in which type, a model runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from boxwright.engine.recipe import Precision
from boxwright.errors import InputError, require


def pick_device(name: str | torch.device | None) -> torch.device:
    """The named device, or by default the GPU if there is one."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"device {name!r}: expected cpu, cuda or cuda:N") from None
    if device.type != "cpu":
        require(device.type == "cuda", f"device {name!r}: expected cpu, cuda or cuda:N")
        count = torch.cuda.device_count()
        require((device.index or 0) < count, f"device {name!r}: PyTorch finds {count} CUDA devices")
        require(find_spec("triton"), "the GPU kernels need Triton; install it, or use --device cpu")
    return device


def pick_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 where the hardware has instructions for it, and float32 elsewhere."""
    require(
        precision in ("auto", "float32", "bfloat16"),
        f"precision {precision!r}: expected auto, float32 or bfloat16",
    )
    if precision != "auto":
        return getattr(torch, precision)
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.bfloat16 if native else torch.float32


@contextmanager
def own_generator(device: torch.device) -> Iterator[torch.Generator]:
    """The generator behind the device's random operations. Its state is put back afterwards."""
    on_gpu = device.type == "cuda"
    index = torch.cuda.current_device() if on_gpu and device.index is None else device.index
    with torch.random.fork_rng(devices=[index] * on_gpu):
        yield torch.cuda.default_generators[index] if on_gpu else torch.default_generator
