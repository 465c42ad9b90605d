import numpy as np
import pytest
from PIL import Image

import boxwright as bw
from boxwright.data.simulator.camera import render
from boxwright.data.simulator.lidar import AROUND, scan
from boxwright.data.simulator.rays import Parts
from boxwright.data.simulator.shapes import BLOCK, ELLIPSOID, POST, SHAPES, WHEEL, Part, Thing
from boxwright.data.simulator.street import Street
from boxwright.layouts.kitti.simulated import simulate_kitti
from boxwright.layouts.nuscenes.simulated import simulate_nuscenes

GROUND = np.array([0, 0, -1.73])


def street(parts, *boxes, name="block"):
    things = [Thing(name, parts, 0.5)] * len(boxes)
    return Street(GROUND, things, Parts.of(things), np.array(boxes, float))


@pytest.mark.parametrize(
    ("kind", "distance"),
    [
        (BLOCK, lambda p: abs(p).max(1)),
        (ELLIPSOID, lambda p: np.linalg.norm(p, axis=1)),
        (POST, lambda p: np.maximum(np.hypot(p[:, 0], p[:, 1]), abs(p[:, 2]))),
        (WHEEL, lambda p: np.maximum(np.hypot(p[:, 1], p[:, 2]), abs(p[:, 0]))),
    ],
)
def test_points_lie_on_the_ground_or_on_the_solid(kind, distance, rng):
    seen = scan(street([Part(kind)], [10, 2, -0.7, 4, 2, 2, np.pi / 2]), rng)
    raised = seen.points[abs(seen.points[:, 2] + 1.73) > 0.05]
    assert 300 < len(raised) <= seen.counts[0]
    assert abs(distance((raised[:, :3] - [10, 2, -0.7]) / [1, 2, 1]) - 1).max() < 0.1


def test_a_wall_hides_what_is_behind_it(rng):
    boxes = [10, 5, 0.3, 0.2, 10, 4, 0], *([20, y, -1, 1, 2, 1.4, 0] for y in (4, 0, -4))
    seen = scan(street([Part(BLOCK)], *boxes), rng)
    assert seen.visibility.tolist() == pytest.approx([1, 0, 0.5, 1], abs=0.05)


def test_labels_hold_their_points_and_do_not_collide(streets):
    frames = list(bw.open_dataset(streets, "trainval"))
    assert {"Car", "Pedestrian", "Cyclist"} <= {n for frame in frames for n in frame.boxes.names}
    counts = [bw.ops.points_in_boxes(frame.points, frame.boxes).sum(1) for frame in frames]
    assert (np.concatenate(counts) > 0).mean() > 0.95
    assert all(np.triu(bw.ops.iou_bev(f.boxes, f.boxes), 1).max() < 1e-3 for f in frames)


def test_the_seed_decides_and_force_replaces_only_the_dataset(streets, copy):
    name = "training/velodyne/000000.bin"
    (copy / "notes.txt").write_text("mine")
    with pytest.raises(bw.InputError, match="--force"):
        simulate_kitti(copy, 1, 0)
    for seed in 2, 1:
        simulate_kitti(copy, 1, 0, seed, force=True)
        assert ((copy / name).read_bytes() == (streets / name).read_bytes()) == (seed == 1)
    assert len(bw.open_dataset(copy, "trainval")) == 1
    assert sorted(path.name for path in copy.iterdir()) == ["ImageSets", "notes.txt", "training"]


def test_a_tilted_lidar_sees_all_around(rng):
    boxes = [[8 * np.cos(a), 8 * np.sin(a), -0.7, 2, 2, 2, a] for a in np.arange(8) * np.pi / 4]
    seen = scan(street([Part(BLOCK)], *boxes), rng, AROUND, tilt=0.02)
    assert seen.counts.min() > 0.8 * seen.counts.max() > 100


def test_a_camera_shows_class_heading_and_distance(rng):
    forwards = np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
    camera = bw.Camera(
        np.array([[200.0, 0, 80, 0], [0, 200, 40, 0], [0, 0, 1, 0]]), forwards, (160, 90)
    )

    def colours(name, distance, yaw):
        scene = street(SHAPES[name][0], [distance, 0, -0.93, 4, 1.8, 1.6, yaw], name=name)
        red, green, blue = render(scene, camera, np.zeros(2), rng).astype(int).T
        masks = red > 2 * green + 50, (green > 200) & (red > blue + 30), blue > red + 100
        return [mask.sum() for mask in masks]

    (tail, _, paint), (no_tail, lights, _) = colours("Car", 12, 0), colours("Car", 12, np.pi)
    assert tail > 200 and no_tail == 0 and lights > 200 and paint > 20
    assert colours("Car", 22, 0)[0] == pytest.approx(tail / 4, rel=0.25)
    assert colours("Truck", 12, 0)[2] < paint


def test_traffic_moves_the_way_it_faces_and_never_collides(drives):
    frames = list(bw.open_dataset(drives))
    assert all(np.triu(bw.ops.iou_bev(f.boxes, f.boxes), 1).max() < 0.1 for f in frames)
    boxes = bw.Boxes.joined([frame.boxes for frame in frames])
    fast = boxes[np.hypot(*boxes.velocities.T) > 0.5]
    course = np.arctan2(*fast.velocities.T[::-1])
    assert 0.1 < len(fast) / len(boxes) < 0.9 and np.cos(course - fast.geometry[:, 6]).min() > 0.98
    assert np.linalg.norm(frames[11].world_from_lidar - frames[6].world_from_lidar) > 2


def test_labels_sit_on_their_objects_in_every_camera(drives):
    shares = {}
    for frame in bw.open_dataset(drives, "all"):
        cars = frame.boxes[frame.boxes.visibility == "v80-100"].relabelled(["car"]).geometry
        for name, camera in frame.cameras.items():
            u, v, depth = camera.image_from_lidar @ np.c_[cars[:, :3], np.ones(len(cars))].T
            pixels = (np.array([v, u]) / depth)[:, camera.sees(cars)].astype(int)
            colours = np.asarray(Image.open(camera.image))[tuple(pixels)]
            shares.setdefault(name, []).extend(np.ptp(colours, axis=1) > 0.3 * colours.max(axis=1))
    assert len(shares) == 6 and min(map(np.mean, shares.values())) > 0.7


def test_drives_repeat_and_run_out_of_scene_names(drives, tmp_path):
    simulate_nuscenes(tmp_path, train=4, val=0, seed=1, scene_frames=6, sweeps=3)
    made = list(tmp_path.glob("s*/*/*"))
    assert len(made) == 4 * 7 + 3 * 2
    assert all(p.read_bytes() == (drives / p.relative_to(tmp_path)).read_bytes() for p in made)
    with pytest.raises(bw.InputError, match="150 scenes of val"):
        simulate_nuscenes(tmp_path / "more", 0, 151, scene_frames=1)
