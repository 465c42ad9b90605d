"""The cases that start from files: whole commands, opening, loading and tracking."""

import os
import re
import subprocess
import sys
import tarfile
import time
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import mkdtemp

import boxwright as bw
from benchmarks import nuscenes_files, workloads
from benchmarks.workloads import Unavailable
from boxwright.detectors.centerpoint.batches import PointBatches
from boxwright.detectors.recipes import load_recipe
from boxwright.layouts.nuscenes.submission import read_submission

BOXWRIGHT = [sys.executable, "-m", "boxwright"]
EVERY_AUGMENTATION = "augment.objects={scale=0.06, rotation=0.2, intensity=0.5, cut=0.25, thin=0.2}"


class Command:
    """Runs a program, and notes its peak memory. `fresh` gives it an empty cache each time."""

    def __init__(self, *words, fresh=False):
        self.words, self.fresh, self.peak_mib = words, fresh, 0

    def __call__(self):
        cache = {"XDG_CACHE_HOME": mkdtemp(dir=os.environ["XDG_CACHE_HOME"])} if self.fresh else {}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(self.words, env=os.environ | cache, **quiet) as process:
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                for kib in re.findall(r"VmHWM:\s+(\d+)", status):
                    self.peak_mib = max(self.peak_mib, int(kib) / 1024)
                time.sleep(0.005)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, self.words)


def made(name, make):
    path = Path(os.environ["XDG_CACHE_HOME"], name)
    if not path.exists():
        make(path)
    return path


def _program(variable):
    if not os.environ.get(variable):
        raise Unavailable(f"{variable} does not name the program")
    return os.environ[variable]


def kitti_eval(ours, rng, device):
    def unpack(path):
        with tarfile.open(workloads.real("kitti-val.tar.xz")) as archive:
            archive.extractall(path, filter="data")
        (path / "kitti-val/results/lidar").rename(path / "kitti-val/results/data")

    root = made("kitti", unpack) / "kitti-val"
    if ours:
        return Command(*BOXWRIGHT, "eval", root, root / "results")
    return Command(_program("KITTI_EVALUATOR"), root / "training/label_2", root / "results")


def nuscenes_eval(task, scenes, ours, rng, device):
    root = made(f"val-{scenes}", partial(nuscenes_files.write_val, scenes=scenes))
    results = root / {"detection": "detections.json", "tracking": "tracks.json"}[task]
    if ours:
        return Command(*BOXWRIGHT, "eval", root, results, fresh=True)
    return Command(
        *(_program("NUSCENES_PYTHON"), "-m", f"nuscenes.eval.{task}.evaluate", results),
        *("--dataroot", root, "--output_dir", root / "devkit", "--render_curves", "0"),
        *("--verbose", "0", *["--plot_examples", "0"] * (task == "detection")),
    )


def opening(indexed, ours, rng, device):
    root = made("trainval", nuscenes_files.write_trainval)
    if ours:
        code = f"import boxwright; boxwright.open_dataset({str(root)!r}, 'train')[0]"
        if indexed:
            bw.open_dataset(root)
        return Command(sys.executable, "-c", code, fresh=not indexed)
    code = f"import nuscenes; nuscenes.NuScenes('v1.0-trainval', {str(root)!r})"
    return Command(_program("NUSCENES_PYTHON"), "-c", code)


def loading(changes, rng, device):
    """A batch of four, on one core."""
    dataset = bw.open_dataset(made("scans", nuscenes_files.write_scans))
    recipe = load_recipe("centerpoint-nuscenes", ["train.batch_size=4", *changes])
    batches, steps = PointBatches(dataset, recipe, seed=0), count()
    return lambda: batches[next(steps) % len(batches)]


def tracking(boxes_in_a_frame, rng, device):
    """One frame after another of real detections with no velocities, or of 500 with them."""
    root = workloads.real("nuscenes-val")
    path = root / "results/centerpoint-detections.json"
    if boxes_in_a_frame == 500:
        root = made("val-2", partial(nuscenes_files.write_val, scenes=2))
        path = root / "detections.json"
    dataset = bw.open_dataset(root)
    places, boxes = read_submission(dataset, path).listing
    frames, scenes = [boxes[places == i] for i in range(len(dataset))], dataset.scenes.tolist()
    tracker, steps = bw.Tracker(), count()

    def step():
        place = (number := next(steps)) % len(frames)
        return tracker.update(frames[place], number / 2, scene=scenes[place])

    return step
