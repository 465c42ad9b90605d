import math

import pytest
import torch
from msgspec.structs import replace
from plain_network import PlainBranches, PlainEncoder
from support import SMALL_NETWORK, random_batch, unsettled
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.centerpoint.network import CenterHead
from boxwright.models.layers import frozen
from boxwright.models.lidar.pillars import PillarEncoder
from boxwright.models.sparse_branches import SparseBranches
from boxwright.ops.pillars import group_points


def assert_same_module(fast, plain, fast_out, plain_out, tolerance):
    """Outputs, gradients and running statistics agree."""
    close = {"rtol": tolerance, "atol": tolerance}
    assert_close(fast_out, plain_out, **close)
    upstream = torch.randn_like(plain_out)
    fast_out.backward(upstream)
    plain_out.backward(upstream)
    for ours, theirs in zip(fast.parameters(), plain.parameters(), strict=True):
        assert_close(
            ours.grad / theirs.grad.abs().max(), theirs.grad / theirs.grad.abs().max(), **close
        )
    for (name, ours), theirs in zip(fast.named_buffers(), plain.buffers(), strict=True):
        if "running" in name:
            assert_close(ours, theirs, **close)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("channels", [(8,), (8, 16)])
def test_the_encoder_is_the_published_one(channels, training, device, rng):
    config = replace(SMALL_NETWORK, pillar_size=1, encoder_channels=channels)
    fast = unsettled(PillarEncoder(5, config)).to(device).train(training)
    plain = PlainEncoder(fast).train(training)
    inputs = group_points(random_batch(rng)[0].to(device), config.pillar_grid)
    assert_same_module(fast, plain, fast.scatter(*inputs, torch.float32), plain(*inputs), 1e-4)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(7, 5), (1, 6), (2, 1)])
def test_sparse_branches_are_the_dense_ones(shape, training, rng):
    fast = unsettled(SparseBranches(4, 3, [2, 1, 3], gain=0.5)).double().train(training)
    nn.init.normal_(fast.bias)
    plain = PlainBranches(fast, [2, 1, 3]).train(training)
    x, y = (t.requires_grad_() for t in torch.randn(2, 4, *shape).double().repeat(2, 1, 1, 1, 1))
    cells = torch.randint(math.prod(shape), (2, 3, 30))
    assert_same_module(fast, plain, fast(x, cells), plain(y, cells), 1e-9)
    assert_close(x.grad, y.grad)


def test_each_class_reads_only_its_own_groups_heat_branch(rng):
    head = CenterHead(6, 4, [1, 2, 1], [2]).eval()
    logits, shared = head(torch.randn(2, 6, 5, 7))
    hidden = head.heat_hidden(shared).split(4, dim=1)
    for label, group in enumerate([0, 1, 1, 2]):
        weight, bias = head.heat.weight[[label]], head.heat.bias[[label]]
        assert_close(logits[:, [label]], functional.conv2d(hidden[group], weight, bias, padding=1))


def test_parameter_counts_are_the_published_ones():
    groups = tuple(tuple(group) for group in ("a", "bc", "de", "f", "gh", "ij"))
    model = CenterPoint(CenterPointConfig(groups=groups), point_fields=5)
    counts = [
        sum(p.numel() for p in m.parameters()) for m in (model.encoder, model.neck, model.head)
    ]
    # The encoder also takes the z offset; the head has no biases in front of its 37 norms.
    assert counts == [4_608 + 32, 4_388_608, 1_595_782 - 37 * 64]


def test_padding_changes_nothing(rng):
    points, boxes, labels = random_batch(rng)
    padded = (
        functional.pad(points, (0, 0, 0, 424), value=torch.nan),
        functional.pad(boxes, (0, 0, 0, 5)),
        functional.pad(labels, (0, 5), value=-1),
    )
    results = []
    for batch in (points, boxes, labels), padded:
        torch.manual_seed(0)
        model = CenterPoint(SMALL_NETWORK, 5)
        terms = model.losses(*batch)
        sum(terms.values()).backward()
        results.append((terms, model.state_dict(), [p.grad for p in model.parameters()]))
    assert_close(*results, rtol=1e-3, atol=1e-3)


def test_a_frozen_copy_gives_the_same_boxes_alone_or_in_a_batch(rng):
    model, points = unsettled(CenterPoint(SMALL_NETWORK, 5)).eval(), random_batch(rng)[0]
    expected = model(points)
    assert (expected.labels >= 0).any()
    assert_close(frozen(model, torch.float32)(points), expected, rtol=1e-3, atol=1e-3)
    assert_close(tuple(model(points[1:])), tuple(t[1:] for t in expected), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_stays_close_to_float32(autocast, rng):
    model, batch = CenterPoint(SMALL_NETWORK, 5), random_batch(rng)
    expected = model.losses(*batch)
    with torch.autocast("cpu", enabled=autocast):
        found = model.losses(*batch, dtype=torch.float32 if autocast else torch.bfloat16)
    assert_close(found, expected, rtol=0.03, atol=0)
    assert not torch.equal(found["heat"], expected["heat"])


def test_a_batch_with_no_points_and_no_labels_is_ordinary(rng):
    model, (points, boxes, labels) = CenterPoint(SMALL_NETWORK, 5), random_batch(rng)
    terms = model.losses(points * torch.nan, boxes, torch.full_like(labels, -1))
    sum(terms.values()).backward()
    assert terms["box"] == 0
    assert all(p.grad.isfinite().all() for p in model.parameters())
    assert (model.encoder.layers[0].norm.running_var == 1).all()
    assert (model.eval()(points + 500).labels == -1).all()
