import json
import shutil
import tarfile

import numpy as np
import pytest

import boxwright as bw
from boxwright.layouts import read_results as results_of
from boxwright.layouts.kitti.rows import Rows
from boxwright.layouts.kitti.scores import evaluate


def row(name="Car", place=0, score=None, height=50, occlusion=0, alpha=0.0):
    """Objects at different places never overlap."""
    left = 100 * place
    values = [
        0,
        occlusion,
        alpha,
        left,
        100,
        left + 80,
        100 + height,
        1.5,
        1.6,
        4,
        9 * place,
        1,
        20,
        1,
    ]
    return name, values + [score] * (score is not None)


def frame(rows, columns):
    return Rows([name for name, _ in rows], np.reshape([v for _, v in rows], (-1, columns)))


def car_ap(labels=(), results=(), cars=41):
    """Moderate R40 of perfectly found cars, and one more frame with these labels and results."""
    truth = [frame([row()], 14)] * cars + [frame(labels, 14)]
    found = [frame([row(score=i / 100)], 15) for i in range(cars)] + [frame(results, 15)]
    return {metric: ap["R40"][1] for metric, ap in evaluate(truth, found).summary["Car"].items()}


@pytest.mark.parametrize(
    ("cars", "r40", "r11"),
    [
        (1, 0, 100 / 11),
        (3, 5, 100 / 11),
        (10, 22.5, 300 / 11),
        (40, 97.5, 1000 / 11),
        (41, 100, 100),
    ],
)
def test_perfect_results_reach_100_only_with_41_labels(cars, r40, r11):
    scores = evaluate(
        [frame([row()], 14)] * cars, [frame([row(score=-i)], 15) for i in range(cars)]
    )
    for ap in scores.summary["Car"].values():
        assert ap == {"R40": pytest.approx([r40] * 3), "R11": pytest.approx([r11] * 3)}
    notes = [note for note in scores.notes if note.startswith("Car has too few labels")]
    assert [f"moderate {r40:g} (has {cars})" in note for note in notes] == [True] * (cars < 41)


ONE_FALSE = 100 * 41 / 42


@pytest.mark.parametrize(
    ("labels", "results", "expected"),
    [
        ([], [row(score=9)], ONE_FALSE),
        ([row("Van")], [row(score=9)], 100),
        ([row("Van")], [row(score=9), row(score=8)], ONE_FALSE),
        ([row("Truck")], [row(score=9)], ONE_FALSE),
        ([row(occlusion=2)], [row(score=9)], 100),
        ([row(height=25)], [], 100),
        ([], [row(score=9, height=24.9)], 100),
        ([], [row(score=9, height=25)], ONE_FALSE),
        ([], [row("Cyclist", score=9)], 100),
    ],
)
def test_what_counts(labels, results, expected):
    assert list(car_ap(labels, results).values()) == pytest.approx([expected] * 4)


def test_dont_care_excuses_in_2d_only():
    region = "DontCare", [-1, -1, -10, 0, 0, 500, 300, -1, -1, -1, -1000, -1000, -1000, -10]
    expected = {"bbox": 100, "aos": 100, "bev": ONE_FALSE, "3d": ONE_FALSE}
    assert car_ap([region], [row(score=9)]) == pytest.approx(expected)


def test_aos_needs_every_alpha():
    assert car_ap([row()], [row(score=9, alpha=np.pi)])["aos"] == pytest.approx(ONE_FALSE)
    assert "aos" not in car_ap([], [row("Cyclist", score=9, alpha=-10)])


def test_no_results_score_zero():
    for results in [], [row("Vehicle", score=1)]:
        scores = evaluate([frame([row()], 14)], [frame(results, 15)])
        assert set(scores.scalars().values()) == {0}


def test_two_real_detectors_score_as_in_the_official_evaluator(real_data, tmp_path):
    with tarfile.open(real_data("kitti-val.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    root = tmp_path / "kitti-val"
    listed = bw.open_dataset(root).ids
    shutil.rmtree(root / "ImageSets")
    dataset = bw.open_dataset(root)
    assert dataset.ids == listed
    labels = [dataset.labels(index) for index in range(len(dataset))]
    for name in "lidar", "frustum":
        found = evaluate(labels, results_of(dataset, root / "results" / name).found).summary
        expected = json.loads((root / f"results/{name}.expected.json").read_text())
        assert found == {
            kind: {
                m: {k: pytest.approx(v, abs=0.001) for k, v in ap.items()} for m, ap in aps.items()
            }
            for kind, aps in expected.items()
        }
