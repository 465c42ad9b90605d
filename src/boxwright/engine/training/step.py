"""One training step, with the schedule and the optimiser kept on the device."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import groupby

import torch
from torch import Tensor, distributed
from torch.nn import functional

from boxwright.engine.distributed.world import ALONE, World
from boxwright.engine.graphs.replay import Replayed
from boxwright.engine.recipe import TrainConfig
from boxwright.engine.training.batches import unflattened
from boxwright.engine.training.objective import Objective, ParameterGroup
from boxwright.errors import require
from boxwright.models.layers import SyncNorms
from boxwright.models.sync import syncing

_BETA2 = {"one_cycle": 0.99, "cosine": 0.999, "drops": 0.999}
_EPS = 1e-8


def one_cycle(progress: Tensor, peak: float, warmup: float) -> tuple[Tensor, Tensor]:
    """The learning rate and Adam's first beta at `progress`, from 0 to 1: two half cosines.

    The rate rises from a tenth of its peak and falls to 1e-5 of it. Beta goes 0.95, 0.85, 0.95.
    """
    rising = progress < warmup
    phase = torch.where(
        rising, progress / max(warmup, 1e-9), (1 - progress) / max(1 - warmup, 1e-9)
    )
    height = (1 - torch.cos(math.pi * phase)) / 2
    floor = rising * (0.1 - 1e-5) + 1e-5
    return peak * (floor + (1 - floor) * height), 0.95 - 0.1 * height


def warm_cosine(steps: Tensor, total: int, peak: float, warmup: int) -> tuple[Tensor, Tensor]:
    """A half cosine down to 1e-3 of the peak, which the first steps rise to from a third of it."""
    height = (1 + torch.cos(math.pi * steps / total)) / 2
    rise = (1 / 3 + 2 / 3 * (steps / warmup)).clamp(max=1) if warmup else 1
    return peak * (1e-3 + (1 - 1e-3) * height) * rise, torch.full_like(height, 0.9)


def dropping(progress: Tensor, peak: float, drops: Sequence[float]) -> tuple[Tensor, Tensor]:
    """The peak rate, divided by ten at each of these shares of the run."""
    rate = torch.full_like(progress, peak)
    for share in drops:
        rate = torch.where(progress >= share, rate / 10, rate)
    return rate, torch.full_like(progress, 0.9)


class TrainStep:
    """Loss, gradients, clipping and AdamW, without ever waiting for the host.

    A step whose loss or gradient is not finite changes neither the weights nor the norms' running
    statistics; it is only counted. `torch.optim` cannot do all this inside a CUDA graph: only its
    fused AdamW can skip a step on the device, and that one takes beta as a constant, where the
    cycle changes it. The weights become views of one buffer, so the update is a dozen kernels.
    """

    def __init__(
        self, objective: Objective, config: TrainConfig, total_steps: int, world: World = ALONE
    ) -> None:
        self.world = world
        self._peak = config.peak_rate(world.size)
        self.objective, self.config, self.total_steps = objective, config, total_steps
        self.model = model = objective.model
        parameters = list(model.parameters())
        self._weights = _share_storage(parameters)
        self._rates = _rates(parameters, objective.parameter_groups(config).values())
        gradients = [torch.zeros_like(parameter) for parameter in parameters]
        self._gradient = _share_storage(gradients)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        self._running = _share_storage(
            [v for k, v in model.named_buffers() if ".running_" in k]
            or [self._weights.new_zeros(1)]
        )
        # The counts are of all steps, of those skipped, and of those skipped in a row just now.
        self.state = {name: torch.zeros_like(self._weights) for name in ("mean", "square")} | {
            name: self._weights.new_zeros((), dtype=torch.int64)
            for name in ("steps", "skipped", "streak")
        }
        self.state |= objective.state
        self.figure_names: list[str] = []

    def replayed(self, device: torch.device) -> Replayed:
        """With one graph at a time, since each holds a step's memory."""
        others = {k: v for k, v in self.model.named_buffers() if ".running_" not in k}
        changed = {"weights": self._weights, "running statistics": self._running} | self.state
        return Replayed(self, device, changed | others, self.objective.mode, 1, self.world.in_any)

    def whole_state(self) -> dict[str, Tensor]:
        """In the first process, `state` with the rows of all the processes."""
        own = {name: values.cpu() for name, values in self.objective.state.items()}
        parts = self.world.gather(own) or [own]
        return self.state | {name: torch.cat([part[name] for part in parts]) for name in own}

    def load(self, whole: Mapping[str, Tensor]) -> None:
        for name, values in whole.items():
            is_shared = name in self.objective.state
            self.state[name].copy_(
                values.chunk(self.world.size)[self.world.rank] if is_shared else values
            )

    def __call__(self, *batch: Tensor) -> Sequence[Tensor]:
        """Takes a `flattened` batch. Returns one vector, of the figures in `figure_names`."""
        running = self._running.clone()
        terms = self.differentiate(*batch)
        with torch.no_grad():
            loss = torch.stack(list(terms.values())).sum()
            norm = torch.linalg.vector_norm(self._gradient)
            finite = (loss + norm + self._running.sum()).isfinite()
            torch.where(finite, self._running, running, out=self._running)
            rate = self._update(norm, finite)
            figures = {"loss": loss, **terms, "gradient_norm": norm, "learning_rate": rate}
            self.figure_names = list(figures)
            return [torch.stack(list(figures.values()))]

    def differentiate(self, *batch: Tensor) -> dict[str, Tensor]:
        """Set the gradients, and return the losses: of all processes' frames as one batch, and
        averaged over the passes by their frames.
        """
        frames = len(batch[0])
        several = self.world.size > 1
        synced = ["counts"] if several else []
        if several and self.config.sync_norms:
            synced.append("moments")
        totals = []
        self._gradient.zero_()
        for rows in self.config.passes(frames):
            self.objective.rows = rows
            own = [tensor[rows] if tensor.numel() else tensor for tensor in batch]
            with syncing(*synced), SyncNorms() if "moments" in synced else nullcontext():
                terms = self.objective(unflattened(self.objective.batch_type, own))
            require(
                isinstance(terms, Mapping) and not any(term.ndim for term in terms.values()),
                "an objective must give a dictionary of scalars, such as {'heat': loss}",
            )
            losses = torch.stack(list(terms.values())) / (frames / (rows.stop - rows.start))
            losses.sum().backward()
            totals.append(losses.detach())
        losses = sum(totals[1:], totals[0])
        if several:
            for sums in self._gradient, losses, self._running.div_(self.world.size):
                distributed.all_reduce(sums)
        return dict(zip(terms, losses, strict=True))

    def _update(self, norm: Tensor, finite: Tensor) -> Tensor:
        config = self.config
        state = self.state
        applied = finite.float()
        steps, peak, beta2 = state["steps"], self._peak, _BETA2[config.schedule]
        if config.schedule == "one_cycle":
            rate, beta = one_cycle(steps / self.total_steps, peak, config.warmup)
        elif config.schedule == "drops":
            rate, beta = dropping(steps / self.total_steps, peak, config.drops)
        else:
            rate, beta = warm_cosine(steps, self.total_steps, peak, config.warmup_steps)
        state["steps"].add_(1)
        state["skipped"].add_(~finite)
        state["streak"].add_(1).mul_(~finite)
        updates = (state["steps"] - state["skipped"]).clamp(min=1)

        clip = (config.clip_norm / (norm + 1e-6)).clamp(max=1)
        gradient = self._gradient.mul_(clip * applied).nan_to_num_(0, 0, 0)
        mean = state["mean"].lerp_(gradient, (1 - beta) * applied)
        square = state["square"].lerp_(gradient.square(), (1 - beta2) * applied)
        spread = (square / (1 - beta2**updates)).sqrt_().add_(_EPS)
        for weights, decay in self.objective.own_decay():
            weights.mul_(1 - rate * applied * decay)
        for part, share in self._rates:
            step = rate * applied * share
            weights = self._weights[part].mul_(1 - step * config.weight_decay)
            weights.addcdiv_(mean[part] * (step / (1 - beta**updates)), spread[part], value=-1)
        return rate


def _rates(
    parameters: Sequence[Tensor], groups: Iterable[ParameterGroup]
) -> list[tuple[slice, float]]:
    """The stretches of the shared buffer that learn, each with its share of the rate."""
    shares = {id(parameter): group.rate for group in groups for parameter in group.parameters}

    def share_of(parameter: Tensor) -> float:
        return shares.get(id(parameter), 1.0) if parameter.requires_grad else 0.0

    stretches = []
    for share, alike in groupby(parameters, share_of):
        members = list(alike)
        end = members[-1].storage_offset() + members[-1].numel()
        if share:
            stretches.append((slice(members[0].storage_offset(), end), share))
    return stretches


def _share_storage(tensors: Sequence[Tensor]) -> Tensor:
    """Move the tensors into one flat buffer, each at an aligned offset, and return it."""
    pieces = [functional.pad(t.detach().ravel(), (0, -t.numel() % 16)) for t in tensors]
    flat = torch.cat(pieces)
    for tensor, piece in zip(tensors, flat.split([len(p) for p in pieces]), strict=True):
        tensor.data = piece[: tensor.numel()].view(tensor.shape)
    return flat
