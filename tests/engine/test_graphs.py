"""The real trainer and detectors on a stand-in for CUDA graphs, against their eager selves."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
import stand_in
import torch
from safetensors.torch import load_file
from support import SMALL_VOXELS, TINY, TINY_CAMERA, TINY_MONO, random_batch
from torch.testing import assert_close

import boxwright as bw
from benchmarks.runtimes import detector_of
from boxwright.detectors import trainer
from boxwright.detectors.centerpoint.objectives import PointObjective
from boxwright.detectors.recipes import load_recipe
from boxwright.engine.graphs import replay
from boxwright.engine.graphs.replay import Replayed
from boxwright.models.centerpoint.model import CenterPoint

CPU = torch.device("cpu")
TINY_VOXELS = [
    "model.pillar_size=0.4",
    "model.voxels={height=0.1, channels=[4, 4, 8, 8, 8]}",
    "model.neck={channels=[8], strides=[1], depths=[0], resampled_channels=8}",
    "model.decode={min_score=0.01, candidates=100, keep=20}",
    "train.batch_size=2",
]
# Each run changes its mode, validates in the middle, and takes a step in more than one pass.
EVENTFUL = ["train.epochs=6", "train.batch_norm_until=0.7", "train.validate_every=3"]
RUNS = {
    "pillars": ("centerpoint-kitti-small", [*TINY, "train.heat_until=0.25", "train.accumulate=2"]),
    "voxels": ("centerpoint-kitti-voxel", [*TINY_VOXELS, "train.micro_batch=1"]),
    "smoke": ("smoke-kitti", [*TINY_MONO, "train.micro_batch=1"]),
    "sparsedrive": ("sparsedrive-nuscenes", [*TINY_CAMERA, "train.micro_batch=1"]),
}


@pytest.fixture
def gpu():
    with stand_in.StandIn().installed() as installed:
        yield installed


@pytest.fixture
def eagerly(monkeypatch):
    """Calls a function with the graphs switched off."""

    def call(function, *arguments):
        with monkeypatch.context() as patch:
            patch.setenv("BOXWRIGHT_GRAPHS", "0")
            return function(*arguments)

    return call


def trained(kind, data, out, *changes):
    name, own = RUNS[kind]
    trainer.train(load_recipe(name, [*own, *EVENTFUL, *changes]), data, out, device="cpu")
    return load_file(out / "model.safetensors")


def detected(model, data):
    found = bw.load(model, "cpu").detect_all(bw.open_dataset(data, "all"))
    return [np.c_[boxes, boxes.scores, boxes.labels] for boxes in found]


@pytest.mark.parametrize("kind", RUNS)
def test_replays_give_the_eager_weights_and_boxes(kind, gpu, eagerly, request, tmp_path, capsys):
    data = request.getfixturevalue("drives" if kind == "sparsedrive" else "streets")
    longer = ["train.epochs=12", "train.validate_every=6"] if kind != "voxels" else []
    expected = eagerly(trained, kind, data, tmp_path / "eager", *longer)
    boxes = eagerly(detected, tmp_path / "eager", data)
    assert not gpu.captures and "BOXWRIGHT_GRAPHS is 0" in capsys.readouterr().err

    assert_close(trained(kind, data, tmp_path / "graphs", *longer), expected, rtol=0, atol=0)
    assert gpu.captures >= 3 and gpu.replays > gpu.captures + 4
    gpu.captures = gpu.replays = 0
    assert_close(detected(tmp_path / "graphs", data), boxes, rtol=0, atol=0)
    assert sum(map(len, boxes)) and gpu.replays > gpu.captures > 0
    assert "without CUDA graphs" not in capsys.readouterr().err


def test_training_keeps_one_graph_as_its_batches_grow(gpu, copy, tmp_path):
    (copy / "ImageSets/val.txt").write_text("")
    for number, scan in enumerate(sorted(copy.glob("training/velodyne/*"))):
        np.fromfile(scan, "<f4").reshape(-1, 4)[:: 6 - number % 6].tofile(scan)
    changes = "train.batch_size=1", "train.accumulate=1", "train.epochs=3", "augment.paste={}"
    trained("pillars", copy, tmp_path / "run", *changes)
    assert gpu.captures > 1 and gpu.most_alive == 1


def stale_graph(patch):
    """A replay that leaves out its first convolution, as if that had run on another stream."""
    whole = stand_in.Graph.replay

    def replay(graph):
        convolution = torch.ops.aten.convolution.default
        first = next(a for a in graph.tape if getattr(a.args[0], "func", None) is convolution)
        graph.tape.remove(first)
        first.args[1].data.zero_()
        whole(graph)

    patch.setattr(stand_in.Graph, "replay", replay)


def waiting_step(patch):
    """A step that reads a value on the host, after it has changed the norms' statistics."""
    whole = PointObjective.__call__

    def losses(objective, batch):
        terms = whole(objective, batch)
        assert terms["heat"].item() > 0
        return terms

    patch.setattr(PointObjective, "__call__", losses)


def failing_replay(patch):
    def replay(graph):
        for action in graph.tape[: len(graph.tape) - 9]:
            action()
        raise RuntimeError("CUDA error: unknown")

    patch.setattr(stand_in.Graph, "replay", torch.inference_mode()(replay))


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (stale_graph, "a replay differed from the eager step in weights"),
        (waiting_step, "capturing one failed (operation not permitted"),
        (failing_replay, "replaying one failed (CUDA error"),
    ],
)
def test_a_planted_fault_is_caught_and_the_run_ends_with_the_eager_weights(
    plant, cause, gpu, eagerly, streets, tmp_path, monkeypatch, capsys
):
    expected = eagerly(trained, "pillars", streets, tmp_path / "eager")
    plant(monkeypatch)
    assert_close(trained("pillars", streets, tmp_path / "graphs"), expected, rtol=0, atol=0)
    assert (
        f"Going on without CUDA graphs, with the same results: {cause}" in capsys.readouterr().err
    )


def test_a_stale_graph_in_prediction_gives_the_eager_boxes(
    gpu, eagerly, model_file, streets, monkeypatch, capsys
):
    expected = eagerly(detected, model_file, streets)
    stale_graph(monkeypatch)
    assert_close(detected(model_file, streets), expected, rtol=0, atol=0)
    assert capsys.readouterr().err.count("a replay differed") == 1


def test_a_value_from_python_is_not_frozen_into_a_graph(gpu):
    calls = count(1)
    step = Replayed(lambda x: [x * (next(calls) > 3)], CPU)  # the capture is the fourth call
    assert [step(torch.ones(1))[0].item() for _ in range(2)] == [0, 0]
    assert "differed" in step.why_eager


def test_a_capture_follows_an_eager_step_on_its_own_thread(gpu):
    step = Replayed(lambda x: [x + 1], CPU)
    step(torch.zeros(1))
    with ThreadPoolExecutor(1) as other:
        assert other.submit(step, torch.ones(1)).result()[0] == 2
    assert step(torch.full((1,), 2.0))[0] == 3 and step.replays == 1 and not step.why_eager


def test_several_gpus_are_eager_unless_asked(gpu, monkeypatch):
    monkeypatch.setattr(replay.distributed, "is_initialized", lambda: True)
    assert "several GPUs" in Replayed(list, CPU).why_eager
    monkeypatch.setenv("BOXWRIGHT_GRAPHS", "1")
    step = Replayed(lambda x: [x + 1], CPU, in_any=lambda _: True)  # another's capture fails
    assert [step(torch.ones(1))[0] for _ in range(3)] == [2, 2, 2]
    assert "another process" in step.why_eager and not gpu.replays
    monkeypatch.setenv("BOXWRIGHT_GRAPHS", "off")
    with pytest.raises(bw.InputError, match="expected 0 or 1"):
        Replayed(list, CPU)


def test_a_scan_with_more_voxels_than_any_before_loses_none(rng):
    model, scans = CenterPoint(SMALL_VOXELS, 5), []
    for points in 300, 300, 300, 9000, 9000, 9000, 300:
        scans.append(random_batch(rng, points=points)[0][1])

    def scores():
        detector = detector_of(model, "cpu", "float32", "xyzit")
        return [detector.detect(scan).scores for scan in scans]

    expected = scores()
    with stand_in.StandIn().installed() as gpu:
        assert_close(scores(), expected, rtol=0, atol=1e-5)
    assert gpu.replays and all(map(len, expected))


def test_the_main_job_on_real_scans_gives_the_eager_scores(real_data, gpu, eagerly, run, tmp_path):
    data = real_data("kitti-small")
    changes = "model.pillar_size=0.64", "train.epochs=3", "train.validate_every=0"
    changes += "augment.paste={Car=10}", "augment.objects={}"
    settings = [word for change in changes for word in ("--set", change)]

    def scores(folder):
        run("train", "centerpoint-kitti-small", data, "--out", folder / "run", *settings)
        run("predict", folder / "run", data, "--out", folder / "results")
        run("eval", data, folder / "results", "--loose", "--json", folder / "scores.json")
        return json.loads((folder / "scores.json").read_text())["Car"]

    expected = eagerly(scores, tmp_path / "eager")
    assert scores(tmp_path / "graphs") == expected
    assert expected["bev"]["R40"][1] > 10 and gpu.replays > 120
