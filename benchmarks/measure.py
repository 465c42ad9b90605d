"""Time each contender of each case in a process of its own, and print a Markdown table."""

import argparse
import multiprocessing
import os
import platform
import re
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.cases import CASES, NETWORK_CASES
from benchmarks.files import Command
from benchmarks.workloads import Round, Unavailable
from boxwright.cli.allocator import keep_freed_memory
from boxwright.console import first_line
from boxwright.engine.devices import device_name, pick_device, pick_dtype

_TURNS, _LONGEST = 5, 20  # turns, and the seconds after which no further one starts
_COLUMNS = (
    *("Case", "Threads", "Precision", "Contender", "Median ms", "Quartiles"),
    *("× Boxwright", "Peak MiB", "First call s"),
)


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


class Conditions(NamedTuple):
    """What all the contenders of a row share."""

    threads: int = torch.get_num_threads()
    precision: str = ""  # for the cases that have one
    system_allocator: bool = False


class Timer:
    """One contender, ready and warm. There is one in a process."""

    def __init__(self, case, contender, device, conditions):
        torch.manual_seed(0)
        torch.set_num_threads(conditions.threads)
        if not conditions.system_allocator:
            keep_freed_memory()
        options = {"precision": conditions.precision} if conditions.precision else {}
        self.function = CASES[case][contender](np.random.default_rng(0), device, **options)
        self.device, self.on_gpu = device, device.type == "cuda"
        Path("/proc/self/clear_refs").write_text("5")  # Linux: start the peak afresh
        self.before = resident_mib("VmRSS")
        self.first = self._once()
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats(device)  # forget what tuning the convolutions tried
        is_quick = (self.first < 2 or self.on_gpu) and not isinstance(self.function, Command)
        for _ in range(2 * is_quick):
            self._once()

    def _once(self):
        start = time.perf_counter()
        self.function()
        if self.on_gpu:
            torch.cuda.synchronize(self.device)
        return time.perf_counter() - start

    def turn(self, seconds):
        """The ms of each call, for at least so long. A long command is not run again."""
        if isinstance(self.function, Command) and self.first > 15:
            return [1000 * self.first]
        times = [self._once()]
        while sum(times) < seconds:
            times.append(self._once())
        calls = len(self.function.inputs) if isinstance(self.function, Round) else 1
        return [1000 * each / calls for each in times]

    def costs(self):
        """The first call's seconds, and the peak memory in MiB."""
        if self.on_gpu:
            peak = torch.cuda.max_memory_allocated(self.device) / 2**20
        else:
            peak = resident_mib("VmHWM") - self.before
        return self.first, getattr(self.function, "peak_mib", peak)  # a command's own


def measure(case, contender, device, seconds, conditions):
    """The first call's seconds, the quartiles of later calls in ms, and the peak memory in MiB."""
    timer = Timer(case, contender, device, conditions)
    times = [each for _ in range(_TURNS) for each in timer.turn(seconds / _TURNS)]
    first, peak = timer.costs()
    return first, np.percentile(times, [25, 50, 75]), peak


_timers = []  # this process's own


def _start(*arguments):
    _timers.append(Timer(*arguments))


def _call(method, *arguments):
    return getattr(_timers[0], method)(*arguments)


@contextmanager
def in_own_process(*arguments):
    """A `Timer` there, as a function that calls its methods by name."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_start, *arguments).result()
        yield lambda *call: process.submit(_call, *call).result()


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--device")
    parser.add_argument("--seconds", type=float, default=3, help="of timing, for each contender")
    parser.add_argument("--threads", type=int, nargs="+", default=[torch.get_num_threads()])
    parser.add_argument(
        "--system-allocator", action="store_true", help="no contender gets the commands' setting"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case named {unknown.pop()}")
    device = pick_device(arguments.device)
    libraries = (f"{name} {version(name)}" for name in ("torch", "numba", "onnxruntime"))
    print(f"On {device_name(device)}; Python {platform.python_version()}, {', '.join(libraries)}\n")
    print(f"| {' | '.join(_COLUMNS)} |\n|---|--:|---|---|--:|--:|--:|--:|--:|")
    has_half = pick_dtype("auto", device) == torch.bfloat16
    with TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch  # large inputs are made once, and kept here
        for case in arguments.cases or CASES:
            precisions = ["float32", *["bfloat16"] * has_half] if case in NETWORK_CASES else [""]
            for threads, precision in product(arguments.threads, precisions):
                conditions = Conditions(threads, precision, arguments.system_allocator)
                compare(case, device, arguments.seconds, conditions)


def compare(case, device, seconds, conditions):
    """A machine's speed drifts, so each contender's ratio is from taking turns with the first."""
    rows, ours, own_times = [], None, []
    with ExitStack() as kept:
        for contender in CASES[case]:
            try:
                with ExitStack() as held:
                    timer = held.enter_context(in_own_process(case, contender, device, conditions))
                    if not rows:
                        ours = timer
                        kept.push(held.pop_all())
                        rows.append([contender, own_times, 1, timer("costs")])
                        continue
                    beside, times = _in_turns([ours, timer], seconds)
                    own_times += beside
                    rows.append(
                        [contender, times, np.median(times) / np.median(beside), timer("costs")]
                    )
            except (Unavailable, ImportError, NotImplementedError) as error:
                rows.append([contender, [], first_line(error)[:80], None])
                if ours is None:
                    break
        if ours and not own_times:
            own_times += _in_turns([ours], seconds)[0]
    for contender, times, ratio, costs in rows:
        figures = f"not run: {ratio} | | | |"
        if times:
            (low, median, high), (first, peak) = np.percentile(times, [25, 50, 75]), costs
            figures = (
                f"{median:.5g} | {low:.4g}–{high:.4g} | {ratio:.2f} | {peak:.0f} | {first:.1f}"
            )
        print(
            f"| {case} | {conditions.threads} | {conditions.precision} | {contender} | {figures} |",
            flush=True,
        )


def _in_turns(timers, seconds):
    times, began = [[] for _ in timers], time.monotonic()
    for _ in range(_TURNS):
        for timer, own in zip(timers, times, strict=True):
            time.sleep(0.05)  # for the other's threads to stop spinning
            own += timer("turn", seconds / _TURNS)
        if time.monotonic() - began > _LONGEST:
            break
    return times
