import numpy as np
import pytest

import boxwright as bw
from boxwright.data.simulator.kitti import simulate_kitti
from boxwright.data.simulator.lidar import scan
from boxwright.data.simulator.shapes import BLOCK, ELLIPSOID, POST, WHEEL, Part
from boxwright.data.simulator.street import Street, Thing

GROUND = np.array([0, 0, -1.73])


def thing(kind, box):
    return Thing("block", np.array(box, float), [Part(kind)], 0.5)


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
    seen = scan(Street(GROUND, [thing(kind, [10, 2, -0.7, 4, 2, 2, np.pi / 2])]), rng)
    raised = seen.points[abs(seen.points[:, 2] + 1.73) > 0.05]
    assert 300 < len(raised) <= seen.counts[0]
    assert abs(distance((raised[:, :3] - [10, 2, -0.7]) / [1, 2, 1]) - 1).max() < 0.1


def test_a_wall_hides_what_is_behind_it(rng):
    boxes = [10, 5, 0.3, 0.2, 10, 4, 0], *([20, y, -1, 1, 2, 1.4, 0] for y in (4, 0, -4))
    seen = scan(Street(GROUND, [thing(BLOCK, box) for box in boxes]), rng)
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
