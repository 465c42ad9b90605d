"""Each kernel on a device, against plain tensor code in float32 on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from boxwright import ops
from boxwright.doctor import twins
from boxwright.doctor.outcome import Outcome
from boxwright.engine.devices import pick_dtype
from boxwright.geometry import Grid
from boxwright.models.image.backbone import GroupNorm
from boxwright.models.image.cpu_layers import CpuLayers
from boxwright.models.layers import norm_relu_rows
from boxwright.models.smoke.coder import Coder
from boxwright.models.sparsedrive.layers import Mlp
from boxwright.ops import dispatch, portable
from boxwright.ops.corners import corner_errors
from boxwright.ops.deformable import deform_conv
from boxwright.ops.peaks import draw_peaks
from boxwright.ops.pillars import group_points, pool_max
from boxwright.ops.workspace import Workspace

# The most that a result or a gradient may be off by, as a share of its length.
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


class Case(NamedTuple):
    ours: Callable[..., Tensor]
    twin: Callable[..., Tensor]
    inputs: Sequence[Tensor]
    differentiable: int = 0  # how many of the inputs, from the first
    halved: int = 0  # how many a GPU also takes in half precision


def check(name: str, device: torch.device, half: torch.dtype | None = None) -> Outcome:
    """In float32, and with Triton in `half` too, which by default is the device's own."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        case = CASES[name]()
    errors = {torch.float32: _error(case, device, torch.float32)}
    if case.halved and dispatch.uses_triton(torch.empty(0, device=device)):
        half = half or pick_dtype("auto", device)
        errors[half] = _error(case, device, half)
    text = ", ".join(f"{e:.0e} in {str(t).removeprefix('torch.')}" for t, e in errors.items())
    right = all(error <= _TOLERANCES[dtype] for dtype, error in errors.items())
    return Outcome(f"off by {text}" if any(errors.values()) else "exact", failed=not right)


def _error(case: Case, device: torch.device, dtype: torch.dtype) -> float:
    inputs = [t.to(dtype) for t in case.inputs[: case.halved]] + [*case.inputs[case.halved :]]
    widened = [t.float() if t.is_floating_point() else t for t in inputs]
    found = _results(case.ours, [t.to(device) for t in inputs], case.differentiable)
    expected = _results(case.twin, widened, case.differentiable)
    errors = [
        (a - b).norm() / b.norm() if a.shape == b.shape else torch.tensor(torch.inf)
        for a, b in zip(found, expected, strict=True)
    ]
    return float(torch.stack(errors).max())  # NaN if any is


def _results(function: Callable[..., Tensor], inputs: list[Tensor], count: int) -> list[Tensor]:
    """Its value, and its gradients for the first `count` inputs."""
    leaves = [t.detach().clone().requires_grad_() for t in inputs[:count]]
    with torch.set_grad_enabled(bool(leaves)):
        value = function(*leaves, *inputs[count:])
    upstream = (torch.arange(value.numel()) % 7 - 2).view(value.shape).to(value)
    gradients = torch.autograd.grad(value, leaves, upstream) if leaves else ()
    return [tensor.detach().cpu().double() for tensor in (value, *gradients)]


def _boxes(count: int) -> Tensor:
    return torch.rand(count, 7) * torch.tensor([9, 9, 1, 4, 2, 2, 6]) + 0.5


def _pairwise_iou() -> Case:
    return Case(ops.iou_3d, lambda a, b: twins.iou(a[:, None], b), [_boxes(70), _boxes(45)])


def _aligned_iou() -> Case:
    boxes = _boxes(150)
    pairs = [boxes, boxes + 0.4 * torch.rand(150, 7)]
    return Case(partial(ops.iou_3d, aligned=True), twins.iou, pairs, 2)


def _points_in_boxes() -> Case:
    return Case(ops.points_in_boxes, twins.points_in_boxes, [_boxes(500)[:, :3], _boxes(20)])


def _nms() -> Case:
    ours, twin = (partial(nms, threshold=0.2) for nms in (ops.nms_rotated, twins.nms))
    return Case(ours, twin, [_boxes(150), torch.rand(150)])


def _assignment() -> Case:
    return Case(ops.assign, twins.assign, [torch.rand(6, 8, 5)])


def _peaks() -> Case:
    ours, twin = (partial(draw, shape=(3, 20, 30)) for draw in (draw_peaks, twins.draw_peaks))
    return Case(ours, twin, [torch.randint(1800, (12,)), torch.randint(6, (12,))])


def _grouping() -> Case:
    grid = Grid.spanning((0, 0, 0, 8, 6, 2), 0.5)

    def joined(group: Callable[..., tuple[Tensor, Tensor]], points: Tensor) -> Tensor:
        cells, features = group(points, grid)
        return torch.cat([cells[..., None] % 3, features], -1)

    points = torch.rand(2, 700, 4) * torch.tensor([9, 7, 2, 1])
    return Case(partial(joined, group_points), partial(joined, portable.group_points), [points])


def _pooling() -> Case:
    values = torch.rand(250, 24).argsort(0) - 125.5  # no ties, even in half precision
    ours, twin = (partial(pool, cell_count=40) for pool in (pool_max, portable.pool_max))
    return Case(ours, twin, [values / 2, torch.randint(40, (250,), dtype=torch.int32)], 1, 1)


def _voxels() -> Case:
    def means(points: Tensor) -> Tensor:
        sites, means, _ = ops.voxelize(points[None], (0, 0, 0, 6, 5, 4), (1, 1, 1))
        return sites.dense(means)[0]

    points = torch.rand(200, 4) * torch.tensor([6, 5, 4, 1])
    return Case(means, partial(twins.voxel_means, shape=(5, 6, 4)), [points])


def _sparse_convolution() -> Case:
    def convolved(x: Tensor, first: Tensor, second: Tensor, places: Tensor) -> Tensor:
        sites, _ = ops.Sites.at(places, (2, 9, 8, 7))
        coarse, links = ops.strided(sites, ops.Window((3, 3, 3), (2, 2, 2), (1, 1, 1)))
        x = ops.sparse_conv(x, first, ops.submanifold(sites))
        return coarse.dense(ops.sparse_conv(x, second, links))

    places = (torch.rand(2, 9, 8, 7) < 0.15).nonzero()
    inputs = [torch.randn(len(places), 16), torch.randn(27, 16, 32), torch.randn(27, 32, 24)]
    twin = partial(twins.sparse_convolutions, shape=(2, 9, 8, 7))
    return Case(convolved, twin, [*inputs, places], 3, 3)


def _aggregation() -> Case:
    def summed(aggregate: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        return aggregate(ops.Pyramid.of(inputs[:2]), *inputs[2:])

    maps = [torch.randn(1, 2, 32, 8 // step, 12 // step) for step in (1, 2)]
    inputs = [*maps, 1.2 * torch.rand(1, 6, 5, 2, 2) - 0.1, torch.rand(1, 6, 5, 2, 2, 4)]
    return Case(partial(summed, ops.aggregate), partial(summed, portable.aggregate), inputs, 4, 2)


def _deformable_convolution() -> Case:
    shapes = (2, 16, 5, 7), (2, 18, 5, 7), (2, 9, 5, 7), (8, 16, 3, 3)
    return Case(deform_conv, portable.deform_conv, [torch.randn(s) for s in shapes], 4, 1)


def _cpu_layers() -> Case:
    """On the CPU whatever the device, since a GPU has cuDNN's."""

    def layers(x: Tensor, weight: Tensor) -> Tensor:
        maps = torch.conv2d(x.cpu().permute(0, 3, 1, 2), weight.cpu(), padding=1)
        return torch.nn.BatchNorm2d(40)(maps)

    def ours(x: Tensor, weight: Tensor) -> Tensor:
        with Workspace().active(), CpuLayers():
            return layers(x, weight)

    return Case(ours, layers, [torch.randn(2, 41, 43, 36), torch.randn(40, 36, 3, 3)], 2)


def _corners() -> Case:
    coder = Coder(torch.tensor([[4.0, 1.5, 1.7]]), torch.tensor([20.0, 5.0]), size_order="lhw")
    camera = torch.tensor([[[180.0, 0, 160, 11], [0, 180, 48, 0.1], [0, 0, 1, 0.01]]])
    boxes = _boxes(9)[None] + torch.tensor([-5, -4, 18, 0, 0, 0, -3])
    cells = torch.randint(96, (1, 9, 3, 2))
    priors = torch.cat([coder.depths, coder.sizes], 1).expand(1, 9, 5)

    def errors(codes: Tensor, cells: Tensor, boxes: Tensor, camera: Tensor) -> Tensor:
        valid = torch.ones_like(cells[..., 0], dtype=torch.bool)
        return corner_errors(codes, cells, valid, priors.to(codes), boxes, camera, 1.0)

    inputs = [torch.randn(1, 9, 3, 8), cells, boxes, camera]
    return Case(errors, partial(twins.corner_errors, coder), inputs, 1)


def _batch_norm() -> Case:
    def normed(x: Tensor, skip: Tensor) -> Tensor:
        norm = torch.nn.BatchNorm1d(24, device=x.device)
        return norm_relu_rows(norm, x, torch.tensor(len(x), device=x.device), skip=skip)

    def twin(x: Tensor, skip: Tensor) -> Tensor:
        return (functional.batch_norm(x, None, None, training=True) + skip).relu()

    return Case(normed, twin, [torch.randn(500, 24) + 1, torch.randn(500, 24)], 2, 2)


def _group_norm() -> Case:
    def normed(x: Tensor) -> Tensor:
        return GroupNorm(64).to(x.device)(x)

    twin = partial(functional.group_norm, num_groups=32)
    return Case(normed, twin, [torch.randn(2, 64, 9, 11) + 1], 1, 1)


def _dense_layers() -> Case:
    layers = Mlp(11, 48, 2, 2)

    def fused(x: Tensor) -> Tensor:
        return layers.to(x.device)(x)

    def twin(x: Tensor) -> Tensor:
        return torch.nn.Sequential(*layers.cpu())(x)

    return Case(fused, twin, [torch.randn(70, 11)], 0, 1)


CASES = {
    "pairwise IoU": _pairwise_iou,
    "aligned IoU": _aligned_iou,
    "points in boxes": _points_in_boxes,
    "NMS": _nms,
    "assignment": _assignment,
    "heat-map peaks": _peaks,
    "pillar grouping": _grouping,
    "pillar pooling": _pooling,
    "voxels": _voxels,
    "sparse convolution": _sparse_convolution,
    "aggregation": _aggregation,
    "deformable convolution": _deformable_convolution,
    "CPU layers": _cpu_layers,
    "corner loss": _corners,
    "batch norm": _batch_norm,
    "group norm": _group_norm,
    "dense layers": _dense_layers,
}
