import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import array, polygon_iou, random_boxes, tensor

import boxwright as bw


def partners(kind, a, rng):
    b, count = a.copy(), len(a)
    heading = np.column_stack([np.cos(a[:, 6]), np.sin(a[:, 6])])
    if kind == "random":
        b = random_boxes(rng, count, spread=2) + a * [1, 1, 0, 0, 0, 0, 0]
    elif kind == "reversed":
        b[:, 6] += np.pi
    elif kind == "quarter turn":
        b[:, 3], b[:, 4], b[:, 6] = a[:, 4], a[:, 3], a[:, 6] + np.pi / 2
    elif kind == "touching":
        b[:, :2] += heading * a[:, 3:4]
    elif kind == "collinear":
        b[:, :2] += heading * a[:, 3:4] * rng.random((count, 1))
    elif kind == "nearly parallel":
        b[:, 6] += rng.choice([-1, 1], count) * 10 ** rng.uniform(-8, -2, count)
        b[:, :2] += rng.normal(size=(count, 2)) * 10 ** rng.uniform(-7, 0, (count, 1))
    elif kind == "nested":
        b[:, 3:6] *= 0.3
    return b


KINDS = "random", "identical", "reversed", "quarter turn", "touching", "collinear"


@pytest.mark.parametrize("kind", [*KINDS, "nearly parallel", "nested"])
def test_float32_iou_is_within_1e5_of_polygon_clipping(kind, device, rng):
    a = random_boxes(rng, 301)
    a[::2, :2] += 2000
    a[::5, 6] = rng.integers(-4, 5, len(a[::5])) * np.pi / 2
    a, b = tensor(a, device), tensor(partners(kind, a, rng), device)
    for function, volume in (bw.ops.iou_bev, False), (bw.ops.iou_3d, True):
        expected = [polygon_iou(p, q, volume) for p, q in zip(array(a), array(b), strict=True)]
        assert_allclose(array(function(a, b, aligned=True)), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("shape", [(19, 70), (1, 1), (0, 3), (3, 0)])
def test_pairwise(shape, device, rng):
    a, b = (random_boxes(rng, count, spread=6) for count in shape)
    expected = np.reshape([[polygon_iou(p, q, True) for q in b] for p in a], shape)
    found = array(bw.ops.iou_3d(tensor(a, device), tensor(b, device)))
    assert_allclose(found, expected, atol=1e-5)
    assert ((found == 0) == (expected == 0)).all()


@pytest.mark.parametrize("volume", [False, True])
def test_gradients_match_differences_of_polygon_clipping(volume, device, rng):
    pairs = np.stack([random_boxes(rng, 37, spread=1.5) for _ in range(2)], axis=1)
    expected, weights = np.zeros_like(pairs), rng.normal(size=len(pairs))
    for i, side, k in np.ndindex(pairs.shape):
        step = np.zeros((2, 7))
        step[side, k] = 1e-4
        change = polygon_iou(*(pairs[i] + step), volume) - polygon_iou(*(pairs[i] - step), volume)
        expected[i, side, k] = weights[i] * change / 2e-4
    boxes = tensor(pairs, device).requires_grad_()
    iou = (bw.ops.iou_3d if volume else bw.ops.iou_bev)(boxes[:, 0], boxes[:, 1], aligned=True)
    (iou * tensor(weights, device)).sum().backward()
    assert np.abs(expected).max() > 0.1
    assert_allclose(array(boxes.grad), expected, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_bounded_on_degenerate_pairs(kind, device, rng):
    a = random_boxes(rng, 50)
    a[::2, 6] = 0
    a, b = tensor(a, device).requires_grad_(), tensor(partners(kind, a, rng), device)
    bw.ops.iou_3d(a, b, aligned=True).sum().backward()
    assert a.grad.abs().max() < 50


def test_extra_columns_are_ignored_and_get_no_gradient(device, rng):
    a, b = tensor(random_boxes(rng, 9, 1), device), tensor(random_boxes(rng, 9, 1), device)
    narrow, wide = a.clone().requires_grad_(), torch.cat([a, a[:, :2]], 1).requires_grad_()
    for boxes in narrow, wide:
        bw.ops.iou_3d(boxes, b, aligned=True).sum().backward()
    assert torch.equal(wide.grad, torch.nn.functional.pad(narrow.grad, (0, 2)))


BIG = [0, 0, 0, 180.6422271729, 136.3633728027, 1, 0.9559648633]
CUBE = [0.5, 0.5, 0.5, 1, 1, 1, 0]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (BIG, BIG, 1),
        ([1, 1, 0, 1, 1, 1, 0.3], [1, 1, 0, 1, 1, 1, 0.3], 1),
        ([1, 1, 0, 1, 1, 1, 0.3], [1, 0.999, 0, 1, 1, 1, 0.3], 0.997501975),
        (CUBE, [0.5, 0.5, 0.5, 1, 1, 1, np.pi], 1),
        (CUBE, [0.5, 0.5, 0.5, 1, 1, 2, np.pi / 2], 0.5),
        (CUBE, [0.5, 0.5, 0.5, 1, 1, 1, np.pi / 4], 0.707106781),
        (CUBE, [1, 1, 1, 1, 1, 1, 0], 1 / 15),
        ([0, 0, 0, -4, 2, 1, 0], [0, 0, 0, 4, 2, 1, 0], 0),
        ([0] * 7, [0] * 7, 0),
        ([0, 0, 0, 4, 2, 2, 0.4], [0, 0, 1, 4, 2, 2, 0.4], 1 / 3),
        ([0, 0, 0, 4, 2, 2, 0.4], [0, 0, 5, 4, 2, 2, 0.4], 0),
    ],
)
def test_known_traps(a, b, expected, device):
    a, b = tensor([a], device).requires_grad_(), tensor([b], device)
    assert bw.ops.iou_3d(a, b).item() == pytest.approx(expected, abs=1e-5)
    bw.ops.iou_3d(a, b, aligned=True).sum().backward()
    assert a.grad.isfinite().all()


def test_any_kind_of_array_goes_in_and_comes_out(rng):
    a = random_boxes(rng, 4)
    expected = bw.ops.iou_bev(a, a)
    assert expected.dtype == np.float64
    assert_allclose(bw.ops.iou_bev(a.tolist(), bw.Boxes(a, np.zeros(4, int), ("x",))), expected)
    assert_allclose(bw.ops.iou_bev(a[::-1], torch.tensor(a)).numpy(), expected[::-1])
    assert bw.ops.iou_bev(*[torch.tensor(a).bfloat16()] * 2).dtype == torch.float32
    assert bw.ops.iou_bev([[0, 0, 0, 2, 2, 2, 0]], [[1, 0, 0, 2, 2, 2, 0]]) == pytest.approx(1 / 3)


def test_wrong_shapes_are_named():
    with pytest.raises(bw.InputError, match=r"b must have shape \(N, 7\), not \(2, 5\)"):
        bw.ops.iou_bev(np.ones((2, 7)), np.ones((2, 5)))
    with pytest.raises(bw.InputError, match="2 and 3"):
        bw.ops.iou_3d(np.ones((2, 7)), np.ones((3, 7)), aligned=True)
