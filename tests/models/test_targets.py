import math

import numpy as np
import pytest
import torch
from support import random_boxes
from torch.testing import assert_close

from boxwright.geometry import Grid, wrap_angle
from boxwright.models.centerpoint.coder import Coder
from boxwright.models.centerpoint.config import LossConfig
from boxwright.models.centerpoint.loss import Criterion
from boxwright.models.heatmap import focal_terms, peak_radius

FOUR_CELLS = Grid.spanning((0, 0, 0, 2, 2, 1), 1)


@pytest.mark.parametrize("double_angle", [False, True])
@pytest.mark.parametrize("velocity", [False, True])
def test_decode_inverts_encode(velocity, double_angle, rng):
    coder = Coder(Grid.spanning((-5, -7, -3, 5, 7, 3), 0.5), velocity, double_angle)
    boxes = np.hstack([random_boxes(rng, 50), rng.normal(size=(50, 2))])
    boxes[:, 6] = wrap_angle(boxes[:, 6])
    cells, codes = coder.encode(torch.tensor(boxes))
    assert codes.shape == (50, sum(coder.widths))
    assert_close(coder.decode(cells, codes), torch.tensor(boxes[:, : 7 + 2 * velocity]))


def test_the_double_angle_gives_the_axis_when_the_heading_is_unsure():
    coder = Coder(FOUR_CELLS, double_angle=True)
    cells, codes = coder.encode(torch.tensor([[1, 1, 0, 4, 2, 1, 0.3]] * 2))
    codes[:, 6:8] = torch.tensor([[0.01, 0], [-0.01, 0]])
    assert coder.decode(cells, codes)[:, 6].tolist() == pytest.approx([0.3, 0.3 - math.pi])


def test_rows_are_y_and_columns_are_x():
    grid = Grid.spanning((0, -40, -3, 70.4, 40, 1), 0.05 * 8)
    cells, codes = Coder(grid).encode(torch.tensor([[10.1, 35.3, 0, 4, 2, 1, 0]]))
    assert (grid.shape, cells.item()) == ((200, 176), 33113)
    assert codes[0, :2].tolist() == pytest.approx([0.25, 0.25], abs=1e-4)


def test_every_cell_within_the_box_radius_is_taught_the_same_box():
    coder = Coder(Grid.spanning((0, 0, 0, 5, 4, 1), 1))
    boxes = torch.tensor([[[2.3, 1.6, 0, 4, 2, 1, 1], [4.5, 0.5, 0, 1, 1, 1, 0]]])
    criterion = Criterion([1], coder, LossConfig(box_weight=1, box_radius=1))
    targets = criterion.targets(boxes, torch.tensor([[0, 0]]))
    assert targets.cells[targets.valid].tolist() == [7, 2, 6, 8, 12, 4, 3, 9]
    decoded = coder.decode(targets.cells, targets.codes)
    assert_close(decoded[targets.valid], boxes[0].repeat_interleave(torch.tensor([5, 3]), dim=0))
    terms = criterion(targets.heat, targets.codes.flatten(1, 2)[:, None] + 1, targets)
    assert terms["box"].item() == pytest.approx(8 * (5 + 3) / 5 / 2, rel=1e-3)


def test_the_radius_is_the_inherited_one():
    assert peak_radius(*torch.tensor([10.0, 10]), 0.7).item() == pytest.approx(2.73320053)
    assert peak_radius(*torch.tensor([20.0, 5]), 0.1).item() == pytest.approx(4.0)


def test_a_frame_without_labels_is_all_background():
    criterion = Criterion([1], Coder(FOUR_CELLS), LossConfig())
    targets = criterion.targets(torch.zeros(1, 0, 7), torch.zeros(1, 0, dtype=int))
    terms = criterion(torch.zeros(1, 1, 2, 2), torch.zeros(1, 1, 0, 8), targets)
    assert (terms["heat"].item(), terms["box"].item()) == (pytest.approx(math.log(2)), 0)


def test_an_unknown_velocity_is_not_trained():
    criterion = Criterion([1], Coder(FOUR_CELLS, velocity=True), LossConfig())
    box = [1, 1, 0, 1, 1, 1, 0, torch.nan, torch.nan]
    targets = criterion.targets(torch.tensor([[box]]), torch.tensor([[0]]))
    codes = torch.full((1, 1, 1, 10), 3.0, requires_grad=True)
    criterion(torch.zeros(1, 1, 2, 2), codes, targets)["box"].backward()
    assert (codes.grad.ravel() != 0).tolist() == [True] * 8 + [False] * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_focal_loss_is_finite_in_half_precision(dtype):
    logits, heat = torch.tensor([[[[12, 12, -12]]]], dtype=dtype), torch.tensor([[[[1.0, 0, 0]]]])
    background, found = focal_terms(logits, heat, torch.tensor([[0]]))
    assert (background + found).item() == pytest.approx(9.2084984, abs=0.01)
