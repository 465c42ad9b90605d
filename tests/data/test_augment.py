import os
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import random_boxes

import boxwright as bw
from boxwright.data.augment import bank as banks
from boxwright.data.augment.paste import paste
from boxwright.data.augment.scene import AugmentConfig, move_scene
from boxwright.data.inside import points_inside
from boxwright.data.objects import ObjectsConfig, vary_objects
from boxwright.data.selection import DataConfig
from boxwright.detectors.centerpoint.batches import PointBatches, collate
from boxwright.detectors.recipes import load_recipe
from boxwright.engine.training.batches import point_bucket
from boxwright.geometry import rotation_z

CLASSES = "Car", "Pedestrian"


def in_box(points, box):
    """Positions as fractions of the box, along its own axes."""
    return (points[:, :3] - box[:3]) @ rotation_z(box[6]) / box[3:6]


def load(root):
    config = DataConfig(aliases={"Van": "Car"})
    return banks.ObjectBank(bw.open_dataset(root, "train"), CLASSES, config)


@pytest.mark.parametrize(("mirror_x", "mirror_y"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_points_boxes_and_velocities_move_together(mirror_x, mirror_y, streets, rng):
    frame = bw.open_dataset(streets)[0]
    box, original = frame.boxes.geometry[0].copy(), frame.points.copy()
    forwards = 3 * np.array([[np.cos(box[6]), np.sin(box[6])]])
    config = AugmentConfig(mirror_y, mirror_x, scale=(1.2, 1.2), translation=(1, 1, 1))
    points, moved = move_scene(
        frame.points, replace(frame.boxes[0], velocities=forwards), config, rng
    )
    after, handed = moved.geometry[0], (-1) ** (mirror_x + mirror_y)
    assert_allclose(in_box(points, after), in_box(original, box) * [1, handed, 1], atol=1e-4)
    assert_allclose(moved.velocities[0], 3.6 * np.array([np.cos(after[6]), np.sin(after[6])]))
    assert_allclose(after[3:6], 1.2 * box[3:6])
    assert (frame.points == original).all() and (frame.boxes.geometry[0] == box).all()


@pytest.fixture
def car(rng):
    """A box with 500 points in it, and 50 more far from it."""
    box = np.array([10, 3, -1, 4, 2, 1.5, 0.7])
    inner = rng.uniform(-0.4, 0.4, (500, 3)) * box[3:6] @ rotation_z(-box[6]) + box[:3]
    points = np.column_stack([np.vstack([inner, rng.normal(size=(50, 3))]), np.full(550, 0.5)])
    return points.astype(np.float32), bw.Boxes(box[None], np.array([0]), CLASSES)


def test_an_object_is_reshaped_on_the_spot_with_its_points(car, rng):
    config = ObjectsConfig(scale=0.3, rotation=1, intensity=0.5)
    points, boxes = vary_objects(*car, config, rng, ("x", "y", "z", "intensity"))
    before, after = car[1].geometry[0], boxes.geometry[0]
    assert (before[2:] != after[2:]).all()
    assert after[2] - after[5] / 2 == pytest.approx(-1.75)
    assert_allclose(in_box(points[:500], after), in_box(car[0][:500], before), atol=1e-5)
    assert (points[500:] == car[0][500:]).all() and (points[:500, 3] != 0.5).all()


@pytest.mark.parametrize("config", [ObjectsConfig(cut=1), ObjectsConfig(thin=1)])
def test_hiding_takes_only_some_of_the_objects_points(config, car, rng):
    points, boxes = vary_objects(*car, config, rng)
    assert 60 <= len(points) < 550 and (points[-50:] == car[0][-50:]).all()
    assert (boxes.geometry == car[1].geometry).all()


def test_pasted_objects_stand_clear_on_the_ground_and_replace_its_points(streets, rng):
    bank, (x, y) = load(streets), np.mgrid[0:70:0.3, -40:40:0.3].reshape(2, -1)
    ground = np.column_stack([x, y, np.full((len(x), 2), (-1.4, 7))]).astype(np.float32)
    scene = np.vstack([ground, ground + np.float32([0, 0, 0.5, 0])])
    truck = np.array([[20, 0, 0, 20, 3, 3, 0]])
    present = bank.boxes[bank.boxes.labels == 1][:1]
    points, boxes = paste(scene, present, np.vstack([truck, present]), bank, [12, 1], rng)

    added = boxes[1:]
    assert set(added.names) == {"Car"} and 4 < len(added) <= 12
    everything = np.vstack([truck, boxes])
    assert not np.triu(bw.ops.iou_bev(everything, everything), 1)[:, 2:].any()
    assert_allclose(added.geometry[:, 2] - added.geometry[:, 5] / 2, -1.4, atol=1e-5)
    for members in bw.ops.points_in_boxes(points, added):
        assert members.sum() >= 4 and (points[members & (points[:, 2] > -1.39), 3] != 7).all()


def test_the_bank_is_cached_until_a_file_changes_or_it_is_torn(copy, monkeypatch, tmp_path):
    cache = tmp_path / "cache"
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    files, count = set(copy.rglob("*")), len(load(copy).boxes)
    with monkeypatch.context() as patch:
        patch.delattr(banks, "points_inside")
        assert len(load(copy).boxes) == count
    (cached,) = cache.glob("*/*/points")
    os.truncate(cached, 100)
    assert len(load(copy).boxes) == count
    (copy / "training/label_2/000000.txt").write_text("")
    assert len(load(copy).boxes) < count
    assert list(cache.glob("*/*/points")) == [cached] and set(copy.rglob("*")) == files


def test_pasting_stops_for_the_last_epochs_and_each_epoch_sees_every_frame(streets):
    dataset = bw.open_dataset(streets, "train")
    recipe = load_recipe("centerpoint-kitti", ["train.epochs=10"])
    batches = PointBatches(dataset, recipe, seed=0)
    own = sorted(len(f.boxes.relabelled(recipe.model.classes, {"Van": "Car"})) for f in dataset)
    late, last = ([len(batches.sample(6 * epoch + i)[1]) for i in range(6)] for epoch in (8, 9))
    assert sum(late) > sum(own) and sorted(last) == own


def test_buckets_grow_and_nothing_is_cut_off(car):
    sizes = [point_bucket(count) for count in range(0, 300_000, 7)]
    assert all(
        n <= size <= max(n + 1024, 1.25 * n)
        for n, size in zip(range(0, 300_000, 7), sizes, strict=True)
    )
    assert len(set(sizes)) < 32
    points, _, labels, _ = collate([(np.tile(car[0], (9, 1)), car[1][np.zeros(70, int)]), car])
    assert points[..., 0].isfinite().sum(1).tolist() == [4950, 550]
    assert (labels >= 0).sum(1).tolist() == [70, 1]


def test_the_quick_search_finds_every_point_in_a_box(rng):
    boxes = np.vstack([random_boxes(rng, 30, spread=20), [600, -520, 0, 3, 2, 2, 1]])
    points = (boxes[rng.integers(31, size=20_000), :3] + rng.normal(0, 2, (20_000, 3))).astype("f4")
    boxes = np.vstack([boxes, [0, 0, 0, 700, 3, 9, 0.3]])  # longer than the tiles reach
    inside, slow = points_inside(points, boxes), bw.ops.points_in_boxes(points, boxes.astype("f4"))
    assert [inside.of(k).tolist() for k in range(32)] == [np.flatnonzero(s).tolist() for s in slow]
    assert inside.counts[-2:].all()


@pytest.mark.parametrize("fields", ["xyz", (*"xyz", "doppler", "intensity"), (*"xyz", "age")])
def test_only_an_intensity_is_repainted(fields, car, rng):
    given = np.c_[car[0][:, :3], np.ones((550, len(fields) - 3))].astype("f4")
    points, _ = vary_objects(given, car[1], ObjectsConfig(intensity=0.5), rng, fields)
    changed = [
        name for name, own in zip(fields, abs(points - given).T > 1e-5, strict=True) if own.any()
    ]
    assert changed == [name for name in fields if name == "intensity"]


def test_nuscenes_objects_are_pasted_as_recorded_with_their_sweeps_and_velocity(drives):
    changes = [
        "augment={paste={car=99}, paste_on_ground=false, rotation=0, mirror_y=0, scale=[1, 1]}"
    ]
    batches = PointBatches(bw.open_dataset(drives), load_recipe("centerpoint-nuscenes", changes), 0)
    (points, boxes), bank = batches.sample(0), batches.bank.boxes
    pasted = boxes[-3:]
    sources = [abs(bank.geometry - box).sum(1).argmin() for box in pasted.geometry]
    assert_allclose(bank.geometry[sources], pasted.geometry, atol=1e-9)
    assert_allclose(bank.velocities[sources], pasted.velocities)
    counts = [len(batches.bank.points_of(source)) for source in sources]
    assert bw.ops.points_in_boxes(points, pasted).sum(1).tolist() == counts
    assert len(np.unique(batches.bank._arrays["points"][:, 4])) == 10


def test_balancing_gives_each_class_an_equal_share_of_its_own_frames(drives):
    dataset, config = bw.open_dataset(drives, "all"), DataConfig(balance_classes=True)
    classes = (*dataset.scored_classes, "boat")
    held = [set(config.labels(frame.boxes, classes).names) for frame in dataset]
    present = [name for name in classes if any(name in names for names in held)]
    shares = config.epoch(dataset, classes, seed=0).reshape(len(present), -1)
    assert shares.shape[1] == sum(map(len, held)) // len(present)
    assert all(name in held[i] for name, share in zip(present, shares, strict=True) for i in share)
    assert len(set(map(frozenset, held))) > 1


def test_labels_that_no_sensor_saw_are_not_learnt(drives):
    boxes = bw.open_dataset(drives)[0].boxes
    learnt = DataConfig().labels(boxes, boxes.classes)
    assert len(learnt) == np.count_nonzero(boxes.lidar_points) < len(boxes)
