"""SparseDrive's cases. A batch of images is eight frames on a GPU, and one on a CPU."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from scipy.optimize import linear_sum_assignment
from torch.nn import functional

import boxwright as bw
from benchmarks import workloads
from benchmarks.runtimes import detector_of
from boxwright.data.augment.images import Framing
from boxwright.detectors.images import standardising
from boxwright.detectors.recipes import load_recipe
from boxwright.detectors.sparsedrive.inputs import framed
from boxwright.detectors.sparsedrive.method import MultiViewObjective
from boxwright.engine.devices import pick_dtype
from boxwright.engine.graphs.replay import Replayed
from boxwright.engine.training.batches import padded_boxes
from boxwright.engine.training.step import TrainStep
from boxwright.models.sparsedrive import DeformableAggregation, SetLoss, encode
from boxwright.models.sparsedrive.aggregation import key_points, project
from boxwright.models.sparsedrive.model import SparseDrive

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import plain_aggregation

RECIPE = load_recipe("sparsedrive-nuscenes", ["model.denoising.groups=0"])
SIZE = RECIPE.model.image_size


def _frames(device):
    return 8 if device.type != "cpu" else 1


def _matrices(frames):
    """The six cameras of a real frame."""
    _, matrices = framed(bw.open_dataset(workloads.real("nuscenes-frame"))[0], Framing(SIZE))
    return np.tile(matrices, (frames, 1, 1, 1))


def _anchors(rng, *shape):
    boxes = workloads.boxes(rng, np.prod(shape))
    targets = encode(torch.tensor(np.hstack([boxes.geometry, boxes.velocities])).float())
    return functional.pad(targets, (0, 1)).view(*shape, 11)


def _on(device, *arrays):
    tensors = (torch.as_tensor(array, device=device) for array in arrays)
    return [t.float() if t.is_floating_point() else t for t in tensors]


def _stream(rng, frames):
    """The model, images, matrices, and a motion of 2.5 m in half a second."""
    model, forwards = SparseDrive(RECIPE.model), np.tile(np.eye(4), (frames, 1, 1))
    model.head.anchors.data[:, :3], forwards[:, 1, 3] = _anchors(rng, 900)[:, :3], -2.5
    images = rng.integers(0, 256, (frames, 6, *SIZE[::-1], 3), np.uint8)
    return model, images, _matrices(frames), (forwards, np.full(frames, 0.5))


def training(rng, device, precision="auto", passes=True, own_layers=True):
    """Without `passes`, all frames go through at once, whatever the recipe says."""
    frames, config = (
        _frames(device),
        RECIPE.train if passes else replace(RECIPE.train, micro_batch=0),
    )
    model, images, matrices, motion = _stream(rng, frames)
    depths = rng.uniform(1, 60, (frames, 6, SIZE[1] // 4, SIZE[0] // 4))
    depths[rng.random(depths.shape) > 0.2] = np.inf
    boxes, labels = padded_boxes([workloads.boxes(rng) for _ in range(frames)])
    batch = _on(
        *(device, images, np.tile(standardising(), (frames, 6, 1, 1)), matrices, depths),
        *(np.full((frames, 6), 557.0), *(np.zeros((frames, side), bool) for side in SIZE)),
        *(*motion, boxes, labels, labels),
    )
    objective = MultiViewObjective(model.to(device), pick_dtype(precision, device), frames)
    step = TrainStep(objective, config, 10_000)
    return partial(step.replayed(device) if own_layers else step, *batch)


def streaming(runtime, rng, device, precision="auto"):
    """From images on the device to tracked boxes there, with the memory carried on."""
    model, images, matrices, motion = _stream(rng, 1)
    run = detector_of(model, device, precision, runtime=runtime).run
    inputs, memory = _on(device, images, matrices, *motion), _on(device, *model.blank_memory(1)[0])

    @torch.inference_mode()
    def step():
        memory[:] = run(*inputs, *memory)[9:]

    return step


def _queries(rng, device):
    """Six layers of eight frames of 900 queries, of which 140 are near the 35 labels."""
    boxes, labels = _on("cpu", *padded_boxes([workloads.boxes(rng) for _ in range(8)]))
    anchors, targets = _anchors(rng, 6, 8, 900), encode(boxes)
    anchors[:, :, :140, :10] = targets[:, :35].repeat(1, 4, 1)
    anchors[:, :, :140, :3] += 0.5 * torch.randn(6, 8, 140, 3)
    predicted = _on(device, torch.randn(6, 8, 900, 10) - 3, anchors, torch.randn(6, 8, 900, 2))
    return [t.requires_grad_() for t in predicted], _on(device, labels, targets)


def plain_set_loss(logits, anchors, quality, labels, targets):
    """One layer and one frame at a time, with the published weights and no special classes."""
    total, count = 0, (labels >= 0).sum()
    matching, scoring = logits.new_tensor([[2] * 3 + [0.5] * 3 + [0] * 4, [2] * 3 + [1] * 7])
    for layer, frame in np.ndindex(logits.shape[:2]):
        own, wanted = (values[frame, labels[frame] >= 0] for values in (labels, targets))
        p, boxes = logits[layer, frame].sigmoid(), anchors[layer, frame, :, :10]
        positive, negative = -0.25 * (1 - p) ** 2 * p.log(), -0.75 * p**2 * (1 - p).log()
        with torch.no_grad():
            distances = ((boxes[:, None] - wanted).abs() * matching).sum(-1)
            cost = 2 * (positive - negative)[:, own] + 0.25 * distances
        rows, columns = linear_sum_assignment(cost.cpu().numpy())
        own, wanted, boxes = own[columns], wanted[columns], boxes[rows]
        centred, facing = quality[layer, frame, rows].T
        closeness = (-(boxes - wanted)[:, :3].norm(dim=1)).exp()
        right = torch.where((boxes * wanted)[:, 6:8].sum(1) > 0, facing, -facing).sigmoid()
        each = 0.25 * ((boxes - wanted).abs() * scoring).sum(1) - (1 - right) ** 2 * right.log()
        each += functional.binary_cross_entropy_with_logits(centred, closeness, reduction="none")
        focal = negative.sum() + (positive - negative)[rows, own].sum()
        total += 2 * focal + each[p[rows].amax(1) > 0.05].sum()
    return total / count


def set_loss(ours, rng, device):
    predicted, truth = _queries(rng, device)
    criterion = SetLoss([f"class {k}" for k in range(10)]).to(device)

    def step(*truth):
        inputs = *predicted, *truth
        total = sum(criterion(*inputs).values()) if ours else plain_set_loss(*inputs)
        return torch.autograd.grad(total, predicted)

    return partial(Replayed(step, device) if ours else step, *truth)


def assignment(ours, rng, device):
    (logits, anchors, _), (labels, targets) = _queries(rng, device)
    matcher, labels, targets = (
        SetLoss(RECIPE.model.classes).matcher.to(device),
        labels[:, :35],
        targets[:, :35],
    )
    with torch.no_grad():
        cost = matcher.box_cost(anchors, targets, 1) + matcher.class_cost(logits, labels)
    cost = cost.flatten(0, 1).mT.contiguous()
    if ours:
        return partial(bw.ops.assign, cost)
    return lambda: [linear_sum_assignment(problem) for problem in cost.cpu().numpy()]


def aggregation(backward, ours, rng, device):
    frames, fixed = _frames(device), DeformableAggregation(8).fixed
    shares = torch.cat([fixed.expand(frames, 900, -1, -1), torch.rand(frames, 900, 6, 3) - 0.5], 2)
    points = key_points(_anchors(rng, frames, 900), shares)
    uv = project(points, *_on("cpu", _matrices(frames)), SIZE)
    weights = torch.randn(frames, 900, 13 * 6 * 4, 8).softmax(2).view(frames, 900, 13, 6, 4, 8)
    maps = [torch.randn(frames, 6, 256, SIZE[1] // s, SIZE[0] // s) for s in (4, 8, 16, 32)]
    uv, weights, *maps = _on(device, uv, weights, *maps)
    # Each gets the maps in its own layout, which all the layers of a model share.
    maps = bw.ops.Pyramid.of(maps) if ours else maps
    inputs = [t.requires_grad_(backward) for t in (uv, weights, *(maps[:1] if ours else maps))]
    forward = partial(bw.ops.aggregate if ours else plain_aggregation.aggregate, maps, uv, weights)
    if not backward:
        return forward
    out = forward()
    return partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True)
