import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import random_boxes

from boxwright import Boxes, Camera
from boxwright.geometry import corners

CAMERA = Camera(
    np.array([[100.0, 0, 50, 0], [0, 100, 40, 0], [0, 0, 1, 0]]),
    np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]]),
    (100, 80),
)


def test_indexing_keeps_fields_together(rng):
    boxes = Boxes(random_boxes(rng, 3), np.array([1, 0, 1]), ("a", "b"), np.array([0.1, 0.9, 0.5]))
    best = boxes[boxes.scores > 0.3]
    assert (best.names, best.scores.tolist()) == (["a", "b"], [0.9, 0.5])
    assert (np.asarray(best) == boxes.geometry[1:]).all()
    assert (boxes[-1] + best).scores.tolist() == [0.5, 0.9, 0.5]
    assert [box.names for box in boxes] == [["b"], ["a"], ["b"]]
    with pytest.raises(ValueError, match=r"Boxes\.labels has shape \(2,\)"):
        Boxes(boxes.geometry, np.array([0, 1]), ("a", "b"))


def test_relabelling_ignores_case_and_follows_aliases(rng):
    boxes = Boxes(random_boxes(rng, 4), np.arange(4), ("Tram", "car", "Van", "Cyclist"))
    kept = boxes.relabelled(["Cyclist", "Car"], {"van": "Car"})
    assert kept.names == ["Car", "Car", "Cyclist"]
    assert (kept.geometry == boxes.geometry[1:]).all()


def test_length_lies_along_the_heading():
    front_left, back_left = corners(np.array([[1, 2, 3, 4, 2, 6, np.pi / 2]]))[0, :2]
    assert_allclose([front_left, back_left], [[0, 4, 0], [0, 0, 0]], atol=1e-12)


def test_a_camera_sees_only_ahead_and_inside_the_image():
    points = np.array([[10, 0, 0], [-10, 0, 0], [10, 4.9, 3.9], [10, 5.1, 0], [10, 0, -4.1]])
    assert CAMERA.sees(points).tolist() == [True, False, True, False, False]


def test_outlines_use_only_what_is_in_front():
    boxes = np.array([[11, 0, 0, 2, 2, 2, 0], [1, -2, 0, 10, 2, 2, 0], [-9, 0, 0, 2, 2, 2, 0]])
    ahead, beside, behind = CAMERA.clip(CAMERA.outlines(corners(boxes)))
    assert_allclose(ahead, [40, 30, 60, 50])
    assert_allclose(beside, [50 + 100 / 6, 0, 99, 79])
    assert behind[2] < behind[0]
