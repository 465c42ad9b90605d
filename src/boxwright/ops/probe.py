"""Finding out, once for each GPU, whether Triton's kernels work on it."""

import atexit
import shutil
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp

import numpy as np
import torch

from boxwright.console import first_line, note
from boxwright.errors import switch
from boxwright.ops import cpu

NOT_INSTALLED = "Triton is not installed"
SWITCHED_OFF = "BOXWRIGHT_TRITON is 0"
TOO_OLD = "Triton needs a card of compute capability 7.0 or more"


def triton_problem(device: torch.device) -> str:
    """Why the kernels cannot run on this CUDA device, or "" if they can. A note says it once."""
    return _probed(torch.cuda.current_device() if device.index is None else device.index)


@cache
def _probed(index: int) -> str:
    problem = _problem(torch.device("cuda", index))
    if problem:
        note(f"Boxwright's kernels run on the host, which is slower: {problem}.")
    return problem


def _problem(device: torch.device) -> str:
    if switch("BOXWRIGHT_TRITON") is False:
        return SWITCHED_OFF
    if not find_spec("triton"):
        return NOT_INSTALLED
    if torch.cuda.get_device_capability(device) < (7, 0):
        return TOO_OLD  # there its compiler may end the process, and not raise
    a, b = np.random.default_rng(0).uniform(1, 3, (2, 64, 7)).astype(np.float32)
    try:
        found = _iou_in_triton(a, b, device)
    except Exception as error:  # its compiler, its builder and the driver each have their own
        unbuilt = isinstance(error, subprocess.CalledProcessError) or "C compiler" in str(error)
        if unbuilt:
            return (
                "Triton could not build its launcher, for which it needs a C compiler, Python.h "
                "and libcuda.so.1 (on Debian or Ubuntu: apt install gcc python3-dev)"
            )
        return f"Triton fails on this GPU ({first_line(error)})"
    expected = np.empty_like(found)
    cpu.iou_aligned(a, b, False, expected)
    return "" if np.allclose(found, expected, atol=1e-4) else "Triton gives wrong results here"


def _iou_in_triton(a: np.ndarray, b: np.ndarray, device: torch.device) -> np.ndarray:
    from boxwright.ops import gpu

    _find_writable_cache()
    first, second = (torch.from_numpy(boxes).to(device) for boxes in (a, b))
    out = first.new_zeros(len(a))
    with torch.cuda.device_of(out):
        gpu.iou_aligned(first, second, False, out)
    return out.cpu().numpy()


def _find_writable_cache() -> None:
    """Triton cannot compile without one, and a container's home may be read-only."""
    from triton import knobs

    try:
        Path(knobs.cache.dir).mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=knobs.cache.dir).close()
    except OSError:
        scratch = mkdtemp()
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        knobs.cache.dir = scratch
