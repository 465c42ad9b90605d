"""Time each contender of each case in a fresh process, and print a Markdown table."""

import argparse
import multiprocessing
import os
import platform
import re
import time
from concurrent.futures import ProcessPoolExecutor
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


def measure(case, contender, device, seconds, conditions):
    """The first call's seconds, the quartiles of later calls in ms, and the peak memory in MiB."""
    torch.manual_seed(0)
    torch.set_num_threads(conditions.threads)
    if not conditions.system_allocator:
        keep_freed_memory()
    options = {"precision": conditions.precision} if conditions.precision else {}
    function = CASES[case][contender](np.random.default_rng(0), device, **options)
    on_gpu, calls = (
        device.type == "cuda",
        len(function.inputs) if isinstance(function, Round) else 1,
    )
    Path("/proc/self/clear_refs").write_text("5")  # Linux: start the peak afresh
    before = resident_mib("VmRSS")

    def timed():
        start = time.perf_counter()
        function()
        if on_gpu:
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    first, times = timed(), []
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)  # forget what tuning the convolutions tried
    if isinstance(function, Command):
        times = [first] if first > 15 else []  # a long command is run once
    else:
        for _ in range(2 if first < 5 or on_gpu else 0):
            timed()
    while not times or sum(times) < seconds or (len(times) < 3 and sum(times) < 15):
        times.append(timed())
    peak = (
        torch.cuda.max_memory_allocated(device) / 2**20
        if on_gpu
        else resident_mib("VmHWM") - before
    )
    peak = getattr(function, "peak_mib", peak)  # a command's own
    return first, np.percentile(times, [25, 50, 75]) * 1000 / calls, peak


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
    ours = None
    for contender in CASES[case]:
        row = f"| {case} | {conditions.threads} | {conditions.precision} | {contender} |"
        try:
            first, (low, median, high), peak = in_fresh_process(
                measure, case, contender, device, seconds, conditions
            )
        except (Unavailable, ImportError, NotImplementedError) as error:
            print(f"{row} not run: {first_line(error)[:80]} | | | | |", flush=True)
            continue
        ours = ours or median
        figures = f"{median:.4g} | {low:.4g}–{high:.4g} | {median / ours:.2f} | {peak:.0f}"
        print(f"{row} {figures} | {first:.1f} |", flush=True)
