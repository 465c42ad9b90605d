import numpy as np
import pytest
from support import polygon_iou, random_boxes

from boxwright import Boxes
from boxwright.data.listing import Listing
from boxwright.metrics import plain
from boxwright.metrics.breakdown import CAUSES, break_down
from boxwright.metrics.matching import Comparison

CLASSES = "car", "cone"


def listed(rows, **fields):
    """Rows of frame, label, x, yaw and any score, for boxes of 4 × 2 × 1 m."""
    rows = np.array(rows, float).reshape(len(rows), -1) if rows else np.empty((0, 5))
    geometry = np.tile([0.0, 0, 0, 4, 2, 1, 0], (len(rows), 1))
    geometry[:, [0, 6]] = rows[:, 2:4]
    scores = rows[:, 4] if rows.shape[1] > 4 else None
    return Listing(
        rows[:, 0].astype(int), Boxes(geometry, rows[:, 1].astype(int), CLASSES, scores, **fields)
    )


def slow_ap(truth, found, gain, least):
    free, hits = set(range(len(truth.frames))), []
    for i in np.argsort(-found.boxes.scores):
        gains = {
            j: gain(found.boxes.geometry[i], truth.boxes.geometry[j])
            for j in free
            if truth.frames[j] == found.frames[i]
        }
        best = max(gains, key=gains.get, default=None)
        hits.append(best is not None and gains[best] >= least)
        free -= {best} if hits[-1] else set()
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return 100 * sum(precision[k:].max() for k in np.flatnonzero(hits)) / len(truth.frames)


@pytest.mark.parametrize("seed", range(3))
def test_ap_is_the_plain_loops(seed):
    rng = np.random.default_rng(seed)
    frames, geometry, copies = (
        rng.integers(4, size=20),
        random_boxes(rng, 20, 9),
        rng.integers(20, size=50),
    )
    moved = geometry[copies] + rng.normal(size=(50, 7)) * rng.random((50, 1)) * [
        1,
        1,
        0.2,
        0,
        0,
        0,
        0.2,
    ]
    truth = Listing(frames, Boxes(geometry, np.zeros(20, int), CLASSES))
    found = Listing(frames[copies], Boxes(moved, np.zeros(50, int), CLASSES, rng.random(50)))
    scores = plain.evaluate(Comparison(truth, found, CLASSES)).classes
    assert list(scores) == ["car"]
    for kind, gain, sign in (
        ("bev", polygon_iou, 1),
        ("3d", lambda a, b: polygon_iou(a, b, volume=True), 1),
        ("distance", lambda a, b: -np.hypot(*(a - b)[:2]), -1),
    ):
        for threshold, ap in scores["car"][kind].items():
            assert ap == pytest.approx(slow_ap(truth, found, gain, sign * float(threshold)))


def test_each_error_has_its_cause_and_its_rows():
    levels = np.array(["clear", "clear", "hidden", "hidden", "clear"])
    truth = listed(
        [(0, 0, 5, 0), (0, 0, 25, 0), (1, 0, 25, 0), (1, 0, 40, 0), (2, 0, 90, 0)],
        visibility=levels,
    )
    found = listed(
        [
            *((0, 0, 5.2, 0.2, 0.9), (0, 0, 5, 0, 0.8), (0, 0, 25, 3.0, 0.7), (1, 0, 27, 0, 0.6)),
            *((1, 1, 40, 0, 0.5), (1, 0, 60, 0, 0.4), (2, 0, 90, 0, 0.1)),
        ]
    )
    comparison = Comparison(truth, found, CLASSES)
    errors = break_down(comparison, 0.3)

    def causes(kind, row):
        return [errors.tables[kind][row][cause] for cause in CAUSES]

    assert causes("all", "all") == [3, 1, 1, 1, 1, 1] and errors.faults.tolist() == [2, 5, 1]
    assert causes("range", "20–30 m") == [1, 1, 1, 0, 0, 0]
    assert causes("class", "cone") == [0, 0, 0, 1, 0, 0]
    assert causes("visibility", "hidden") == [2, 1, 0, 1, 0, 0]
    assert errors.tables["size"]["3–6 m"]["miss rate"] == 0.6
    assert break_down(comparison).min_score in (0.7, 0.1)  # which tie in F1
    heading = plain.evaluate(comparison).classes["car"]["heading_error"]
    assert heading == pytest.approx((0.2 + 3) / 4)


def test_nothing_on_either_side():
    some, none = listed([(1, 0, 5, 0, 0.5)]), listed([])
    assert plain.evaluate(Comparison(some, none, CLASSES)).headline()["mean_bev_ap"] == 0
    assert break_down(Comparison(some, none, CLASSES)).tables["all"]["all"]["miss rate"] == 1
    assert plain.evaluate(Comparison(none, some, CLASSES)).classes == {}
    assert break_down(Comparison(none, some, CLASSES)).tables["all"]["all"]["background"] == 1


def test_an_id_is_a_switch_only_within_its_scene():
    truth = listed([(k, 0, k, 0) for k in range(4)], track_ids=np.ones(4, int))
    found = listed([(k, 0, k, 0, 0.5) for k in range(4)], track_ids=np.array([1, 1, 2, 2]))
    for scenes, switches in ([0, 0, 0, 0], 1), ([0, 0, 1, 1], 0):
        summary = plain.evaluate_tracks(Comparison(truth, found, CLASSES), np.array(scenes)).summary
        assert (summary["ids"], summary["mota"]) == (switches, 1 - switches / 4)
