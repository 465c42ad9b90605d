"""The package in `examples/plugin`, offered through its entry points, under every command."""

import json
import shutil
import subprocess
import sys
import tomllib
from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import SETTINGS, TESTS, assert_same_rows

import boxwright as bw
from boxwright import layouts, plugins
from boxwright.extend.layouts import PlainResults, Renaming

EXAMPLE = TESTS.parent / "examples/plugin"
QUICK = {"train.epochs": 2, "model.pillar_size": 0.8, "model.decode.min_score": 0.01}


def offer(folder, project):
    """What installing the project would leave."""
    info = folder / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, names in project["entry-points"].items():
            print(f"[{group}]", *(f"{k} = {v}" for k, v in names.items()), sep="\n", file=file)
    plugins._offers.cache_clear()


@pytest.fixture
def site(tmp_path, monkeypatch):
    offer(tmp_path / "site", tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"])
    for folder in EXAMPLE, tmp_path / "site":
        monkeypatch.syspath_prepend(folder)
    yield tmp_path / "site"
    plugins._offers.cache_clear()


@pytest.fixture
def logbook(streets, tmp_path):
    root, entries = tmp_path / "logbook", []
    root.mkdir()
    for split in "train", "val":
        for number, frame in enumerate(bw.open_dataset(streets, split)):
            camera = frame.cameras["image_2"]
            np.save(root / f"{frame.id}.npy", frame.points)
            shutil.copy(camera.image, root)
            labels = zip(frame.boxes.names, frame.boxes.geometry.tolist(), strict=True)
            entries.append(
                {"id": frame.id, "split": split, "drive": split, "time": number / 10}
                | {"scan": f"{frame.id}.npy", "image": camera.image.name}
                | {"objects": [{"class": name, "box": box} for name, box in labels]}
            )
    lens = {name: getattr(camera, name).tolist() for name in ("image_from_cam", "cam_from_lidar")}
    book = {"camera": lens | {"size": camera.size}, "frames": entries}
    (root / "logbook.json").write_text(json.dumps(book))
    return root


def test_the_examples_go_through_every_command(site, logbook, run, tmp_path):
    pytest.importorskip("onnxscript")
    model, found, tracks = (tmp_path / name for name in ("run", "found", "tracks"))
    assert "labelled frames       9" in run("check", logbook)
    settings = [f"--set={key}={value}" for key, value in QUICK.items()]
    assert "mean_bev_ap" in run(
        "train", EXAMPLE / "fusion.toml", logbook, "--out", model, *settings
    )
    run("predict", model, logbook, "--out", found)
    assert "Split val, 3 frames" in run("eval", logbook, found)
    run("track", logbook, found, "--out", tracks)
    assert all("track_id" in path.read_text() for path in tracks.iterdir())
    run("view", logbook, tracks, "--out", tmp_path / "report.html")
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()
    run("export", model, "--out", tmp_path / "fusion.onnx")

    frame = bw.open_dataset(logbook)[0]
    own, exported = (bw.load(p, "cpu", "float32") for p in (model, tmp_path / "fusion.onnx"))
    boxes = own.detect(frame)
    assert own.sensors == ("lidar", "camera") and len(boxes) > 5
    assert_same_rows(exported.detect(frame), boxes[:5], 1e-3)
    camera = frame.cameras["front"]
    dark = bw.Camera(
        camera.image_from_cam,
        camera.cam_from_lidar,
        camera.size,
        np.zeros((*camera.size[::-1], 3), np.uint8),
    )
    blind = own.detect(bw.Frame("a", frame.points[:, :3], cameras={"front": dark}))
    assert not np.allclose(blind.scores[:5], boxes.scores[:5])

    shutil.rmtree(next(site.iterdir()))
    plugins._offers.cache_clear()
    with pytest.raises(bw.InputError, match=r"made with boxwright-example 1\.0, but no detector"):
        bw.load(model)


def test_centerpoint_takes_the_encoder_and_its_settings(site, streets, run, tmp_path):
    words = "train", "centerpoint-kitti-small", streets, "--out", tmp_path / "run", *SETTINGS
    words += "--set=model.encoder=slices", "--set=model.encoder_settings.slices=3"
    said = run(*words, "--set=model.encoder_settings.slice=3", status=2)
    assert "unknown key model.encoder_settings.slice" in said
    run(*words)
    detector = bw.load(tmp_path / "run")
    assert detector.config.encoder_settings == {"slices": 3, "channels": 32}
    assert load_file(tmp_path / "run/model.safetensors")["encoder.floors"].shape == (3,)


def test_a_layout_needs_no_pytorch(site, logbook):
    program = "import sys, boxwright as bw; bw.open_dataset(sys.argv[1])[0].points"
    program = f"import sys; sys.path += sys.argv[2:]; {program}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, logbook, site, EXAMPLE], check=True)


@pytest.mark.parametrize("key", ["kind", "encoder"])
def test_a_model_file_cannot_choose_an_import(key, model_file, tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    with safe_open(model_file, "pt") as file:
        header = json.loads(file.metadata()["boxwright"])
    for name in "trap", "trap:Method":
        header["recipe"]["model"][key] = name
        save_file(load_file(model_file), tmp_path / "a", {"boxwright": json.dumps(header)})
        with pytest.raises(bw.InputError, match=f"named '{name}' is installed"):
            bw.load(tmp_path / "a")


def test_a_broken_package_is_named(site, streets):
    entries = {"boxwright.layouts": {"other": "no_such_module:LAYOUT"}}
    offer(site, {"name": "broken", "version": "2", "entry-points": entries})
    with pytest.raises(bw.InputError, match="the layout 'other' of broken 2 cannot be loaded"):
        bw.open_dataset(streets)


def test_any_detector_gets_points_as_it_was_trained_on_them(site, streets, tmp_path, monkeypatch):
    changes = QUICK | {
        "model.encoder": "pillars",
        "model.encoder_settings": {},
        "data.point_fields": [],
    }
    bw.train(EXAMPLE / "fusion.toml", streets, tmp_path / "run", changes=changes, device="cpu")
    detector, frame = bw.load(tmp_path / "run", "cpu", "float32"), bw.open_dataset(streets)[0]
    in_bytes = frame.points * [1, 1, 1, 255]
    found = detector.detect(bw.Frame("a", in_bytes, cameras=frame.cameras))
    assert_same_rows(found, detector.detect(frame)[:5], 1e-3)
    with pytest.raises(bw.InputError, match="takes points of shape"):
        detector.detect(bw.Frame("a", in_bytes[:, :3], cameras=frame.cameras))
    monkeypatch.setattr(detector, "sensors", ("lidar",))
    assert not len(detector.detect(np.empty((0, 4))))


def test_a_layout_that_refines_another_has_its_own_results(site, logbook, monkeypatch):
    from boxwright_example.logbook import LOGBOOK, Logbook

    class Refined(Logbook):
        pass

    refined = LOGBOOK._replace(dataset=Refined, results=layouts.ResultFormat())
    monkeypatch.setattr(layouts, "every_layout", lambda: [LOGBOOK, refined])
    assert layouts.result_format(Refined(logbook)) is refined.results
    assert layouts.result_format(Logbook(logbook)) is LOGBOOK.results


def test_force_replaces_no_file_of_a_dataset(site, logbook, copy, tables, run):
    for root, name in (
        (logbook, "logbook.json"),
        (copy, "training/velodyne/000001.bin"),
        (tables.root, next(tables.root.rglob("sample_annotation.json"))),
    ):
        before = (root / name).read_bytes()
        assert "a dataset's own" in run("check", root, "--json", root / name, "--force", status=2)
        assert (root / name).read_bytes() == before


def test_plain_results_rename_both_sides(site, logbook):
    dataset = bw.open_dataset(logbook)
    found = [replace(frame.boxes, scores=np.ones(len(frame.boxes))) for frame in dataset]
    results = PlainResults(dataset, found, Renaming({"Car": "Auto"}))
    assert "Auto" in results.labels(0).names and results.labels(0).names == results.boxes(0).names
    assert results.scores()[0].summary["classes"]["Auto"]["bev"]["0.5"] == pytest.approx(100)
