"""An output records what made it, replaces only its own kind, and is whole or not there."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import AUTO, SETTINGS, texts_in, yard

import boxwright as bw
from boxwright.engine.training import loop
from boxwright.engine.training.batches import Batches, flattened
from boxwright.outputs import Origin, Output, recorded

ORIGIN = Origin("predict", "detections", "a", 1, "data", "val")


def write(folder, text, origin=ORIGIN, names=("1.txt", "2.txt"), force=False):
    Output(folder, names, origin, force).write([text] * len(names))


@pytest.mark.parametrize(
    "other",
    [
        Origin("track", "tracks", "a", 1, "data", "val"),
        Origin("predict", "detections", "b", 2, "data", "val"),
        Origin("predict", "detections", "a", 1, "testing", "test"),
    ],
)
def test_another_kind_model_or_dataset_needs_force_and_then_replaces_all(other, tmp_path):
    write(out := tmp_path / "out", "old")
    (out / "notes.md").write_text("mine")
    for names in ["2.txt"], ["3.txt"]:
        with pytest.raises(bw.InputError, match="holds detections of a for data split val"):
            write(out, "new", other, names)
    write(out, "new", other, ["3.txt"], force=True)
    assert texts_in(out) == {"3.txt": "new", "notes.md": "mine"}


def test_tracks_replace_all_of_an_earlier_run_or_none(tmp_path):
    write(tmp_path / "out", "old", tracks := Origin("track", "tracks", "a", 1, "data", "all"))
    with pytest.raises(bw.InputError, match="holds tracks"):
        write(tmp_path / "out", "new", tracks, ["2.txt"])


def test_a_retrained_model_replaces_its_results_until_they_are_edited(tmp_path):
    write(out := tmp_path / "out", "old")
    write(out, "new", Origin("predict", "detections", "a", 2, "data", "all"))
    (out / "2.txt").write_text("corrected")
    with pytest.raises(bw.InputError, match=r"2\.txt: exists"):
        write(out, "newer")
    assert texts_in(out) == {"1.txt": "new", "2.txt": "corrected"}


@pytest.mark.parametrize("error", [OSError(28, "No space left"), KeyboardInterrupt()])
def test_a_failure_at_any_move_leaves_the_earlier_results(error, tmp_path, monkeypatch):
    write(out := tmp_path / "out", "old")
    rename, seen = Path.rename, []
    for failing in range(8):
        moves = iter(range(99))

        def flaky(source, target, moves=moves, failing=failing):
            if next(moves) == failing:
                raise error
            rename(source, target)
            try:  # as a reader would find it after a kill
                seen.append(set(texts_in(out).values()) if recorded(out) else {"old"})
            except bw.InputError:
                seen.append({"old"})

        with monkeypatch.context() as patch, pytest.raises(type(error)):
            patch.setattr(Path, "rename", flaky)
            write(out, "new")
        assert texts_in(out) == {"1.txt": "old", "2.txt": "old"} and recorded(out)
    assert all(len(contents) == 1 for contents in seen)


def test_no_command_replaces_a_users_file(model_file, run, tmp_path):
    data = yard(tmp_path / "data", names=["Car"], toml="frame_rate = 10")
    (data / "labels").rename(tmp_path / "marked")
    (data / "labels").symlink_to(tmp_path / "marked")
    run("predict", model_file, data, "--split", "all", "--out", tmp_path / "found")
    (mine := tmp_path / "mine").mkdir()
    contents = {"4.txt": "1 0 0 0 0 1 0 0 0 0 1 0 0 0 0 1", "a.json": "{}", "report.html": "<p>"}
    for name, text in contents.items():
        (mine / name).write_text(text)
    (data / "labels/4.txt").rename(tmp_path / "4.txt")
    for words in (
        ("predict", model_file, data, "--split", "all", "--out", mine),
        ("predict", model_file, data / "points/4.bin", "--out", mine / "4.txt"),
        ("predict", model_file, data, "--split", "all", "--out", tmp_path / "marked"),
        ("track", data, tmp_path / "found", "--out", mine),
        ("track", data, tmp_path / "found", "--out", tmp_path / "found"),
        ("check", data, "--json", mine / "a.json"),
        ("check", data, "--json", tmp_path / "marked/new.json"),
        ("view", data, "--out", mine / "report.html"),
        ("train", "centerpoint-auto", data, "--out", mine, *AUTO),
    ):
        assert "--force" in run(*words, status=2)
    run(
        "predict", model_file, data, "--split", "all", "--out", data / "labels", "--force", status=2
    )
    assert texts_in(mine) == contents and len(texts_in(tmp_path / "marked")) == 4


def test_one_scans_results_do_not_replace_anothers(model_file, streets, run, tmp_path):
    first, second = sorted((streets / "training/velodyne").iterdir())[:2]
    out = tmp_path / "boxes.txt"
    for _ in range(2):
        run("predict", model_file, first, "--out", out)
    kept = out.read_text()
    assert f"frame {first.stem}" in run("predict", model_file, second, "--out", out, status=2)
    assert out.read_text() == kept


def test_a_run_keeps_the_recipe_file_that_it_was_given(streets, run, tmp_path):
    text = "# mine\n" + run("recipes", "centerpoint-kitti-small", *SETTINGS)
    (recipe := tmp_path / "run-recipe.toml").write_text(text)
    assert "--force" in run(
        "train", recipe, streets, "--out", tmp_path, "--set", "train.epochs=1", status=2
    )
    run("train", recipe, streets, "--out", tmp_path)
    assert recipe.read_text() == text


def test_kittis_test_results_stay_apart_and_hold_nothing_else(model_file, copy, run, tmp_path):
    shutil.copytree(copy / "training", copy / "testing", ignore=shutil.ignore_patterns("label_2"))
    for path in (copy / "testing/velodyne").iterdir():
        path.write_bytes(path.read_bytes()[16:])
    run("predict", model_file, copy, "--split", "test", "--out", out := tmp_path / "out")
    assert sorted(texts_in(out)) == [f"{number:06d}.txt" for number in range(9)]
    assert "split test" in run("predict", model_file, copy, "--out", out, status=2)
    assert "split test" in run("eval", copy, out, status=2)


def test_trained_on_and_stale_input_is_named(model_file, copy, run, tmp_path):
    model, out = shutil.copy(model_file, tmp_path / "a.safetensors"), tmp_path / "out"
    for folder, suffix in ("velodyne", "bin"), ("calib", "txt"), ("label_2", "txt"):
        shutil.copy(*(copy / f"training/{folder}/00000{k}.{suffix}" for k in (1, 7)))
    run("predict", model, copy, "--out", out)
    said = run("eval", copy, out, "--json", tmp_path / "scores.json")
    assert "trained on 1 of these 3 frames" in said and "changed" not in said
    assert json.loads((tmp_path / "scores.json").read_text())["trained_on"] == 1
    model.write_bytes(model.read_bytes()[:-4] + bytes(4))
    assert "has changed since it made these" in run("eval", copy, out)
    (copy / "training/velodyne/000008.bin").write_bytes(bytes(32))
    assert "made from other scans" in run("eval", copy, out)
    shutil.rmtree(tmp_path / ".boxwright")  # as results from before there were records
    assert "trained on" not in run("eval", copy, out)


def test_the_chosen_split_stays_with_its_model_as_frames_are_added(run, tmp_path):
    data, out = yard(tmp_path / "data", range(10, 15)), tmp_path / "out"
    run("train", "centerpoint-auto", data, "--out", tmp_path / "run", *AUTO)
    yard(data, range(10))
    assert bw.open_dataset(data).ids == ["12", "13", "14"]
    assert "held out" in run("predict", tmp_path / "run", data, "--out", out)
    assert list(texts_in(out)) == ["14.txt"]
    said = run("eval", data, out)
    assert "Split val, 1 frames\n" in said and "trained on" not in said
    other = yard(tmp_path / "other", 15, change=lambda points, _: points[1:])
    run("predict", tmp_path / "run", other, "--out", tmp_path / "others")
    assert len(texts_in(tmp_path / "others")) == 3


@pytest.mark.parametrize("changed", ["velodyne/000002.bin", "calib/000002.txt"])
def test_a_run_does_not_continue_on_changed_files(changed, copy, run, tmp_path, monkeypatch):
    words = "train", "centerpoint-kitti-small", copy, "--out", tmp_path / "run", *SETTINGS
    with monkeypatch.context() as patch:
        patch.setattr(loop, "_interval", lambda *_: -1)
        patch.setattr(
            Batches, "__getitem__", lambda b, k: flattened(b.batch(k)) if k < 2 else bw.InputError()
        )
        run(*words, status=2)
    path = copy / "training" / changed
    if path.suffix == ".bin":
        values = np.fromfile(path, "f4")
        values[len(values) // 4] += 1
        values.tofile(path)
    else:
        path.write_text(path.read_text().replace("-2.7000", "-3.7000"))
    assert "differs in its scans or images" in run(*words, status=2)


def test_the_whole_of_kitti_has_the_usual_split(tmp_path):
    (labels := tmp_path / "training/label_2").mkdir(parents=True)
    for number in range(7481):
        (labels / f"{number:06d}.txt").touch()
    train, val = bw.open_dataset(tmp_path, "train"), bw.open_dataset(tmp_path)
    assert (len(train), len(val), val.split) == (3712, 3769, "val")
    assert (train.ids[:3], val.ids[:3]) == (
        ["000000", "000003", "000007"],
        ["000001", "000002", "000004"],
    )
    (labels / "000009.txt").unlink()
    assert bw.open_dataset(tmp_path).split == "trainval"
