"""Every command on a folder of one's own."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support import TESTS, TINY, TINY_CAMERA, TINY_MONO, as_folder, saved_model

import boxwright as bw
from boxwright.data.io.rows import read_boxes, result_rows
from boxwright.detectors.centerpoint.auto import auto_recipe
from boxwright.detectors.recipes import load_recipe
from examples import own_center_head


@pytest.fixture(scope="module")
def own(drives, tmp_path_factory):
    """Simulated drives with everything that the layout can hold."""
    root, dataset = tmp_path_factory.mktemp("own") / "mes données", bw.open_dataset(drives)
    frames = [
        replace(f, points=f.read_points(1)[:, :4], boxes=f.boxes[~f.boxes.unseen]) for f in dataset
    ]
    as_folder(frames, root)
    lines = ["id scene timestamp x y z qw qx qy qz"]
    for frame in frames:
        pose, boxes = frame.world_from_lidar, frame.boxes
        turn = Rotation.from_matrix(pose[:3, :3]).as_quat()[[3, 0, 1, 2]]
        lines.append(
            " ".join(map(str, [frame.id, frame.scene, frame.timestamp, *pose[:3, 3], *turn]))
        )
        (root / f"labels/{frame.id}.txt").write_text(
            result_rows(replace(boxes, scores=np.ones(len(boxes))))
        )
        for name in "CAM_FRONT", "CAM_BACK":
            camera, calibration = frame.cameras[name], root / f"calib/camera/{name}/{frame.id}.json"
            for folder in calibration.parent, root / "camera" / name:
                folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(camera.image, root / f"camera/{name}/{frame.id}.jpg")
            given = {"intrinsic": camera.image_from_cam[:, :3], "extrinsic": camera.cam_from_lidar}
            calibration.write_text(
                json.dumps({key: value.tolist() for key, value in given.items()})
            )
    (root / "frames.txt").write_text("\n".join(lines))
    return root


def test_the_folder_holds_what_the_tables_did(own, drives):
    theirs = {frame.id: frame for frame in bw.open_dataset(drives)}
    for frame in bw.open_dataset(own, "all"):
        other = theirs[frame.id]
        assert (frame.scene, frame.timestamp) == (other.scene, other.timestamp)
        np.testing.assert_allclose(frame.world_from_lidar, other.world_from_lidar, atol=1e-9)
        seen = other.boxes[~other.boxes.unseen]
        assert frame.boxes.track_ids.tolist() == seen.track_ids.tolist()
        np.testing.assert_allclose(frame.boxes.velocities, seen.velocities, atol=1e-4)


@pytest.mark.parametrize(
    ("recipe", "changes"),
    [
        (
            "centerpoint-auto",
            ["model.pillar_size=0.8", "train.epochs=1", "model.decode.min_score=0.01"],
        ),
        ("smoke-kitti", [*TINY_MONO, "model.camera=CAM_FRONT"]),
        ("sparsedrive-nuscenes", [*TINY_CAMERA, "train.epochs=1"]),
    ],
)
def test_each_detector_trains_predicts_tracks_and_is_scored(recipe, changes, own, run, tmp_path):
    settings = [word for change in changes for word in ("--set", change)]
    said = run("train", recipe, own, "--out", tmp_path / "run", *settings)
    assert "Holding out the last 2 frames" in said and (tmp_path / "run/report.html").is_file()
    assert ("model.velocity=true" in said) == (recipe == "centerpoint-auto")
    run("predict", tmp_path / "run", own, "--tracks", "--out", tmp_path / "tracks")
    assert "AMOTA" in run("eval", own, tmp_path / "tracks", "--json", tmp_path / "scores.json")
    assert {"classes", "breakdown", "amota"} <= json.loads(
        (tmp_path / "scores.json").read_text()
    ).keys()
    assert "--force" in run("predict", tmp_path / "run", own, "--out", own / "labels", status=2)


def test_labels_as_detections_score_100_and_are_tracked(own, run, tmp_path):
    for frame in bw.open_dataset(own, "all"):
        boxes = replace(frame.boxes, scores=np.ones(len(frame.boxes)), track_ids=None)
        (tmp_path / f"{frame.id}.txt").write_text(result_rows(boxes))
    run("track", own, tmp_path, "--split", "all", "--out", tmp_path / "tracks")
    run("eval", own, tmp_path / "tracks", "--split", "all", "--json", tmp_path / "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert scores["mean_3d_ap"] == 100 and scores["label_metrics"]["mota"]["car"] > 0.9
    assert scores["breakdown"]["all"]["all"]["missed"] == 0
    assert "--force" in run("track", own, tmp_path, "--out", tmp_path, status=2)


def test_a_model_adapts_to_other_fields_and_scales_or_refuses(streets, run, tmp_path):
    source, points = (
        saved_model(tmp_path, "centerpoint-kitti-small", TINY, 4),
        bw.open_dataset(streets)[0].points,
    )
    detector, bright = bw.load(source, "cpu", "float32"), points * np.float32([1, 1, 1, 255])
    expected, fields = detector.detect(points).scores[:9], detector.point_fields
    assert (
        abs(detector.detect(points * np.float32([1, 1, 1, 0])).scores[:9] - expected).max() > 1e-4
    )
    wide = points * np.float32([1, 1, 1, 4095])
    for given in (
        bright,
        bw.Frame("a", wide, point_fields=fields, intensity_scale=4095),
        bw.Frame("a", np.c_[bright, bright[:, 0]], point_fields=(*fields, "age")),
    ):
        assert detector.detect(given).scores[:9] == pytest.approx(expected, abs=1e-5)
    for given, message in (
        (wide, "intensity_scale"),
        (bw.Frame("a", points[:, :3], point_fields=fields[:3]), "intensity too"),
    ):
        with pytest.raises(bw.InputError, match=message):
            detector.detect(given)
    np.c_[bright, np.arange(len(points)) % 32][: len(points) // 4 * 4].astype("f4").tofile(
        tmp_path / "a.bin"
    )
    run(
        "predict", source, tmp_path / "a.bin", "--precision", "float32", "--out", tmp_path / "a.txt"
    )
    assert read_boxes(tmp_path / "a.txt", True).scores[:9] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("sizes", "reach", "pillars", "groups"),
    [
        ({"boat": (40, 9, 15)}, 200, (1, 2.5), 1),
        ({"traffic cone": (0.4, 0.4, 0.7)}, 15, (0.05, 0.14), 1),
        ({"boat": (40, 9, 15), "buoy": (0.4, 0.4, 0.7)}, 60, (0.2, 0.35), 2),
    ],
)
def test_the_automatic_recipe_suits_boats_and_cones(sizes, reach, pillars, groups, rng, tmp_path):
    def frame(number):
        places = rng.uniform(-reach, reach, (len(sizes), 2)) * 0.7
        geometry = np.c_[places, np.zeros(len(sizes)), list(sizes.values()), np.zeros(len(sizes))]
        points = rng.uniform([-reach, -reach, -1, 0], [reach, reach, 1, 3000], (999, 4))
        return bw.Frame(
            str(number), points, bw.Boxes(geometry, np.arange(len(sizes)), tuple(sizes))
        )

    recipe, _ = auto_recipe(as_folder(map(frame, range(30)), tmp_path))
    model, longest = recipe.model, max(size[0] for size in sizes.values())
    assert set(model.classes) == set(sizes) and len(model.groups) == groups
    assert pillars[0] <= model.pillar_size <= pillars[1] and model.field_units == (4095,)
    assert 15 * np.prod(model.neck.strides) * model.pillar_size >= longest
    centres = np.concatenate([f.boxes.geometry[:, :3] for f in bw.open_dataset(tmp_path, "train")])
    assert (centres > model.point_range[:3]).all() and (centres < model.point_range[3:]).all()
    (tmp_path / "mine.toml").write_text(recipe.toml())
    assert load_recipe(tmp_path / "mine.toml") == recipe


def test_every_layout_gets_a_breakdown_and_the_plain_scores(model_file, streets, run, tmp_path):
    run("predict", model_file, streets, "--out", tmp_path / "found")
    assert "visibility: fully visible" in run("eval", streets, tmp_path / "found")
    assert "BEV 0.7" in run("eval", streets, tmp_path / "found", "--plain")


def test_the_docs_page_runs_as_written(streets, run, tmp_path, monkeypatch):
    page = (TESTS.parent / "docs/own-data.md").read_text()
    rows, commands = (re.search(f"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("text", "sh"))
    (tmp_path / "rows.txt").write_text(rows)
    assert read_boxes(tmp_path / "rows.txt").names == ["car", "traffic cone"]
    as_folder(bw.open_dataset(streets, "train"), tmp_path / "site")
    monkeypatch.chdir(tmp_path)
    quick = ["--set", "train.epochs=1", "--set", "model.pillar_size=0.8"]
    for _, *words in map(str.split, commands.splitlines()):
        run(*words, *quick * (words[0] == "train"))
    frame = bw.open_dataset("site")[0]
    exported, own = (bw.load(path, "cpu", "float32").detect(frame) for path in ("site.onnx", "run"))
    assert len(own) and exported.scores[:5] == pytest.approx(own.scores[:5], abs=1e-3)


def test_the_example_network_learns():
    assert own_center_head.main() > 0.85
