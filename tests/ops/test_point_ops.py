import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import array, random_boxes, tensor

import boxwright as bw
from boxwright.geometry import Grid, rotation_z
from boxwright.ops.peaks import draw_peaks
from boxwright.ops.pillars import group_points, pool_max


@pytest.mark.parametrize(("count", "boxes"), [(700, 11), (0, 2), (5, 0)])
def test_points_in_boxes(count, boxes, device, rng):
    points, boxes = rng.uniform(-4, 4, (count, 4)), random_boxes(rng, boxes)
    expected = [
        (abs((points[:, :3] - box[:3]) @ rotation_z(box[6])) <= box[3:6] / 2).all(1).tolist()
        for box in boxes
    ]
    found = bw.ops.points_in_boxes(tensor(points, device), tensor(boxes, device))
    assert found.tolist() == expected


@pytest.mark.parametrize("fields", [3, 5])
def test_grouping(fields, device, rng):
    grid = Grid.spanning((-1, -2, -1, 2.5, 0.5, 1), 0.5)
    points = rng.uniform(-2.5, 3, (3, 333, fields)).astype(np.float32)
    points[0, ::7, rng.integers(fields)] = np.nan
    points[1, ::5, -1] = np.inf
    points[1, 1, 0] = 1e30
    cells, features = map(array, group_points(tensor(points, device), grid))

    with np.errstate(invalid="ignore"):
        index = np.floor((points[..., :3] - grid.low) / grid.cell)
    inside = ((index >= 0) & (index < (7, 5, 1))).all(-1) & np.isfinite(points).all(-1)
    flat = (np.arange(3)[:, None] * 5 + index[..., 1]) * 7 + index[..., 0]
    assert (cells == np.where(inside, flat, -1)).all()
    assert (features[~inside] == 0).all()
    for i in zip(*np.nonzero(inside), strict=True):
        xyz, mean = points[i][:3], points[cells == cells[i]][:, :3].mean(0)
        centre = grid.low + (index[i] + 0.5) * grid.cell
        assert_allclose(features[i], [*points[i], *(xyz - mean), *(xyz - centre), 1], atol=1e-5)


def test_offsets_leave_the_raw_coordinates_alone(device):
    points = tensor([[[10.05, 0.35, -1, 0.5], [500, 0, 0, 0.5], [0, 0, 40, 0.1]]], device)
    before = points.clone()
    cells, features = group_points(points, Grid.spanning((0, -40, -3, 70.4, 40, 1), 0.2))
    assert_allclose(array(features[0, 0, [0, 1, 7, 8]]), [10.05, 0.35, -0.05, 0.05], atol=1e-5)
    assert cells[0, 1:].tolist() == [-1, -1]
    assert torch.equal(points, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("count", "channels"), [(203, 5), (70, 64), (0, 8)])
def test_pooling_and_its_gradient(count, channels, dtype, device, rng):
    # Rounded, many values tie; a tie must not pass the gradient on twice.
    values = tensor(rng.normal(size=(count, channels)).round(1), device, dtype).requires_grad_()
    cells = rng.integers(-1, 12, count)
    upstream = tensor(rng.normal(size=(15, channels)), device, dtype)
    pooled = pool_max(values, tensor(cells, device, torch.int32), 15)
    pooled.backward(upstream)

    plain, best, gradient = array(values.float()), np.zeros((15, channels)), np.zeros(values.shape)
    for cell, k in np.ndindex(best.shape):
        value, winner = max(
            [(plain[i, k], i) for i in np.flatnonzero(cells == cell)], default=(0, 0)
        )
        if value > 0:
            best[cell, k], gradient[winner, k] = value, upstream[cell, k].item()
    assert (array(pooled.float()) == best).all()
    assert (array(values.grad.float()) == gradient).all()


def test_peaks(device, rng):
    shape = 2, 3, 13, 21
    places, radii = rng.integers(0, np.prod(shape), 14), rng.integers(0, 4, 14)
    places[:3], radii[:4] = (-1, 0, np.prod(shape) - 1), (2, 3, 3, 40)
    expected, (y, x) = np.zeros(shape), np.indices(shape[2:])
    for place, radius in zip(places[1:], radii[1:], strict=True):
        frame, label, row, column = np.unravel_index(place, shape)
        peak = np.exp(-((x - column) ** 2 + (y - row) ** 2) / (2 * ((2 * radius + 1) / 6) ** 2))
        peak *= np.maximum(abs(x - column), abs(y - row)) <= radius
        expected[frame, label] = np.maximum(expected[frame, label], peak)
    heat = array(draw_peaks(tensor(places, device, int), tensor(radii, device, int), shape))
    assert_allclose(heat, expected, atol=1e-6)
    assert (heat.ravel()[places[1:]] == 1).all()
