"""This process's rank among those that share a job. Alone, each function does the plain thing."""

import gc
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from boxwright import console
from boxwright.engine.devices import named_device, pick_device
from boxwright.errors import InputError, require

_PATIENCE = timedelta(hours=6)  # for another's work, such as indexing a dataset or scoring it
_SILENCE = timedelta(minutes=10)  # after which a process counts as lost


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    _hosts: Any = None  # a group that needs no GPU, so that no device waits for it

    @property
    def is_main(self) -> bool:
        """Only the first process writes, files or messages."""
        return self.rank == 0

    def broadcast[T](self, make: Callable[[], T]) -> T:
        """What `make` gives in the first process, which alone calls it."""
        made: list[Any] = [make() if self.is_main else None]
        if self.size > 1:
            distributed.broadcast_object_list(made, 0, self._hosts)
        return made[0]

    def gather[T](self, value: T) -> list[T]:
        """Every process's value, in the first one. The others get none."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.gather_object(value, values if self.is_main else None, 0, self._hosts)
        return values if self.is_main else []

    def all_reduce_max(self, values: Sequence[int]) -> list[int]:
        if self.size == 1:
            return list(values)
        most = torch.tensor(values)
        distributed.all_reduce(most, distributed.ReduceOp.MAX, self._hosts)
        return most.tolist()

    def in_any(self, flag: bool) -> bool:
        return bool(self.all_reduce_max([int(flag)])[0])


ALONE = World()


@contextmanager
def joined(device: str | None) -> Iterator[tuple[World, str | None]]:
    """Join the processes that `torchrun` or `--devices` started, if any. Also gives the device."""
    size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    if size == 1:
        yield ALONE, device
        return
    rank = int(os.environ["RANK"])
    named = named_device(device or "cuda")
    require(named.index is None, "several processes take --device cpu or cuda, with no number")
    # Each probes only its own GPU. None falls back by itself, since the others would wait for it.
    on_gpu = named.type == "cuda" and (device is not None or torch.cuda.is_available())
    target = pick_device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else device)
    if on_gpu:
        torch.cuda.set_device(target)
    meeting = os.environ.get("BOXWRIGHT_RENDEZVOUS", "env://")
    distributed.init_process_group("nccl" if on_gpu else "gloo", meeting, _PATIENCE, size, rank)
    hosts, pulse = (distributed.new_group(None, wait, "gloo") for wait in (_PATIENCE, _SILENCE))
    leaving = threading.Event()
    watch = threading.Thread(target=_watch, args=(rank, pulse, leaving), daemon=True)
    watch.start()
    world = World(rank, size, hosts)
    try:
        yield world, str(target) if on_gpu else device
    except (InputError, OSError) as error:
        console.fail_now(console.explained(error), 2)
    except SystemExit as stop:
        world.all_reduce_max([0])  # so that none is ended before the first has spoken
        os._exit(stop.args[0])
    except RuntimeError:
        time.sleep(3 * console.GRACE)  # if a lost process is the cause, the watch ends this one
        raise
    leaving.set()
    watch.join()
    gc.collect()  # NCCL waits for any CUDA graph that still holds its calls
    distributed.destroy_process_group()


def _watch(rank: int, group: Any, leaving: threading.Event) -> None:
    """End this process when another is lost, even while it waits for a GPU that waits for that."""
    try:
        while True:
            all_leaving = torch.tensor([int(leaving.wait(0.5))])
            distributed.all_reduce(all_leaving, distributed.ReduceOp.MIN, group)
            if all_leaving:
                return
    except RuntimeError:
        time.sleep(console.GRACE)
        console.fail_now(f"process {rank} stops, because another process of the job was lost", 1)
