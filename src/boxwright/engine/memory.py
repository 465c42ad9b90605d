"""Running out of memory, as a message that names the setting which mends it."""

import multiprocessing
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from boxwright.engine.recipe import TrainConfig
from boxwright.errors import InputError

# PyTorch's allocator has an exception of its own. CUDA's libraries and the CPU's allocator do not.
_NO_MEMORY = re.compile(
    "out of memory|ALLOC(ATION)?_FAILED|can't allocate memory|not enough memory|bad_alloc"
    "|could not create a primitive$"
)
_NO_SHARED_MEMORY = re.compile("shared memory|unable to (write to|resize) file </torch")
_SHARED_ADVICE = (
    "Start it with --shm-size=8g or --ipc=host, or train with --workers 0, which needs none."
)


class OutOfMemoryError(InputError, torch.OutOfMemoryError):
    """A message for the user, which a program can catch as PyTorch's own exception."""


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or _NO_MEMORY.search(str(error)):
        return True
    return isinstance(error.__cause__, Exception) and is_out_of_memory(error.__cause__)


@contextmanager
def explaining_memory(device: torch.device, advice: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, InputError) or not is_out_of_memory(error):
            raise
        on_host = device.type == "cpu" or isinstance(error, MemoryError) or "CPU" in str(error)
        where = "the machine" if on_host else f"the GPU ({device})"
        raise OutOfMemoryError(f"{where} ran out of memory. {advice}") from error


def training_advice(config: TrainConfig) -> str:
    frames = max(rows.stop - rows.start for rows in config.passes(config.process_batch))
    if frames == 1:
        return (
            "One frame at a time is already too much: stop other programs that use it, or choose "
            "a smaller recipe."
        )
    return (
        f"A pass takes {frames} frames. Add --set train.micro_batch={(frames + 1) // 2}, which "
        "keeps the total batch and continues the run from its last checkpoint."
    )


@contextmanager
def explaining_shared_memory() -> Iterator[None]:
    """For a loader's process, which sends its batches through /dev/shm, and for its reader."""
    try:
        yield
    except RuntimeError as error:
        if not _NO_SHARED_MEMORY.search(str(error)):
            raise
        raise InputError(
            "the loader's processes ran out of shared memory (/dev/shm), of which a container has "
            f"64 MB by default. {_SHARED_ADVICE}"
        ) from None


def require_shared_memory() -> None:
    """Before a loader starts, whose queues fail with no word of why."""
    try:
        multiprocessing.Lock()
    except OSError as error:
        raise InputError(
            f"the loader's processes cannot use shared memory (/dev/shm: {error.strerror}), as in "
            f"some containers. {_SHARED_ADVICE}"
        ) from None
