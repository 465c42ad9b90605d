"""The voxel backbone, beside the same layers in spconv (on a CPU) or spconv-triton (on a GPU)."""

import copy
from functools import partial
from importlib import import_module

import numpy as np
import torch
from torch import nn

import boxwright as bw
from benchmarks import workloads
from benchmarks.runtimes import detector_of
from boxwright.detectors.centerpoint.batches import capacity_inputs, capacity_of
from boxwright.detectors.recipes import load_recipe
from boxwright.engine.graphs.replay import Replayed
from boxwright.engine.training.batches import point_bucket
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.layers import frozen
from boxwright.models.lidar.voxels import WINDOWS, VoxelBackbone

CONFIG = load_recipe("centerpoint-nuscenes-voxel").model


def voxelized(points, config=CONFIG, rows=None):
    size = config.pillar_size, config.pillar_size, config.voxels.height
    return bw.ops.voxelize(points, config.point_range, size, rows, spare_layers=1)


def first_voxels(rng, frames):
    """(frames, 120,000, 5): the mean points of a cloud's first occupied voxels."""
    clouds = []
    for _ in range(frames):
        _, means, owners = voxelized(torch.tensor(workloads.cloud(rng))[None])
        rows, firsts = np.unique(owners[owners >= 0], return_index=True)
        clouds.append(means[rows[np.argsort(firsts)[:120_000]]])
    return torch.stack(clouds)


class PeerBackbone(nn.Module):
    """A copy of one of our backbones, weights and all, made of a peer's layers."""

    def __init__(self, ours, package):
        super().__init__()
        self.spconv, self.config = import_module(f"{package}.pytorch"), ours.config
        self.register_buffer("units", ours.units.clone())
        self.convs, self.norms, self.roles = nn.ModuleList(), nn.ModuleList(), []
        for level, entry in enumerate(ours.entries):
            self._add(entry, level, WINDOWS[level - 1] if level else None, "entry")
            for number, layer in enumerate(ours.bodies[level] if level < 4 else ()):
                closes = self.config.voxels.residual and number % 2
                self._add(layer, level, None, "closes" if closes else "opens")

    def _add(self, layer, level, window, role):
        widths, options = layer.weight.shape[1:], {"bias": False}
        if window:
            conv = self.spconv.SparseConv3d(*widths, *window, indice_key=f"to{level}", **options)
        else:
            conv = self.spconv.SubMConv3d(*widths, 3, padding=1, indice_key=str(level), **options)
        conv.weight.data = (
            layer.weight.data.permute(2, 0, 1).reshape(conv.weight.shape).contiguous()
        )
        self.convs.append(conv)
        self.norms.append(copy.deepcopy(layer.norm))
        if layer.bias is not None:  # which spconv cannot add on a CPU
            self.norms[-1].running_mean -= layer.bias.data
        self.roles.append(role)

    def inputs(self, points):
        sites, means, _ = voxelized(points, self.config)
        return means / self.units, sites.coordinates.int(), list(sites.shape[1:]), len(points)

    def forward(self, *inputs):
        x, skip = self.spconv.SparseConvTensor(*inputs), None
        for conv, norm, role in zip(self.convs, self.norms, self.roles, strict=True):
            x = conv(x)
            rows = norm(x.features)
            x = x.replace_feature((rows + skip if role == "closes" else rows).relu())
            skip = skip if role == "opens" else x.features
        return x.dense().movedim(4, 1).flatten(1, 2)


def backbone(training, ours, rng, device):
    """Ours starts from points. The peer is given voxels."""
    points, on_gpu = first_voxels(rng, 4 if training else 1), device.type != "cpu"
    capacity = (
        capacity_of(capacity_inputs(VoxelBackbone.rows_needed(points, CONFIG))) if on_gpu else None
    )
    points = points.to(device)
    model = VoxelBackbone(5, CONFIG)
    if ours:
        dtype = torch.bfloat16 if on_gpu else torch.float32
        model = (model if training else frozen(model, dtype)).to(device)

        def forward():
            return model(points, dtype, capacity)[0]
    else:
        if training and not on_gpu:
            raise workloads.Unavailable("spconv has no backward pass on a CPU")
        model = PeerBackbone(model, "spconv_triton" if on_gpu else "spconv")
        model.to(device).train(training)
        forward = partial(torch.autocast("cuda", enabled=on_gpu)(model), *model.inputs(points))

    def step():
        with torch.set_grad_enabled(training):
            total = forward().sum()
        if not training:
            return [total]
        gradients = torch.autograd.grad(total, list(model.parameters()), allow_unused=True)
        return [gradient for gradient in gradients if gradient is not None]

    return Replayed(step, device) if ours else step


def detecting(rng, device):
    """The whole detector, from points on the device to boxes on the host."""
    points = torch.tensor(workloads.cloud(rng))
    fields = "x", "y", "z", "intensity", "age"
    detector = detector_of(CenterPoint(CONFIG, 5), device, "auto", fields)
    return partial(detector.detect, points.to(device))


def voxelising(ours, rng, device):
    points = torch.tensor(workloads.cloud(rng), device=device)
    if ours:
        rows = point_bucket(len(points)) if device.type != "cpu" else None
        return Replayed(lambda: voxelized(points[None], rows=rows)[1:], device)
    utilities = import_module(f"spconv{'_triton' * (device.type != 'cpu')}.pytorch.utils")
    size = [CONFIG.pillar_size, CONFIG.pillar_size, CONFIG.voxels.height]
    grouper = utilities.PointToVoxel(size, list(CONFIG.point_range), 5, 160_000, 10, device)

    def means():
        voxels, _, counts = grouper(points)
        return voxels.sum(1) / counts[:, None]

    return means
