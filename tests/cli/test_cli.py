import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import SETTINGS, labels_as_results

import boxwright as bw
from boxwright.detectors.recipes import load_recipe
from boxwright.layouts.kitti.convert import boxes_from_rows
from boxwright.layouts.kitti.rows import read_results


@pytest.fixture
def perfect(streets, tmp_path):
    """The labels, as results."""
    folder = tmp_path / "perfect"
    folder.mkdir()
    for path in (streets / "training/label_2").iterdir():
        rows = [row for row in path.read_text().splitlines() if "DontCare" not in row]
        (folder / path.name).write_text("".join(f"{row} 0.5\n" for row in rows))
    return folder


def test_simulate_train_predict_eval(run, tmp_path):
    data, out, results = tmp_path / "mes données", tmp_path / "run", tmp_path / "results"
    run("simulate", "--out", data, "--train-frames", 3, "--val-frames", 2)
    trained = run("train", "centerpoint-kitti-small", data, "--out", out, *SETTINGS)
    assert "--force" in run("train", "centerpoint-kitti-small", data, "--out", out, status=2)
    run("predict", out / "model.safetensors", data, "--out", results)
    assert sorted(path.name for path in results.iterdir()) == ["000003.txt", "000004.txt"]
    scored = run("eval", data, results, "--json", tmp_path / "scores.json")
    assert scored.split("\n", 1)[1].split("\n\n")[0] in trained and "too few labels" in scored
    assert len(json.loads((tmp_path / "scores.json").read_text())["Car"]["3d"]["R40"]) == 3


def test_results_are_what_detect_finds(run, model_file, streets, tmp_path):
    run("predict", model_file, streets, "--out", tmp_path)
    frame = bw.open_dataset(streets)[0]
    written = boxes_from_rows(read_results(tmp_path / f"{frame.id}.txt"), frame.cameras["image_2"])
    found = bw.load(model_file).detect(frame)
    assert len(written) and (bw.ops.iou_3d(written, found).max(1) > 0.99).all()


def test_loose_scans_get_rows_in_their_own_frame(run, model_file, streets, tmp_path):
    scans = streets / "training/velodyne"
    run("predict", model_file, scans, "--out", tmp_path / "all")
    run("predict", model_file, scans / "000002.bin", "--out", tmp_path / "one.txt")
    assert len(list((tmp_path / "all").iterdir())) == 9
    assert (tmp_path / "one.txt").read_text() == (tmp_path / "all/000002.txt").read_text()
    found = bw.load(model_file).detect(np.fromfile(scans / "000002.bin", "f4").reshape(-1, 4))
    written = np.loadtxt(tmp_path / "one.txt", usecols=range(7))
    np.testing.assert_allclose(written, found.geometry, atol=1e-4)


def test_only_earlier_results_are_replaced(run, model_file, copy, perfect, tmp_path):
    labels = shutil.copytree(copy / "training/label_2", tmp_path / "my labels")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.txt")}
    for folder in labels, copy / "training/label_2", copy / "training/calib":
        assert "--force" in run("predict", model_file, copy, "--out", folder, status=2)
    assert "--force" in run("eval", copy, perfect, "--json", model_file, status=2)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.txt")}
    assert "--force" in run("predict", model_file, copy, "--out", perfect, status=2)
    run("predict", model_file, copy, "--out", perfect, "--force")
    run("predict", model_file, copy, "--out", perfect)
    assert (perfect / "000008.txt").read_bytes() != before[perfect / "000008.txt"]


def test_a_failed_prediction_writes_nothing(run, model_file, copy, tmp_path):
    (copy / "training/velodyne/000008.bin").write_bytes(bytes(7))
    assert "000008.bin" in run("predict", model_file, copy, "--out", tmp_path / "out", status=2)
    assert not list(tmp_path.glob("out/*"))


def test_eval_takes_empty_files_but_not_missing_ones(run, streets, perfect):
    (perfect / "000007.txt").write_text("")
    assert "3 frames" in run("eval", streets, perfect)
    (perfect / "000007.txt").unlink()
    assert "000007.txt: no such file. 1 of the 3 frames" in run("eval", streets, perfect, status=2)
    assert "2 of its 3 frames" in run("eval", streets, perfect, "--partial")
    assert "the last a score" in run("eval", streets, streets / "training/label_2", status=2)


def test_loose_overlaps_forgive_a_box_that_is_a_little_off(run, streets, perfect, tmp_path):
    for path in perfect.iterdir():
        rows = read_results(path)
        rows.values[:, 8] *= 0.6  # the width
        path.write_text(rows.text())
    scores = []
    for options in [], ["--loose"]:
        run("eval", streets, perfect, "--json", tmp_path / "scores.json", *options)
        scores.append(json.loads((tmp_path / "scores.json").read_text())["Car"])
    assert scores[0]["3d"]["R40"] == [0, 0, 0] != scores[1]["3d"]["R40"] == scores[0]["bbox"]["R40"]


def test_mistakes_give_one_line(run, streets, model_file, tmp_path):
    out = "--out", tmp_path / "out"
    for words, named in [
        (("train", "centerpoint", streets, *out), "centerpoint-kitti-small"),
        (("train", "centerpoint-kitti", tmp_path, *out), "not a dataset"),
        (("train", "centerpoint-kitti", streets, *out, "--set", "a=1"), "unknown key a"),
        (("train", "centerpoint-kitti", streets, *out, "--device", "cuda:99"), "cuda:99"),
        (("train", "centerpoint-kitti", streets, "--out", model_file), str(model_file)),
        (("predict", tmp_path / "none", streets, *out), "none: no such model"),
        (("predict", model_file, streets, *out, "--split", "dev"), "dev.txt"),
        (("predict", model_file, tmp_path, *out), "holds no scans"),
        (("simulate", "--out", streets, "--layout", "nuscenes", "--force"), "another layout"),
        (("eval", streets, tmp_path / "none"), "none: not a folder"),
    ]:
        (line,) = run(*words, status=2).splitlines()
        assert line.startswith("error: ") and named in line


def test_recipes(run):
    assert "for a laptop" in run("recipes")
    assert "epochs = 7" in run("recipes", "centerpoint-kitti", "--set", "train.epochs=7")


def test_demo_finishes_what_is_missing(run, streets, tmp_path):
    shutil.copytree(streets, tmp_path / "data")
    assert "Car         bev" in run("demo", "--out", tmp_path, *SETTINGS)
    assert np.asarray(Image.open(tmp_path / "boxes.png")).std() > 10
    assert "Keeping the finished run" in run("demo", "--out", tmp_path, *SETTINGS)


def test_light_commands_never_import_torch(streets, perfect, drives, tmp_path):
    found, tracks = tmp_path / "found.json", tmp_path / "tracks.json"
    found.write_text(json.dumps(labels_as_results(drives)))
    nuscenes = ["track", drives, found, "--out", tracks], ["eval", drives, tracks]
    for words in ["--help"], ["recipes"], ["eval", streets, perfect], *nuscenes:
        command = [sys.executable, "-X", "importtime", "-m", "boxwright", *words]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
        assert "boxwright.cli" in imported and not imported & {"torch", "triton"}


@pytest.mark.parametrize(("recipe", "status"), [("smoke-kitti", 0), ("none", 2)])
def test_the_process_ends_quietly_with_its_status_and_all_its_output(recipe, status):
    pytest.importorskip("triton")  # which complains if its objects are left alive at exit
    words = "-c", "import triton, boxwright.__main__", "recipes", recipe
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
    assert done.returncode == status and len(done.stderr.splitlines()) == bool(status)
    assert done.stdout == ("" if status else load_recipe(recipe).toml())
