"""Choosing where, and in which type, a model runs."""

import os
import platform
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch.nn import functional

from boxwright.console import first_line, note
from boxwright.engine.memory import explaining_memory, is_out_of_memory
from boxwright.engine.recipe import Precision
from boxwright.errors import InputError, require

NO_GPU = "PyTorch finds no NVIDIA or AMD GPU"

_AMD_WITHOUT_BFLOAT16 = "gfx8", "gfx900", "gfx906", "gfx10"


def named_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"device {name!r}: expected cpu, cuda or cuda:N") from None
    require(device.type in ("cpu", "cuda"), f"device {name!r}: expected cpu, cuda or cuda:N")
    return device


def pick_device(name: str | torch.device | None) -> torch.device:
    """The named device, which must work. By default the GPU if it works, and else the CPU."""
    if name is None:
        return _default_device()
    device = named_device(name)
    if device.type == "cuda":
        problem = gpu_problem(device.index)
        require(not problem, f"device {str(name)!r} cannot be used: {problem}")
    return device


@cache
def _default_device() -> torch.device:
    problem = gpu_problem(None)
    if problem and problem != NO_GPU:
        note(f"The GPU cannot be used, so the CPU is: {problem}.")
    return torch.device("cpu" if problem else "cuda")


@cache
def gpu_problem(index: int | None) -> str:
    """Why PyTorch cannot compute on this GPU, or "" if it can. None is the current one."""
    # PyTorch reports an old driver or card in warnings, many lines long.
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            return _why_absent([str(warning.message) for warning in warned])
        count = torch.cuda.device_count()
        if (index or 0) >= count:
            return f"PyTorch finds {count} GPU{'' if count == 1 else 's'}, numbered from 0"
        device = torch.device("cuda" if index is None else f"cuda:{index}")
        with explaining_memory(device, "Other programs fill it: stop them, or use --device cpu."):
            try:
                return "" if _convolves(device) else "a convolution gives wrong results on it"
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                return _why_failed(device, error)


def _convolves(device: torch.device) -> bool:
    ones = torch.ones(8, 8, 4, 4, device=device)
    return bool(functional.conv2d(ones, ones).sum() == 64 * 128)


def _why_absent(warned: list[str]) -> str:
    if any("driver" in message and "too old" in message for message in warned):
        return (
            f"the NVIDIA driver is too old for this PyTorch, which has CUDA {torch.version.cuda}; "
            "update the driver, or install a PyTorch for an older CUDA from pytorch.org"
        )
    if warned:
        return f"CUDA does not start ({first_line(warned[0])})"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not shutil.which("nvidia-smi") or torch.version.cuda:
        return NO_GPU
    return "this PyTorch was built without CUDA; install one that has it from pytorch.org"


def _why_failed(device: torch.device, error: RuntimeError) -> str:
    if "no kernel image" not in str(error):
        return f"PyTorch fails on it ({first_line(error)})"
    major, minor = torch.cuda.get_device_capability(device)
    return (
        f"this PyTorch has code for {', '.join(torch.cuda.get_arch_list())}, and the "
        f"{torch.cuda.get_device_name(device)} is sm_{major}{minor}; install a PyTorch that "
        "supports it from pytorch.org"
    )


def is_gpu(device: torch.device) -> bool:
    """A step on a GPU has fixed shapes, and the host does not wait for it."""
    return device.type != "cpu"


def pick_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """`auto` is bfloat16 where the hardware has instructions for it, and float32 elsewhere."""
    require(
        precision in ("auto", "float32", "bfloat16"),
        f"precision {precision!r}: expected auto, float32 or bfloat16",
    )
    if precision == "auto":
        return torch.bfloat16 if _has_bfloat16(device) else torch.float32
    require(
        precision == "float32" or device.type == "cpu" or _has_bfloat16(device),
        f"precision bfloat16: {device_name(device)} has no instructions for it; use float32",
    )
    return getattr(torch, precision)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    if torch.version.hip:
        architecture = torch.cuda.get_device_properties(device).gcnArchName
        return not architecture.startswith(_AMD_WITHOUT_BFLOAT16)
    return torch.cuda.get_device_capability(device) >= (8, 0)


def device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"the CPU ({torch.cpu.get_capabilities().get('cpu_name') or platform.machine()})"
    return f"{device} ({torch.cuda.get_device_name(device)})"


def describe(device: torch.device, precision: Precision, chosen: bool) -> str:
    """The device and the precision, each with its reason if it is neither the best nor `chosen`."""
    dtype = pick_dtype(precision, device)
    reasons = []
    if device.type == "cpu" and not chosen and gpu_problem(None) == NO_GPU:
        reasons.append(NO_GPU)  # any other reason has had a note of its own
    if precision == "auto" and dtype == torch.float32:
        reasons.append("this processor has no bfloat16 instructions")
    where = f"{device_name(device)} in {str(dtype).removeprefix('torch.')}"
    return f"{where}, since {' and '.join(reasons)}" if reasons else where


def generator_of(device: torch.device) -> torch.Generator:
    """The generator behind the device's random operations."""
    if device.type != "cuda":
        return torch.default_generator
    current = torch.cuda.current_device()  # which also starts CUDA, and makes its generators
    return torch.cuda.default_generators[current if device.index is None else device.index]


@contextmanager
def own_generator(device: torch.device) -> Iterator[torch.Generator]:
    """The device's generator, whose state is put back afterwards, as is the CPU's."""
    generator = generator_of(device)
    with torch.random.fork_rng(devices=[generator.device.index] if device.type == "cuda" else []):
        yield generator
