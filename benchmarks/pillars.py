"""Pillar CenterPoint's cases. A training batch is four frames."""

import shutil
from functools import partial

import torch

from benchmarks import plain, workloads
from benchmarks.runtimes import detector_of
from benchmarks.workloads import NETWORKS, Round, Unavailable
from boxwright.data.io.clouds import FIELDS
from boxwright.detectors.centerpoint.batches import collate
from boxwright.detectors.centerpoint.objectives import PointObjective
from boxwright.engine.devices import pick_dtype
from boxwright.engine.recipe import TrainConfig
from boxwright.engine.training.batches import flattened
from boxwright.engine.training.step import TrainStep
from boxwright.models.centerpoint.model import CenterPoint


def our_training(network, rng, device, precision="auto", own_layers=True):
    batch = [tensor.to(device) for tensor in flattened(collate(workloads.samples(rng, network, 4)))]
    model = CenterPoint(NETWORKS[network], batch[0].shape[2]).to(device)
    objective = PointObjective(model, pick_dtype(precision, device), TrainConfig())
    step = TrainStep(objective, TrainConfig(), 10_000)
    return partial(step.replayed(device) if own_layers else step, *batch)


def our_inference(runtime, network, scans, rng, device, precision="auto"):
    clouds = [torch.tensor(cloud, device=device) for cloud in scans(rng)]
    fields = FIELDS[: clouds[0].shape[1]]
    model = CenterPoint(NETWORKS[network], len(fields))
    return Round(detector_of(model, device, precision, fields, runtime=runtime).detect, clouds)


def _plain_model(network, fields, device, precision):
    model = plain.PlainCenterPoint(NETWORKS[network], fields)
    model.to(device, memory_format=torch.channels_last)
    torch.backends.cudnn.benchmark, half = True, pick_dtype(precision, device) == torch.bfloat16
    return model, torch.autocast(device.type, torch.bfloat16, half)(model)


def _compile(model):
    from torch._inductor import config

    if not shutil.which("g++"):
        raise Unavailable("it needs g++")
    config.freezing = not model.training
    model.dense = torch.compile(model.dense)


def plain_training(compiled, network, rng, device, precision="auto"):
    clouds, labelled = zip(*workloads.samples(rng, network, 4), strict=True)
    clouds = [torch.tensor(cloud, device=device) for cloud in clouds]
    model, forward = _plain_model(network, clouds[0].shape[1], device, precision)
    if compiled:
        _compile(model)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)

    def step():
        optimiser.zero_grad()
        plain.loss(forward(clouds), labelled, NETWORKS[network]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimiser.step()

    return step


def plain_inference(compiled, network, scans, rng, device, precision="auto"):
    """The network alone, with no decoding."""
    clouds = [[torch.tensor(cloud, device=device)] for cloud in scans(rng)]
    model, forward = _plain_model(network, clouds[0][0].shape[1], device, precision)
    plain.fold_norms(model.eval())
    if compiled:
        _compile(model)
    return Round(torch.no_grad()(forward), clouds)
