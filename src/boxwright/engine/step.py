"""One training step, with the schedule and the optimiser kept on the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from boxwright.engine.recipe import TrainConfig
from boxwright.models.centerpoint.model import CenterPoint

_BETA2, _EPS = 0.99, 1e-8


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


class TrainStep:
    """Loss, gradients, clipping and AdamW, without ever waiting for the host.

    The model's weights become views of one buffer, so the update is a dozen kernels for any
    number of layers, and beta can follow the cycle inside a CUDA graph, which `torch.optim`'s
    cannot. A step whose loss or gradient is not finite changes neither the weights nor the norms'
    running statistics; it is only counted.
    """

    def __init__(
        self, model: CenterPoint, config: TrainConfig, total_steps: int, dtype: torch.dtype
    ) -> None:
        self.model, self.config, self.total_steps, self.dtype = model, config, total_steps, dtype
        parameters = list(model.parameters())
        self._weights = _share_storage(parameters)
        gradients = [torch.zeros_like(parameter) for parameter in parameters]
        self._gradient = _share_storage(gradients)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        self._running = _share_storage([v for k, v in model.named_buffers() if ".running_" in k])
        # The counts are of all steps, of those skipped, and of those skipped in a row just now.
        self.state = {name: torch.zeros_like(self._weights) for name in ("mean", "square")} | {
            name: self._weights.new_zeros((), dtype=torch.int64)
            for name in ("steps", "skipped", "streak")
        }
        self.figure_names: list[str] = []

    def __call__(self, points: Tensor, boxes: Tensor, labels: Tensor) -> Sequence[Tensor]:
        """Returns one vector, of the figures in `figure_names`."""
        running = self._running.clone()
        self._gradient.zero_()
        terms = self.model.losses(points, boxes, labels, self.dtype)
        loss = torch.stack(list(terms.values())).sum()
        loss.backward()
        with torch.no_grad():
            norm = torch.linalg.vector_norm(self._gradient)
            finite = (loss + norm + self._running.sum()).isfinite()
            torch.where(finite, self._running, running, out=self._running)
            rate = self._update(norm, finite)
            figures = {"loss": loss, **terms, "gradient_norm": norm, "learning_rate": rate}
            self.figure_names = list(figures)
            return [torch.stack(list(figures.values()))]

    def _update(self, norm: Tensor, finite: Tensor) -> Tensor:
        config, state, applied = self.config, self.state, finite.float()
        rate, beta = one_cycle(
            state["steps"] / self.total_steps, config.learning_rate, config.warmup
        )
        state["steps"].add_(1)
        state["skipped"].add_(~finite)
        state["streak"].add_(1).mul_(~finite)
        updates = (state["steps"] - state["skipped"]).clamp(min=1)

        clip = (config.clip_norm / (norm + 1e-6)).clamp(max=1)
        gradient = self._gradient.mul_(clip * applied).nan_to_num_(0, 0, 0)
        mean = state["mean"].lerp_(gradient, (1 - beta) * applied)
        square = state["square"].lerp_(gradient.square(), (1 - _BETA2) * applied)
        spread = (square / (1 - _BETA2**updates)).sqrt_().add_(_EPS)
        self._weights.mul_(1 - rate * applied * config.weight_decay)
        self._weights.addcdiv_(mean * (rate * applied / (1 - beta**updates)), spread, value=-1)
        return rate


def _share_storage(tensors: Sequence[Tensor]) -> Tensor:
    """Move the tensors into one flat buffer, each at an aligned offset, and return it."""
    pieces = [functional.pad(t.detach().ravel(), (0, -t.numel() % 16)) for t in tensors]
    flat = torch.cat(pieces)
    for tensor, piece in zip(tensors, flat.split([len(p) for p in pieces]), strict=True):
        tensor.data = piece[: tensor.numel()].view(tensor.shape)
    return flat
