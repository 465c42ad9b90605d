"""The exported bundle, in a plain twin of what Autoware's node does around its two networks."""

import numpy as np
import onnxruntime
import pytest
import yaml
from support import assert_same_rows, saved_model

import boxwright as bw
from boxwright.deploy import autoware
from boxwright.geometry import wrap_angle

SMALL = [
    "model.point_range=[-20.48, -15.36, -5, 20.48, 15.36, 5]",
    "model.neck={channels=[8, 8], strides=[1, 2], depths=[0, 0], resampled_channels=8}",
    *("model.head_channels=8", "model.decode.min_score=0", "model.decode.nms_iou=1"),
]


def node(folder, points):
    """Rows of a box, its velocity, score and label, for every cell, before suppression."""
    given = yaml.safe_load((folder / "ml_package.param.yaml").read_text())["/**"]["ros__parameters"]
    own = given["model_params"]
    (low, high), size = (
        np.float32(own["point_cloud_range"]).reshape(2, 3),
        np.float32(own["voxel_size"]),
    )
    columns, rows, _ = ((high - low) / size).astype(int)
    points = points[((points[:, :3] >= low) & (points[:, :3] < high)).all(1)]
    places = ((points[:, :2] - low[:2]) / size[:2]).astype(int).clip(max=[columns - 1, rows - 1])
    pillars = np.unique(places, axis=0)
    features = np.zeros((own["max_voxel_size"], 32, own["encoder_in_feature_size"]), np.float32)
    for slots, place in zip(features, pillars, strict=False):
        members = points[(places == place).all(1)][:32]
        xyz, centre = members[:, :3], low + size * (np.r_[place, 0] + 0.5)
        slots[: len(members)] = np.c_[members, xyz - xyz.mean(0), xyz - centre]

    def run(part, values):
        session = onnxruntime.InferenceSession(folder / given[f"{part}_onnx_path"])
        return session.run(None, {session.get_inputs()[0].name: values})

    grid = np.zeros((1, 32, rows, columns), np.float32)
    grid[0][:, pillars[:, 1], pillars[:, 0]] = run("encoder", features)[0][: len(pillars), 0].T
    heat, offset, z, (w, length, h), rot, velocity = (maps[0] for maps in run("head", grid))
    cells = np.indices(heat.shape[1:])[::-1] + offset
    x, y = cells * size[:2, None, None] * own["downsample_factor"] + low[:2, None, None]
    yaw, score = wrap_angle(-np.arctan2(*rot) - np.pi / 2), 1 / (1 + np.exp(-heat.max(0)))
    values = [x, y, *z, *np.exp([length, w, h]), yaw, *velocity, score, heat.argmax(0)]
    return np.reshape(values, (11, -1)).T, own


@pytest.mark.parametrize(
    ("fields", "height", "changes"),
    [(5, 0, []), (4, 1.75, ["model.double_angle=true", "model.velocity=false", "model.stride=2"])],
)
def test_the_node_would_find_the_models_boxes(
    fields, height, changes, run, rng, tmp_path, monkeypatch
):
    monkeypatch.setattr(autoware, "_PILLARS", 4000)
    source = saved_model(tmp_path, "centerpoint-autoware", SMALL + changes, fields)
    points = np.float32(rng.uniform([-9, -9, -2, 0, 0], [9, 9, 1, 255, 0.1], (9000, 5)))
    out = tmp_path / "bundle"
    command = "export", source, "--target", "autoware", "--lidar-height", height, "--out", out
    run(*command)
    assert "--force" in run(*command, status=2)
    cells, parameters = node(out, points + np.float32([0, 0, height, 0, 0]))
    assert parameters["class_names"] == ["CAR", "TRUCK", "BUS", "BICYCLE", "PEDESTRIAN"]
    assert parameters["has_twist"] == (fields == 5)
    own = points if fields == 5 else points[:, :4] / [1, 1, 1, 255]
    boxes = bw.load(source, "cpu", "float32").detect(own)[:100]
    velocities = np.zeros((100, 2)) if boxes.velocities is None else boxes.velocities
    lifted = boxes.geometry + np.eye(7)[2] * height
    assert_same_rows(cells, np.c_[lifted, velocities, boxes.scores, boxes.labels], 1e-3)


def test_a_model_that_does_not_fit_is_refused(model_file, run, tmp_path):
    said = run("export", model_file, "--target", "autoware", "--out", tmp_path, status=2)
    assert "32 pillar channels" in said and "centerpoint-autoware" in said
