from random import Random

import numpy as np
import pytest

import boxwright as bw
from boxwright.data.ground import ground_in
from boxwright.data.simulator.town import rigs
from boxwright.data.simulator.town.plan import random_town


@pytest.mark.parametrize("seed", range(3))
def test_labels_hold_their_points_stand_on_the_ground_and_never_overlap(seed):
    rng = np.random.default_rng(seed)
    points, boxes = rigs.scanned(random_town(Random(seed)), rigs.random_rig(rng), rng)
    roomy = boxes.geometry + np.array([0, 0, 0, 0.3, 0.3, 0.3, 0])
    counts = bw.ops.points_in_boxes(points, roomy).sum(1)
    assert len(boxes) > 3 and (counts >= 3).mean() > 0.95
    assert bw.ops.iou_bev(boxes, boxes).sum() == pytest.approx(len(boxes), abs=1e-3)
    bottoms = boxes.geometry[:, :3] - boxes.geometry[:, 5:6] * [0, 0, 0.5]
    near = np.hypot(*bottoms[:, :2].T) < 25
    assert np.median(abs(ground_in(points).heights(bottoms[near]))) < 0.25


def test_no_ray_that_could_strike_is_spared(monkeypatch):
    town, views = random_town(Random(5)), rigs._views

    def scan():
        rng = np.random.default_rng(5)
        return rigs.scanned(town, rigs.random_rig(rng), rng)[0]

    def every_beam(boxes, lidar):
        return views(boxes, lidar) * [1, 0, 1, 0] + [0, 0, 0, len(lidar.elevations)]

    spared = scan()
    monkeypatch.setattr(rigs, "_views", every_beam)
    assert np.array_equal(spared, scan())


def test_the_command_repeats_and_writes_a_folder_that_opens(run, tmp_path):
    for name in "ab":
        run(
            "simulate",
            "--layout=folder",
            "--train-frames=1",
            "--val-frames=1",
            "--out",
            tmp_path / name,
        )
    (a,), (b,) = (bw.open_dataset(tmp_path / name) for name in "ab")
    assert np.array_equal(a.points, b.points) and "Car" in a.boxes.names
    run(
        "simulate",
        "--layout=folder",
        "--train-frames=1",
        "--val-frames=0",
        "--out",
        tmp_path / "a",
        "--force",
    )
    assert len(bw.open_dataset(tmp_path / "a", "all")) == 1
