"""The losses of a set of queries against a set of labels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.sparsedrive.anchors import CENTRE, HEADING, rows_of
from boxwright.models.sparsedrive.config import LossConfig
from boxwright.models.sparsedrive.matcher import ALPHA, Matcher
from boxwright.models.sync import global_sum


class SetLoss(nn.Module):
    """Matches, and returns named, weighted scalars to be summed. No input is changed.

    The arguments are those of `Matcher`, and `quality` (..., B, Q, 2): the logits of centerness
    and yawness, or None for a model without them. Each layer is matched afresh and divided by its
    own number of pairs, and the layers are added.
    """

    by_entry: Tensor
    reversible: Tensor

    def __init__(self, classes: Sequence[str], config: LossConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or LossConfig()
        self.matcher = Matcher(classes, config)
        by_entry = config.box_weight * torch.tensor(config.box_weights)
        self.register_buffer("by_entry", by_entry, persistent=False)
        reversible = torch.tensor([name in config.no_front for name in classes])
        self.register_buffer("reversible", reversible, persistent=False)

    def forward(
        self,
        logits: Tensor,
        anchors: Tensor,
        quality: Tensor | None,
        labels: Tensor,
        targets: Tensor,
        weights: Tensor | None = None,
    ) -> dict[str, Tensor]:
        config = self.config
        logits = logits.float()
        queries = self.matcher(logits, anchors, labels, targets, weights)
        paired = queries >= 0
        rows = queries.clamp(min=0)
        count = global_sum(paired.sum((-2, -1))).clamp(min=1)
        own = rows_of(logits, rows)
        predicted = rows_of(anchors, rows)[..., :10].float()
        focal = background_loss(logits).sum((-2, -1)) + correction(own, labels, paired).sum(
            (-2, -1)
        )
        terms = {"class": (config.class_weight * focal / count).sum()}

        # A query whose best class is still improbable is not yet asked for a box.
        taught = paired & (own.amax(-1).sigmoid() > config.min_probability)
        factors = self.matcher.label_weights(labels, targets, weights)
        targets = self.facing(predicted, labels, targets.nan_to_num(0, 0, 0))
        each = {"box": ((predicted - targets).abs() * factors * self.by_entry).sum(-1)}
        if quality is not None:
            centred, facing = rows_of(quality, rows).float().unbind(-1)
            each["centerness"] = self._centerness(centred, predicted, targets)
            agrees = (predicted[..., HEADING] * targets[..., HEADING]).sum(-1) > 0
            each["yawness"] = _focal(torch.where(agrees, facing, -facing))
        for name, losses in each.items():
            terms[name] = (torch.where(taught, losses, 0).sum((-2, -1)) / count).sum()
        return terms

    def facing(self, predicted: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        """The targets, with those of classes that have no front reversed to face the prediction."""
        heading = targets[..., HEADING]
        reverse = ((predicted[..., HEADING] * heading).sum(-1) < 0) & self.reversible[labels]
        targets = targets.expand_as(predicted)
        heading = torch.where(reverse[..., None], -heading, heading)
        return torch.cat([targets[..., :6], heading, targets[..., 8:]], -1)

    def _centerness(self, logits: Tensor, predicted: Tensor, targets: Tensor) -> Tensor:
        wanted = (-torch.linalg.vector_norm((predicted - targets)[..., CENTRE], dim=-1)).exp()
        wanted = wanted.detach() if self.config.detach_centerness else wanted
        return functional.softplus(logits) - logits * wanted


def _focal(logits: Tensor) -> Tensor:
    """-(1 - p)² ln p, for the logit of being right."""
    return (-logits).sigmoid().square() * functional.softplus(-logits)


def background_loss(logits: Tensor) -> Tensor:
    """(..., classes) -> (...): the focal loss of a query that has no label."""
    return (1 - ALPHA) * _focal(-logits).sum(-1)


def correction(logits: Tensor, labels: Tensor, paired: Tensor) -> Tensor:
    """What a query's focal loss gains over `background_loss` by being paired with its label."""
    own = logits.gather(-1, labels.clamp(min=0).expand(paired.shape)[..., None])[..., 0]
    return torch.where(paired, ALPHA * _focal(own) - (1 - ALPHA) * _focal(-own), 0)
