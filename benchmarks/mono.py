"""SMOKE's cases. A training batch is eight images on a GPU, and one on a CPU."""

from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks.runtimes import detector_of
from boxwright.detectors.images import standardising
from boxwright.detectors.recipes import load_recipe
from boxwright.detectors.smoke.method import MonoObjective
from boxwright.engine.devices import pick_dtype
from boxwright.engine.graphs.replay import Replayed
from boxwright.engine.training.step import TrainStep
from boxwright.models.image.backbone import GroupNorm
from boxwright.models.smoke import network
from boxwright.models.smoke.decoder import pick
from boxwright.models.smoke.model import Smoke

RECIPE = load_recipe("smoke-kitti")


def _batch(rng, device, frames=None):
    """Random images, each with six objects at 10 to 50 m."""
    frames = frames or (8 if device.type != "cpu" else 1)
    boxes = rng.uniform(
        [-0.7, 1.5, 10, 1, 1, 1, -3], [0.7, 1.8, 50, 1.5, 1.5, 1.5, 3], (frames, 32, 7)
    )
    boxes[..., 0] *= boxes[..., 2]
    arrays = (
        rng.integers(0, 256, (frames, 384, 1280, 3), np.uint8),
        np.tile(standardising(), (frames, 1, 1)),
        np.tile([[185.9, 0, 157, 11.6], [0, 185.9, 44.2, 0], [0, 0, 1, 0]], (frames, 1, 1)),
        *(
            boxes,
            np.where(np.arange(32) < 6, rng.integers(3, size=(frames, 32)), -1),
            np.ones(frames, bool),
        ),
    )
    return [
        torch.tensor(a, device=device, dtype=torch.float32 if a.dtype == float else None)
        for a in arrays
    ]


def _model():
    """With taps that move by about a pixel, as a trained one's do."""
    model = Smoke(RECIPE.model)
    for module in model.modules():
        if isinstance(module, network.DeformableConv):
            nn.init.normal_(module.steer.weight, 0, module.steer.weight[0].numel() ** -0.5)
    return model


def our_training(rng, device, precision="auto", own_layers=True):
    objective = MonoObjective(_model().to(device), pick_dtype(precision, device))
    step = TrainStep(objective, RECIPE.train, 10_000)
    return partial(step.replayed(device) if own_layers else step, *_batch(rng, device))


def our_inference(runtime, rng, device, precision="auto"):
    images, _, grid, *_ = _batch(rng, device, 1)
    run = detector_of(_model(), device, precision, runtime=runtime).run
    return partial(torch.inference_mode()(run), images, grid)


def _plain(precision, device):
    """The same network in eager PyTorch, with torchvision's operator and stock norms."""
    from torchvision.ops import deform_conv2d

    def deform(x, offsets, gates, weight):
        return deform_conv2d(x.float(), offsets, weight, padding=1, mask=gates).to(x.dtype)

    network.deform_conv, GroupNorm.forward = deform, nn.GroupNorm.forward  # this process is its own
    model, torch.backends.cudnn.benchmark = _model().to(device), True
    return model.to(memory_format=torch.channels_last), pick_dtype(precision, device)


def plain_training(rng, device, precision="auto"):
    (model, dtype), (images, _, *others) = _plain(precision, device), _batch(rng, device)
    optimiser, images = torch.optim.Adam(model.parameters(), 2.5e-4, fused=True), images.float()

    def step():
        optimiser.zero_grad()
        sum(model.losses(images, *others, dtype).values()).backward()
        optimiser.step()

    return step


def plain_inference(rng, device, precision="auto"):
    (model, dtype), (images, _, grid, *_) = _plain(precision, device), _batch(rng, device, 1)
    return partial(torch.inference_mode()(model.eval()), images.float(), grid, dtype)


def loss(rng, device):
    """Targets, losses and their gradients, for eight images."""
    model, (_, _, grid, boxes, labels, taught) = _model().to(device), _batch(rng, device, 8)
    outputs = [
        torch.randn(shape, device=device, requires_grad=True)
        for shape in ((8, 3, 96, 320), (8, 32, 8))
    ]

    def step(boxes, labels):
        targets = model.criterion.targets(model.coder, boxes, labels, grid)
        terms = model.criterion(model.coder, *outputs, targets, grid, taught)
        return torch.autograd.grad(sum(terms.values()), outputs)

    return partial(Replayed(step, device), boxes, labels)


def decoding(rng, device):
    coder, grid = _model().coder.to(device), _batch(rng, device, 1)[2]
    logits, codes = (
        torch.randn(1, 3, 96, 320, device=device),
        torch.randn(96 * 320, 8, device=device),
    )
    step = partial(
        pick, coder, codes_at=codes.__getitem__, grid_from_cam=grid, config=RECIPE.model.decode
    )
    return partial(Replayed(step, device), logits)
