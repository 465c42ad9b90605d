"""The optional losses, alone and in CenterPoint, and the flip test."""

import math

import numpy as np
import pytest
import torch
from support import polygon_iou, random_boxes, tensor
from torch.testing import assert_close

import boxwright as bw
from boxwright.geometry import Grid, wrap_angle
from boxwright.losses import CenterLoss, diou_loss, direction_loss, iou_loss, settled_yaw
from boxwright.models.centerpoint.coder import Coder
from boxwright.models.centerpoint.config import DecodeConfig, LossConfig
from boxwright.models.centerpoint.decoder import Decoder
from boxwright.models.centerpoint.flip import FlipTest
from boxwright.models.centerpoint.loss import Criterion

RANGE = (-8, -4, -3, 8, 4, 3)
GRID = Grid.spanning(RANGE, 1)


def test_the_iou_loss_is_one_less_the_overlap(device, rng):
    a, b = random_boxes(rng, 12, 1), random_boxes(rng, 12, 1)
    found = iou_loss(tensor(a, device).view(3, 4, 7), tensor(b, device).view(3, 4, 7))
    expected = [1 - polygon_iou(*pair, volume=True) for pair in zip(a, b, strict=True)]
    assert found.ravel().tolist() == pytest.approx(expected, abs=1e-5)
    with pytest.raises(bw.InputError, match="equal shapes"):
        iou_loss(torch.ones(2, 7), torch.ones(3, 7))


@pytest.mark.parametrize("bearing", [0, 0.7, -2.5])
def test_diou_pulls_disjoint_boxes_at_any_bearing(bearing):
    ahead = torch.tensor([math.cos(bearing), math.sin(bearing), 0])
    target = torch.tensor([0, 0, 0, 4, 2, 1, bearing])
    box = torch.tensor([*10 * ahead, 4, 2, 1, bearing + math.pi / 2], requires_grad=True)
    assert diou_loss(box, target).item() == pytest.approx(1 + 100 / (13**2 + 4**2 + 1))
    assert not torch.autograd.grad(iou_loss(box, target), box)[0].any()
    assert torch.autograd.grad(diou_loss(box, target), box)[0][:3] @ ahead > 0.01
    assert diou_loss(target.half(), target.half()).item() == pytest.approx(0, abs=1e-6)


def test_a_trained_direction_settles_the_half_turn(rng):
    yaw, logits = torch.tensor(rng.uniform(-math.pi, math.pi, 99)), torch.zeros(99).requires_grad_()
    (gradient,) = torch.autograd.grad(direction_loss(logits, yaw).sum(), logits)
    axis = torch.tensor(wrap_angle(yaw.numpy() + math.pi * rng.integers(2, size=99)))
    assert_close(settled_yaw(axis, -gradient), yaw)


def test_each_option_is_a_named_term_that_a_perfect_code_clears():
    coder = Coder(GRID, direction=True, iou=True)
    config = LossConfig(iou_weight=2, diou_weight=3, direction_weight=4, iou_score_weight=5)
    criterion = Criterion([1, 1], coder, config)
    boxes = torch.tensor([[[1.5, 0.5, 0, 4, 2, 1, 0], [0, 0, 0, 0, 0, 0, torch.nan]]])
    targets = criterion.targets(boxes, torch.tensor([[1, -1]]))
    codes = targets.codes.nan_to_num(0, 0, 0).flatten(1, 2)[:, None].repeat(1, 2, 1, 1)
    codes[..., coder.parts["direction"]] *= 20
    terms = criterion(targets.heat, codes, targets)
    assert all(terms[name].abs().max() < 1e-5 for name in terms if name != "heat")

    codes[..., 0] += 1  # a quarter of the length: the IoU is 0.6
    codes[..., coder.parts["direction"]] = 0
    terms = criterion(targets.heat, codes.requires_grad_(), targets)
    expected = {"iou": 0.8, "diou": 3 * (0.4 + 1 / 30), "direction": 4 * math.log(2)}
    for name, value in (expected | {"box": 0.25, "iou_score": 5 * 0.8}).items():
        assert terms[name].tolist() == pytest.approx([0, value], rel=1e-3)
    (gradient,) = torch.autograd.grad(terms["iou_score"].sum(), codes, retain_graph=True)
    assert gradient.nonzero().tolist() == [[0, 1, 0, codes.shape[3] - 1]]
    assert torch.autograd.grad(sum(terms.values()).sum(), codes)[0].isfinite().all()


def test_the_predicted_iou_decides_which_box_survives():
    coder, logits = Coder(GRID, iou=True), torch.full((1, 1, *GRID.shape), -9.0)
    cells, codes = coder.encode(
        torch.tensor([[0.9, 0.5, 0, 4, 2, 1, 0], [1.1, 0.5, 0, 4, 2, 1, 0]])
    )
    codes[:, -1] = torch.tensor([-0.5, 0.8])
    table = torch.zeros(logits.numel(), codes.shape[1]).index_copy(0, cells, codes)
    logits.view(-1)[cells] = torch.tensor([0.8, 0.4]).logit()
    found = Decoder([1], coder, DecodeConfig(keep=2))(logits, lambda at: table[at])
    assert found.labels.tolist() == [[0, -1]]
    assert (found.boxes[0, 0, 0].item(), found.scores[0, 0].item()) == pytest.approx((1.1, 0.6))


@pytest.mark.parametrize("low", [-8, 0])
@pytest.mark.parametrize("options", [{}, {"double_angle": True}, {"direction": True, "iou": True}])
def test_views_that_agree_fuse_to_the_same_box(options, low, rng):
    coder = Coder(Grid.spanning((low, *RANGE[1:]), 1), velocity=True, **options)
    flip = FlipTest(coder)
    assert len(flip.signs) == (4 if low else 2)
    box = np.array([[2.3, -1.6, 0.5, 4, 2, 1, yaw, 1, 2] for yaw in rng.uniform(-3, 3, 20)])
    noses = box[:, :2] + np.c_[np.cos(box[:, 6]), np.sin(box[:, 6])]
    centres, noses, velocities = (
        flip.views(tensor(v, "cpu")[None]) for v in (box, noses, box[:, 7:])
    )
    yaw = torch.atan2(*(noses - centres[..., :2]).flip(-1).unbind(-1))
    cells, codes = coder.encode(torch.cat([centres[..., :6], yaw[..., None], velocities], -1))

    def codes_at(asked):
        assert asked[:, 0].tolist() == cells.tolist()
        return codes[:, None]

    fused = flip.codes(codes_at, cells[:1, None])
    assert_close(coder.decode(cells[0], fused[0, 0]), tensor(box, "cpu"))


def test_the_flip_test_needs_a_symmetric_range():
    with pytest.raises(bw.InputError, match="symmetric"):
        FlipTest(Coder(Grid.spanning((0, 0, 0, 4, 4, 1), 1)))


def center_inputs(dtype=torch.float32):
    maps = [torch.randn(2, width, *GRID.shape).to(dtype).requires_grad_() for width in (3, 2, 3)]
    boxes = torch.zeros(2, 3, 7)
    boxes[0, 0], boxes[1, 1] = torch.tensor([[1.25, 0.5, 0, 4, 2, 1, 0], [-7, 3.5, 0, 1, 1, 1, 0]])
    boxes[1, 2] = torch.tensor([99, 0, 0, 1, 1, 1, 0])
    return maps, boxes, torch.tensor([[2, -1, -1], [-1, 0, 1]])


def test_center_loss_counts_object_cells_only(rng):
    (heat, offset, size), boxes, labels = center_inputs()
    terms = CenterLoss(RANGE, heat_weight=2)(heat, offset, size, boxes, labels)

    def at(maps):
        return torch.stack([maps[0, :, 4, 9], maps[1, :, 7, 1]])

    offsets, sizes = torch.tensor([[0.25, 0.5], [0, 0.5]]), torch.tensor([[4, 2, 1], [1, 1, 1]])
    criterion = Criterion([3], Coder(GRID), LossConfig())
    expected = {
        "heat": 2 * criterion(heat, None, criterion.targets(boxes, labels))["heat"][0],
        "offset": 0.1 * (at(offset) - offsets).abs().sum() / 2,
        "size": 0.1 * (at(size) - sizes.log()).abs().sum() / 2,
    }
    assert_close(terms, expected)
    sum(terms.values()).backward()
    assert (offset.grad.count_nonzero(), size.grad.count_nonzero()) == (4, 6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("objects", [3, 0])
def test_center_loss_is_finite_in_half_precision(dtype, objects, rng):
    maps, boxes, labels = center_inputs(dtype)
    terms = CenterLoss(RANGE)(*(m * 30 for m in maps), boxes[:, :objects], labels[:, :objects])
    gradients = torch.autograd.grad(sum(terms.values()), maps)
    assert all(t.isfinite().all() for t in (*terms.values(), *gradients))


def test_center_loss_names_a_wrong_input(rng):
    (heat, offset, size), boxes, labels = center_inputs()
    with pytest.raises(bw.InputError, match=r"offset must have shape \(2, 2, 8, 16\)"):
        CenterLoss(RANGE)(heat, size, offset, boxes, labels)
    with pytest.raises(bw.InputError, match="labels must be below 3"):
        CenterLoss(RANGE)(heat, offset, size, boxes, labels + 1)
