"""Pairing queries with labels, by Hungarian matching."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from boxwright import ops
from boxwright.models.sparsedrive.config import LossConfig

ALPHA = 0.25  # the focal loss's weight for positives; its exponent is 2
_EPS = 1e-12


class Matcher(nn.Module):
    """The cheapest one-to-one pairing under a focal class cost and a weighted L1 box cost.

    Predictions are `logits` (..., B, Q, classes) and `anchors` (..., B, Q, 10 or 11), where the
    leading axes, such as a decoder's layers, are optional. `labels` (B, M) are padded with -1, and
    `targets` (B, M, 10) are encoded boxes, NaN where unknown. `weights` (B, M, 10), or anything
    that broadcasts to it, are further factors for each object.
    """

    by_class: Tensor
    by_entry: Tensor

    def __init__(self, classes: Sequence[str], config: LossConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or LossConfig()
        by_class = [config.by_class.get(name, (1.0,) * 10) for name in classes]
        by_entry = config.match_weights
        self._used = max((k + 1 for k, weight in enumerate(by_entry) if weight), default=0)
        self.register_buffer("by_class", torch.tensor(by_class), persistent=False)
        self.register_buffer(
            "by_entry", config.box_weight * torch.tensor(by_entry), persistent=False
        )

    @torch.no_grad()
    def forward(
        self,
        logits: Tensor,
        anchors: Tensor,
        labels: Tensor,
        targets: Tensor,
        weights: Tensor | None = None,
    ) -> Tensor:
        """(..., B, M): the query of each label, or -1. A cost that is not finite is no pair."""
        factors = self.label_weights(labels, targets, weights)
        cost = self.class_cost(logits, labels) + self.box_cost(anchors, targets, factors)
        return cheapest(cost, labels)

    def label_weights(
        self, labels: Tensor, targets: Tensor, weights: Tensor | None = None
    ) -> Tensor:
        """(B, M, 10): the factors of each label's class and its own, and 0 where it is unknown."""
        factors = self.by_class[labels] if weights is None else self.by_class[labels] * weights
        return torch.where(targets.isfinite() & (labels >= 0)[..., None], factors, 0)

    def class_cost(self, logits: Tensor, labels: Tensor) -> Tensor:
        """(..., B, M, Q): the focal loss as a positive, less that as a negative."""
        p = logits.float().sigmoid().mT
        costs = (1 - ALPHA) * p.square() * (1 - p + _EPS).log()
        costs = self.config.class_weight * (costs - ALPHA * (1 - p).square() * (p + _EPS).log())
        rows = labels.clamp(min=0)[..., None].expand(*p.shape[:-2], -1, p.shape[-1])
        return costs.gather(-2, rows)

    def box_cost(self, anchors: Tensor, targets: Tensor, factors: Tensor) -> Tensor:
        """(..., B, M, Q). Entries that `match_weights` leaves out at the end are never read."""
        used = slice(self._used)
        predicted = anchors[..., used].float().mT[..., None, :, :].contiguous()
        gaps = (predicted - targets[..., used, None].nan_to_num(0, 0, 0)).abs_()
        return gaps.mul_((factors * self.by_entry)[..., used, None]).sum(-2)


def cheapest(cost: Tensor, labels: Tensor) -> Tensor:
    """(..., M, Q) costs -> (..., M): the query of each label that is not padding, or -1."""
    cost = torch.where((labels >= 0)[..., None], cost, torch.nan)
    return ops.assign(cost.flatten(0, -3).mT).view(cost.shape[:-1])
