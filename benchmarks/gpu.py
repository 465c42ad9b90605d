"""Everything that needs a GPU, most important first. Exits with 1 if a part fails or misses.

Each part runs in a process of its own, is stopped after nine minutes, and leaves OUT/PART.txt.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks import workloads
from benchmarks.measure import Conditions, in_fresh_process, measure
from benchmarks.targets import TARGETS
from boxwright.detectors.model_file import load
from boxwright.detectors.recipes import built_in_recipes, load_recipe
from boxwright.detectors.trainer import train
from boxwright.engine.devices import describe, pick_device
from boxwright.engine.inference.predict import Prediction
from boxwright.engine.training.loop import Loop
from boxwright.errors import InputError
from boxwright.layouts import read_results

_LIMIT = 530  # seconds
_LEAST_AP, _MOST_SECONDS = 75, 60


def program(words, device):
    return subprocess.run([sys.executable, "-m", *words]).returncode == 0


def doctor(device):
    return program(["boxwright", "doctor", "--device", str(device)], device)


def kitti(device, recipe="centerpoint-kitti", changes=()):
    """Train, predict and score on real frames. The steps' time includes loading and compiling."""
    data, whole, seconds = workloads.real("kitti-small"), Loop._until_validation, []

    def timed(*arguments):
        start = time.perf_counter()
        done = whole(*arguments)  # which ends with a checkpoint, and so waits for the GPU
        seconds.append(time.perf_counter() - start)
        return done

    with TemporaryDirectory() as scratch, patch.object(Loop, "_until_validation", timed):
        run, out = Path(scratch, "run"), Path(scratch, "results")
        validated = train(load_recipe(recipe, changes), data, run, device=str(device)).dataset
        Prediction(load(run, device), run / "model.safetensors", out).of_dataset(data)
        car = read_results(validated, out, False).scores()[0].summary["Car"]
    bev, volume = (car[metric]["R40"][1] for metric in ("bev", "3d"))
    print(f"Car moderate BEV {bev:.1f}, 3D {volume:.1f} (target {_LEAST_AP})")
    print(f"{sum(seconds):.1f} s of steps (target {_MOST_SECONDS})")
    return volume >= _LEAST_AP and sum(seconds) < _MOST_SECONDS


def rows(cases, device):
    print(
        "| Case | Median ms | Quartiles | Target | × the peer | Peak GiB | The peer's | First s | |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|---|")
    passed = True
    for case in cases:
        target = TARGETS[case]
        try:
            first, (low, median, high), peak = in_fresh_process(
                measure, case, "Boxwright", device, 1, Conditions()
            )
        except Exception as error:  # the other rows are still wanted
            print(f"| {case} | | | | | | | | failed: {error!r:.300} |")
            passed = False
            continue
        met = median <= target.ms and peak / 1024 <= (target.gib or float("inf"))
        times = (
            f"{median:.4g} | {low:.4g}–{high:.4g} | {target.ms:g} | {target.peer_ms / median:.1f}"
        )
        memory = f"{peak / 1024:.2f} | {target.gib or ''}"
        print(f"| {case} | {times} | {memory} | {first:.1f} | {'met' if met else 'missed'} |")
        passed &= met
    return passed


def memory(device):
    from benchmarks import footprints  # it needs Triton

    print("| Recipe | One step | As shapes grow | Ratio | Card |")
    print("|---|--:|--:|--:|--:|")
    passed = True
    for name in built_in_recipes():
        try:
            step, most = in_fresh_process(footprints.measured, name, device)
        except Exception as error:  # the other rows are still wanted
            print(f"| `{name}` | | | | failed: {error!r:.300} |")
            passed = False
            continue
        card = footprints.card_for(name)
        print(f"| `{name}` | {step:.2f} | {most:.2f} | {most / step:.2f} | {card} |")
    return passed


def _between(first, last):
    names = list(TARGETS)
    return partial(rows, names[names.index(first) : names.index(last) + 1])


_TESTS = "pytest", "-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider"
PARTS = {
    "doctor": doctor,
    "steps": partial(program, [*_TESTS, "tests/test_gpu_path.py"]),
    "kitti": kitti,
    "pillars": _between("train-nuscenes", "decode-sparse"),
    "tests": partial(program, [*_TESTS, "--ignore", "tests/test_gpu_path.py"]),
    "sparsedrive": _between("train-sparsedrive", "assign"),
    "smoke": _between("train-smoke", "smoke-decode"),
    "voxels": _between("voxel-train", "voxelise"),
    "boxes": _between("iou-4096", "iou-gradient"),
    "memory": memory,
}


def run_part(name, device, path):
    command = [sys.executable, "-u", "-m", "benchmarks.gpu", name, "--device", device, "--here"]
    start = time.monotonic()
    with path.open("w") as file:
        part = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
        try:
            verdict = "failed" if part.wait(_LIMIT) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
        finally:
            if part.poll() is None:
                os.killpg(part.pid, signal.SIGKILL)
        line = f"{name}: {verdict} after {time.monotonic() - start:.0f} s"
        file.write(f"\n{line}\n")
    print(f"{line}; see {path}", flush=True)
    return verdict == "passed"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--here", action="store_true", help="in this process, with no file")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part named {unknown.pop()}")
    names = arguments.parts or list(PARTS)
    try:
        device = pick_device(arguments.device)
        print(f"On {describe(device, 'auto', chosen=True)}\n", flush=True)
        if arguments.here:
            passed = [PARTS[name](device) for name in names]
        else:
            arguments.out.mkdir(parents=True, exist_ok=True)
            passed = [run_part(n, arguments.device, arguments.out / f"{n}.txt") for n in names]
    except (InputError, workloads.Unavailable) as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
