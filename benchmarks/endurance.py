"""Train from files for 2,000 steps. Print the memory on the way, and the share of the bare rate."""

import argparse
import sys
import time
from contextlib import suppress
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from benchmarks.measure import resident_mib
from boxwright import cli
from boxwright.engine.training.loop import Loop

MARKS, BARE = (200, 500, 1000, 1500, 2000), 100


class Enough(Exception):
    pass


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.endurance", description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("data")
    parser.add_argument("changes", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    changes = "train.epochs=2000", "train.validate_every=0", *arguments.changes
    take, times, batches = Loop._take, [], []

    def clock(device):
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    def watched(loop, batch, generator):
        take(loop, batch, generator)
        if loop._done in MARKS:
            times.append(clock(loop.device))
            print(f"step {loop._done}: {resident_mib('VmRSS'):.0f} MiB resident", flush=True)
        if loop._done > MARKS[-1]:
            batches.append([tensor.to(loop.device) for tensor in batch])
        if len(batches) == 10:
            start = clock(loop.device)
            for number in range(BARE):
                loop._advance(*batches[number % 10])
            bare = (clock(loop.device) - start) / BARE
            whole = (times[-1] - times[0]) / (MARKS[-1] - MARKS[0])
            print(f"{1000 * whole:.1f} ms a step, {bare / whole:.0%} of the bare step's rate")
            raise Enough

    with TemporaryDirectory() as out, patch.object(Loop, "_take", watched), suppress(Enough):
        sys.argv[1:] = "train", arguments.recipe, arguments.data, "--out", out
        sys.argv += [f"--set={change}" for change in changes]
        cli.main()


if __name__ == "__main__":
    main()
