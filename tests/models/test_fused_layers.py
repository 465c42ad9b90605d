"""The layers that a GPU fuses, against the PyTorch modules that they stand for."""

import copy
import operator

import pytest
import torch
from support import unsettled
from torch import distributed, nn
from torch.testing import assert_close

from boxwright.models.image.backbone import Backbone
from boxwright.models.image.config import BackboneConfig
from boxwright.models.image.folding import ConvRelu, with_fused_norms
from boxwright.models.layers import ConvNorm, frozen
from boxwright.models.norms import GroupNorm, norm_relu_rows, normed
from boxwright.models.smoke.network import Merge, Unit
from boxwright.models.sync import syncing
from boxwright.ops import dispatch


@pytest.fixture(autouse=True)
def no_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def gradients(layer, function, x):
    x = x.clone().requires_grad_()
    value = function(x)
    upstream = torch.arange(value.numel()).view(value.shape).sin().to(value)
    return [
        t.cpu() for t in (value, *torch.autograd.grad(value, [x, *layer.parameters()], upstream))
    ]


@pytest.mark.parametrize("shape", [(1, 48, 1, 3), (3, 64, 9, 13), (2, 7, 5, 5)])
def test_group_norm(shape, device, rng):
    norm, x = GroupNorm(shape[1]), 2 * torch.randn(shape) + 1
    for values in norm.parameters():
        nn.init.normal_(values)
    expected = gradients(norm, lambda x: nn.GroupNorm.forward(norm, x), x)
    assert_close(gradients(norm.to(device), norm, x.to(device)), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("rows", "real"), [(300, 300), (300, 170), (64, 2)])
def test_padding_stays_out_of_batch_norm(rows, real, device, rng):
    plain, x, skip = unsettled(nn.BatchNorm1d(20)), torch.randn(rows, 20), torch.randn(rows, 20)
    x[real:], norm = 0, copy.deepcopy(plain).to(device)
    count = torch.tensor(real, device=device)

    def fused(x):
        return norm_relu_rows(norm, x, count, skip=skip.to(device))[:real]

    expected = gradients(plain, lambda x: (plain(x) + skip[:real]).relu(), x[:real])
    value, by_x, *others = gradients(norm, fused, x.to(device))
    assert_close([value, by_x[:real], *others], expected, rtol=2e-3, atol=2e-3)
    assert_close(norm.running_var.cpu(), plain.running_var)


def assert_trains_alike(layer, x, device, monkeypatch, tolerance=1e-3):
    """In values, gradients and running statistics, to PyTorch's own modules on the CPU."""
    ours = copy.deepcopy(layer).to(device)
    found = gradients(ours, lambda x: torch.cat([m.ravel() for m in ours(x)]), x.to(device))
    monkeypatch.setattr(dispatch, "uses_triton", lambda _: False)
    expected = gradients(layer, lambda x: torch.cat([m.ravel() for m in layer(x)]), x)
    for module, results in (ours, found), (layer, expected):
        results += [v.cpu() for name, v in module.named_buffers() if "running" in name]
    for a, b in zip(found, expected, strict=True):
        assert (a - b).norm() <= tolerance * (b.norm() + 0.1)


@pytest.mark.parametrize("deformable", [False, True])
@pytest.mark.parametrize("norm", [GroupNorm, nn.BatchNorm2d])
def test_a_norm_takes_its_convolutions_bias(norm, deformable, device, rng, monkeypatch):
    unit = unsettled(Unit(4, 96, norm, deformable))
    nn.init.normal_(unit[0].conv.bias if deformable else unit[0].bias)
    assert_trains_alike(unit, torch.randn(2, 4, 9, 8), device, monkeypatch, 5e-3)


@pytest.mark.parametrize(
    ("name", "options", "strides", "group_norm"),
    [
        ("resnet10t", {"stem_width": 8, "channels": [8, 8, 8, 8]}, (4, 8), False),
        ("dla46_c", {}, (2, 4), True),
    ],
)
def test_a_backbone_with_fused_norms(name, options, strides, group_norm, device, rng, monkeypatch):
    config = BackboneConfig(name, pretrained=False, options=options)
    backbone = unsettled(Backbone(config, strides, False, group_norm)).double()
    calls = [node.target for node in with_fused_norms(backbone.stages).graph.nodes]
    kinds = nn.BatchNorm2d, GroupNorm
    assert calls.count(normed) == sum(isinstance(m, kinds) for m in backbone.modules())
    assert operator.add not in calls
    assert_trains_alike(backbone, torch.randn(2, 3, 16, 16).double(), device, monkeypatch, 1e-5)


def test_two_processes_with_one_batch_each_give_the_doubled_batch(device, rng, monkeypatch):
    monkeypatch.setattr(distributed, "all_reduce", lambda sums: sums.mul_(2))
    plain, x = unsettled(nn.BatchNorm1d(20)), torch.randn(30, 20) + 1
    norm, count = copy.deepcopy(plain).to(device), torch.tensor(30, device=device)
    pull = torch.randn(30, 20)
    twice = x.repeat(2, 1).requires_grad_()
    (plain(twice).relu() * pull.repeat(2, 1)).sum().backward()
    x = x.to(device).requires_grad_()
    with syncing("moments"):
        out = norm_relu_rows(norm, x, count)
    (out * pull.to(device)).sum().backward()
    found = x.grad, 2 * norm.weight.grad, 2 * norm.bias.grad, norm.running_var
    expected = twice.grad[:30], plain.weight.grad, plain.bias.grad, plain.running_var
    assert_close(found, expected, rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.parametrize("factor", [2, 4])
def test_enlarging_with_a_dense_kernel(factor, device, rng):
    merge, x = Merge(8, 8, factor, nn.Identity).double(), torch.randn(2, 8, 3, 5).double()
    nn.init.normal_(merge.up.weight)
    expected = gradients(merge, merge.up, x)
    assert_close(gradients(merge.to(device), merge.enlarge, x.to(device)), expected)


@pytest.mark.parametrize("up", [False, True])
def test_a_folded_convolution(up, device, rng):
    layer, x = unsettled(ConvNorm(5, 12, 2 if up else 3, 2, up=up)).eval(), torch.randn(2, 5, 6, 9)
    folded = frozen(layer, torch.float32).to(device)
    assert_close(folded(x.to(device)).cpu(), layer(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["resnet10t", "dla46_c"])
def test_a_folded_backbone(name, device, rng):
    backbone = unsettled(Backbone(BackboneConfig(name, pretrained=False), (8, 16), False)).eval()
    folded, x = frozen(backbone, torch.float32).to(device), torch.randn(1, 3, 32, 32)
    assert sum(isinstance(module, ConvRelu) for module in folded.modules()) > 5
    for ours, theirs in zip(folded(x.to(device)), backbone(x), strict=True):
        assert (ours.cpu() - theirs).norm() < 1e-4 * theirs.norm()
