"""Running a kernel on PyTorch's own threads.

They spin for a while after each of its operators, so a second pool would compete with them for the
cores. Its stable C interface lends them out.
"""

import ctypes
import math
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from boxwright.ops.cpu.lanes import ROWS

_Share = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_LIBRARY = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}


def thread_count(tasks: int) -> int:
    return max(1, min(tasks, sys.modules["torch"].get_num_threads()))


def task_size(items: int, most: int, threads: int) -> int:
    """Items to a task, in whole ROWS and up to `most`, such that the threads get equal shares."""
    tasks = threads * max(1, math.ceil(items / (most * threads)))
    return ROWS * max(1, math.ceil(items / (tasks * ROWS)))


def in_threads(kernel: Callable[..., None], threads: int, *arguments: Any) -> None:
    """Call `kernel(thread, turns, *arguments)` in each thread. It takes tasks by `next_turn`."""
    turns = np.zeros(1, np.int64)
    if threads == 1:
        return kernel(0, turns, *arguments)
    finished: list[int] = []
    failures: list[BaseException] = []

    def share(first: int, stop: int, _: None) -> None:
        try:
            kernel(first, turns, *arguments)
            finished.append(stop - first)
        except BaseException as error:  # ctypes would only print it
            failures.append(error)

    _parallel_for()(0, threads, 1, _Share(share), None)
    if sum(finished) < threads:  # only a signal can strike outside the `try`
        raise failures[0] if failures else KeyboardInterrupt


@cache
def _parallel_for() -> Any:
    folder = Path(sys.modules["torch"].__path__[0], "lib")
    library = ctypes.CDLL(str(folder / _LIBRARY.get(sys.platform, "libtorch_cpu.so")))
    library.torch_parallel_for.argtypes = [*[ctypes.c_int64] * 3, _Share, ctypes.c_void_p]
    return library.torch_parallel_for


@intrinsic
def next_turn(_: Any, turns: Any) -> Any:
    """0, 1, 2 and so on, each to one thread."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter = context.make_array(turns)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", counter, context.get_constant(types.int64, 1), "monotonic")

    return types.int64(turns), emit
