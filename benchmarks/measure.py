"""Time each contender of each case in a fresh process, and print a Markdown table."""

import argparse
import multiprocessing
import os
import platform
import re
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks import growth
from benchmarks.cases import CASES
from benchmarks.files import Command
from benchmarks.workloads import Unavailable
from boxwright.cli.allocator import keep_freed_memory
from boxwright.engine.devices import pick_device, pick_dtype


def resident_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(case, contender, device, seconds):
    """The first call's seconds, the quartiles of later calls in ms, and the peak memory in MiB."""
    torch.manual_seed(0)
    if contender.startswith("Boxwright") or case in growth.CASES:
        keep_freed_memory()  # as its commands do
    function, on_gpu = (
        CASES[case][contender](np.random.default_rng(0), device),
        device.type == "cuda",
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
    slow = first > 15 and not on_gpu
    if slow and isinstance(function, Command):
        times.append(first)  # a long command is run once
    for _ in range(2 if (first < 5 or on_gpu) and not isinstance(function, Command) else 0):
        timed()
    while len(times) < (1 if slow else 3) or sum(times) < seconds:
        times.append(timed())
    peak = (
        torch.cuda.max_memory_allocated(device) / 2**20
        if on_gpu
        else resident_mib("VmHWM") - before
    )
    peak = getattr(function, "peak_mib", peak)  # a command's own
    return first, np.percentile(times, [25, 50, 75]) * 1000, peak


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--device")
    parser.add_argument("--seconds", type=float, default=3, help="of timing, for each contender")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no case named {unknown.pop()}")
    device = pick_device(arguments.device)
    cpu = f"{torch.cpu.get_capabilities().get('cpu_name')}, {torch.get_num_threads()} threads"
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "numba"))
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else cpu, end="; ")
    print(
        f"auto is {pick_dtype('auto', device)}; Python {platform.python_version()}, {libraries}\n"
    )
    print("| Case | Contender | Median ms | Quartiles | × Boxwright | Peak MiB | First call s |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch  # large inputs are made once, and kept here
        compare(arguments.cases or CASES, device, arguments.seconds)


def compare(cases, device, seconds):
    for case in cases:
        ours = None
        for contender in CASES[case]:
            try:
                first, (low, median, high), peak = in_fresh_process(
                    measure, case, contender, device, seconds
                )
            except (Unavailable, ImportError, NotImplementedError) as error:
                print(f"| {case} | {contender} | not run: {str(error)[:80]} | | | | |", flush=True)
                continue
            ours = ours or median
            figures = f"{median:.4g} | {low:.4g}–{high:.4g} | {median / ours:.1f} | {peak:.0f}"
            print(f"| {case} | {contender} | {figures} | {first:.1f} |", flush=True)
