"""Several processes do what one would, and stop together."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from one_rank import CASES, gradients
from safetensors.torch import load_file
from support import SETTINGS, TESTS, TINY, TINY_CAMERA, TINY_MONO
from torch.testing import assert_close

from boxwright.detectors.recipes import load_recipe
from boxwright.engine.distributed.world import ALONE
from boxwright.models.layers import SyncNorms

ONE_THREAD = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
TWO = "--devices", 2, "--device", "cpu"


def start(*words, before=("-m", "boxwright")):
    command = [sys.executable, *before, *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=os.environ | ONE_THREAD, **pipes)


def finish(process, status=0):
    """All that it and its children printed, once every one of them has ended."""
    printed = process.communicate(timeout=300)[0]
    assert process.returncode == status, printed
    return printed


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.01)


def children(process):
    return list(
        map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())
    )


def sets(changes):
    return [word for change in changes for word in ("--set", change)]


@pytest.fixture
def alone(run):
    """`run`, on one thread as the other processes are."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def shared(streets, drives, tmp_path_factory):
    out, program = tmp_path_factory.mktemp("world"), (TESTS / "one_rank.py")
    finish(start("--nproc-per-node=2", program, streets, drives, out, before=TORCHRUN))
    return [torch.load(out / f"{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_give_the_gradients_of_the_doubled_batch(case, shared, streets, drives):
    # A norm's rounding moves activations across a ReLU's kink, which a tiny network feels.
    with SyncNorms() if case == "synced pillars" else nullcontext():
        (terms, gradient, running), (first, second) = gradients(case, streets, drives), shared
    assert_close(first[case], second[case], rtol=0, atol=0)
    assert_close(first[case][0], terms, rtol=1e-4, atol=1e-6)
    tolerance = 1e-2 if "synced" in case else 1e-4
    assert (first[case][1] - gradient).norm() < tolerance * gradient.norm()
    assert_close(first[case][2], running, rtol=1e-3, atol=1e-5)


def test_accumulation_averages_its_passes(streets, drives):
    """SMOKE divides its box terms by the frames, so those are the whole batch's."""
    whole = gradients("smoke", streets, drives)
    parts = gradients("smoke", streets, drives, ALONE, "train.batch_size=2", "train.accumulate=2")
    for name in "heading", "size", "position":
        assert_close(parts[0][name], whole[0][name])
    assert torch.cosine_similarity(parts[1], whole[1], 0) > 0.99


def test_the_rate_follows_the_total_batch():
    own = load_recipe("centerpoint-kitti", ["train.accumulate=2"]).train
    assert own.peak_rate(2) == 2 * own.learning_rate
    published = load_recipe("sparsedrive-nuscenes", ["train.batch_size=6"]).train
    assert published.peak_rate(8) == 6e-4


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        ("centerpoint-kitti-small", TINY),
        ("smoke-kitti", TINY_MONO),
        ("sparsedrive-nuscenes", [*TINY_CAMERA, "train.accumulate=2"]),
    ],
)
def test_two_processes_validate_and_predict_as_one(
    recipe, changes, streets, drives, alone, tmp_path
):
    data, out = drives if "nuscenes" in recipe else streets, tmp_path / "run"
    trained = finish(start("train", recipe, data, "--out", out, *sets(changes), *TWO))
    assert trained.count("validation at step") == trained.count("Saved") == 1
    alone("predict", out, data, "--out", tmp_path / "one/found.json", "--device", "cpu")
    finish(start("predict", out, data, "--out", tmp_path / "two/found.json", *TWO))
    one, two = (
        {p.name: p.read_text() for p in (tmp_path / name).rglob("*") if p.is_file()}
        for name in ("one", "two")
    )
    assert one == two and any(one.values())
    scored = alone("eval", data, tmp_path / "one/found.json")
    assert scored.split("\n", 1)[1].split("\n\n")[0] in trained


def test_tracks_from_more_processes_than_scenes(drives, alone, tmp_path):
    alone("train", "sparsedrive-nuscenes", drives, "--out", tmp_path, *sets(TINY_CAMERA))
    words = "predict", tmp_path, drives, "--tracks", "--device", "cpu", "--out"
    alone(*words, tmp_path / "1.json")
    finish(start(*words, tmp_path / "3.json", "--devices", 3))
    ids = []
    for out in tmp_path / "1.json", tmp_path / "3.json":
        frames = json.loads(out.read_text())["results"].values()
        ids.append([box["tracking_id"] for boxes in frames for box in boxes])
    assert 0 < len(set(ids[0])) <= len(set(zip(*ids, strict=True))) == len(set(ids[1]))


@pytest.fixture
def endless(streets, tmp_path):
    words = "centerpoint-kitti-small", streets, "--out", tmp_path, *SETTINGS
    process = start("train", *words, "--set", "train.epochs=100000", *TWO)
    wait_for(tmp_path / "checkpoint.safetensors", process)
    yield process
    process.kill()


def test_a_killed_process_ends_the_job_with_a_message(endless):
    os.kill(children(endless)[1], signal.SIGKILL)
    printed = finish(endless, 1)
    assert "process 1 was ended by signal 9" in printed and "Traceback" not in printed


def test_a_lost_process_is_noticed_with_no_launcher_to_help(endless):
    os.kill(endless.pid, signal.SIGSTOP)
    os.kill(children(endless)[0], signal.SIGKILL)
    assert any("another process of the job was lost" in line for line in endless.stdout)


def test_a_killed_launcher_leaves_no_process(endless):
    endless.kill()
    assert "was killed" in finish(endless, -signal.SIGKILL)


def test_a_mistake_is_printed_once(streets, tmp_path):
    for words in ("--set", "a=1"), ("--set", "data.train_split=none"):
        process = start("train", "centerpoint-kitti", streets, "--out", tmp_path, *words, *TWO)
        assert len(finish(process, 2).splitlines()) == 1


@pytest.mark.parametrize("options", [("--workers", 1, "--device", "cpu"), TWO])
def test_stopped_and_killed_runs_end_with_the_same_weights(options, drives, rng, tmp_path):
    changes = sets([*TINY_CAMERA, "train.epochs=18", "train.batch_size=1"])
    command = "train", "sparsedrive-nuscenes", drives, *changes, *options, "--out"
    finish(start(*command, tmp_path / "calm"))

    eager = "import boxwright.engine.training.loop as m; m._LEAST_INTERVAL = 0"
    eager += "; import boxwright.__main__"
    process = start(*command, out := tmp_path / "rough")
    wait_for(out / "tensorboard", process)
    process.terminate()
    assert "The same command continues" in finish(process, 128 + signal.SIGTERM)
    for _ in range(2):
        (out / "run-recipe.toml").unlink()
        wait_for(out / "run-recipe.toml", process := start(*command, out, before=("-c", eager)))
        time.sleep(rng.uniform(0, 0.4))
        process.kill()
        finish(process, -signal.SIGKILL)
    assert "Continuing" in finish(start(*command, out))
    weights = (load_file(tmp_path / name / "model.safetensors") for name in ("calm", "rough"))
    assert_close(*weights, rtol=0, atol=0)
