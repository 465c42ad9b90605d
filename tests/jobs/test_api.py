"""`bw.train` and `bw.evaluate`, and what a library must leave alone."""

import ctypes
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import TINY

import boxwright as bw
from boxwright.engine.training.loop import Loop

RECIPE = "centerpoint-kitti-small"


def test_they_do_what_the_commands_do(streets, model_file, run, tmp_path):
    scores = bw.train(RECIPE, str(streets), str(tmp_path / "run"), changes=TINY, device="cpu")
    assert (tmp_path / "run/model.safetensors").read_bytes() == model_file.read_bytes()
    assert (tmp_path / "run/report.html").is_file() and "AP R40" in str(scores)
    run("predict", tmp_path / "run", streets, "--out", tmp_path / "found", "--device", "cpu")
    said = run("eval", streets, tmp_path / "found", "--json", tmp_path / "scores.json")
    bw.evaluate(streets, tmp_path / "found", min_score=np.float32(0.5), json=tmp_path / "a.json")
    again = bw.evaluate(str(streets), str(tmp_path / "found"))
    assert json.dumps(again, indent=2) + "\n" == (tmp_path / "scores.json").read_text()
    assert str(again) in said and scores["Car"] == again["Car"]


def test_changes_take_python_values_in_any_thread(streets, tmp_path):
    changes = {
        "model.neck": {"channels": (8, 8), "strides": np.array([2, 2]), "depths": [0, 0]},
        "model.pillar_size": np.float64(0.8),
        "model.double_angle": False,
        "data.aliases": {"Big van": "Car"},
        "train.epochs": np.int64(1),
    }
    with ThreadPoolExecutor(1) as other:
        other.submit(bw.train, RECIPE, streets, tmp_path, changes=changes, workers=0).result()
    recipe = bw.load(tmp_path).header.recipe
    assert recipe.model.neck.strides == (2, 2) and not recipe.model.double_angle
    assert recipe.data.aliases == {"Big van": "Car"} and recipe.train.epochs == 1


def test_an_interrupt_saves_and_leaves_the_caller_alive(streets, tmp_path, monkeypatch, capsys):
    take = Loop._take

    def interrupted(loop, *others):
        take(loop, *others)
        if loop._done == 2:
            os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Loop, "_take", interrupted)
        bw.train(RECIPE, streets, tmp_path, changes=TINY, workers=0)
    assert bw.train(RECIPE, streets, tmp_path, changes=TINY, workers=0)
    assert "from step" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"changes": "train.epochs=1"}, "changes is a mapping"),
        ({"changes": {"train.epochs": None}}, "cannot hold None"),
        ({"changes": {"train.epoch": 1}}, "unknown key train.epoch"),
        ({"seed": -1}, "seed is a whole number"),
    ],
)
def test_bad_arguments_are_named(options, message, streets, tmp_path):
    with pytest.raises(bw.InputError, match=message):
        bw.train(RECIPE, streets, tmp_path, **options)


def test_only_a_command_tunes_the_allocator(streets, model_file, run, tmp_path, monkeypatch):
    tuned = []
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_", raising=False)
    whole = ctypes.CDLL.__getattr__

    def noting(library, name):
        return (lambda *own: tuned.append(own)) if name == "mallopt" else whole(library, name)

    monkeypatch.setattr(ctypes.CDLL, "__getattr__", noting)
    bw.load(model_file).detect(bw.open_dataset(streets)[0])
    with torch.no_grad():  # nor does training depend on the caller's mode
        bw.train(RECIPE, streets, tmp_path / "run", changes=TINY)
    assert not tuned
    run("predict", model_file, streets, "--out", tmp_path / "found")
    assert tuned
