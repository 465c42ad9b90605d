"""The layers that a GPU fuses, against the PyTorch modules that they stand for."""

import copy

import pytest
import torch
from support import unsettled
from torch import nn
from torch.testing import assert_close

from boxwright.models.image.backbone import Backbone, GroupNorm
from boxwright.models.image.config import BackboneConfig
from boxwright.models.image.folding import ConvRelu
from boxwright.models.layers import ConvNorm, frozen, norm_relu_rows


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
