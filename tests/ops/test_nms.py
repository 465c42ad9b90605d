import numpy as np
import pytest
import torch
from support import array, polygon_iou, random_boxes, tensor

import boxwright as bw
from boxwright.ops.nms import suppress


def greedy(boxes, order, clashes):
    kept = []
    for i in order:
        if not any(clashes(boxes[k], boxes[i]) for k in kept):
            kept.append(i)
    return kept


@pytest.mark.parametrize("count", [0, 1, 32, 33, 130])
def test_nms_is_the_greedy_sweep(count, device, rng):
    boxes, scores = random_boxes(rng, count, spread=9), rng.integers(0, 40, count) - 20.0
    order = sorted(range(count), key=lambda i: -scores[i])
    inputs = tensor(boxes, device), tensor(scores, device)
    rotated = greedy(boxes, order, lambda a, b: polygon_iou(a, b) > 0.2)
    assert bw.ops.nms_rotated(*inputs, 0.2).tolist() == rotated
    assert bw.ops.nms_rotated(boxes, scores, 0.2).tolist() == rotated
    circle = greedy(boxes, order, lambda a, b: np.hypot(*(a - b)[:2]) <= 2.5)
    assert bw.ops.nms_circle(*inputs, 2.5).tolist() == circle


def test_groups_are_independent_and_padded(device, rng):
    boxes = random_boxes(rng, 4 * 70, spread=9).reshape(4, 70, 7)
    valid, limits = rng.random((4, 70)) < 0.7, [0.0, 0.3, 0.9, 0.1]
    valid[1, :40] = valid[3] = False
    kept = suppress(tensor(boxes, device), tensor(valid, device, bool), tensor(limits, device), 25)
    for group, limit in enumerate(limits):
        order = np.flatnonzero(valid[group])
        expected = greedy(boxes[group], order, lambda a, b, t=limit: polygon_iou(a, b) > t)
        assert array(kept[group]).tolist() == (expected + [-1] * 25)[:25]


def test_the_radius_is_in_metres(device):
    boxes = tensor([[x, y, 0, 1, 1, 1, 0] for x, y in [(0, 0), (3, 0), (0, 1.5)]], device)
    scores = tensor([0.9, 0.8, 0.7], device)
    assert bw.ops.nms_circle(boxes, scores, 4).tolist() == [0]
    assert bw.ops.nms_circle(boxes, scores, 2).tolist() == [0, 1]


def test_nan_scores_are_dropped_and_empty_boxes_survive(device):
    boxes = tensor([[0, 0, 0, 1, 1, 1, 0]] * 2 + [[0] * 7] * 2, device)
    scores = tensor([torch.nan, 0.5, 0.4, 0.3], device)
    assert bw.ops.nms_rotated(boxes, scores, 0.5).tolist() == [1, 2, 3]


def test_scores_must_match_the_boxes():
    with pytest.raises(bw.InputError, match="3 boxes need as many scores"):
        bw.ops.nms_rotated(np.ones((3, 7)), np.ones(2), 0.5)
