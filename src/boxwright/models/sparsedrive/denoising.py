"""Extra queries in training that start from noisy labels, and learn to put them right."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.sparsedrive.anchors import moved, rows_of
from boxwright.models.sparsedrive.config import DenoisingConfig
from boxwright.models.sparsedrive.loss import SetLoss, background_loss, correction
from boxwright.models.sparsedrive.matcher import cheapest
from boxwright.models.sparsedrive.memory import Motion, either
from boxwright.models.sync import global_sum


class Noisy(NamedTuple):
    """Groups of 2S queries for S labels, end to end: the near anchors, then the far ones."""

    features: Tensor  # (B, N, C)
    anchors: Tensor  # (B, N, 11)
    objects: Tensor  # (B, N) the identity of each query's object, or -1 for background
    real: Tensor  # (B, N) False for padding

    @classmethod
    def blank(cls, frames: int, config: DenoisingConfig, channels: int) -> "Noisy":
        """The temporal groups before the first frame."""
        shape = frames, 2 * config.labels * min(config.temporal_groups, config.groups)
        floats = torch.zeros(*shape, channels), torch.zeros(*shape, 11)
        return cls(*floats, torch.full(shape, -1), torch.zeros(shape, dtype=torch.bool))


class Denoiser(nn.Module):
    """`labels` (B, M) are padded at the end with -1. `objects` (B, M) are their identities."""

    noise: Tensor

    def __init__(self, config: DenoisingConfig, channels: int, criterion: SetLoss) -> None:
        super().__init__()
        self.config, self.channels, self.criterion = config, channels, criterion
        self.register_buffer("noise", torch.tensor(config.noise), persistent=False)

    @torch.no_grad()
    def draw(self, labels: Tensor, targets: Tensor, objects: Tensor) -> Noisy:
        """Fresh groups from each frame's first labels. Each pairs one query with each label."""
        groups, slots = self.config.groups, self.config.labels
        spare = max(slots - labels.shape[1], 0)
        labels, objects = (
            functional.pad(x, (0, spare), value=-1)[:, :slots] for x in (labels, objects)
        )
        targets = functional.pad(targets, (0, 0, 0, spare))[:, None, :slots]
        known = targets.isfinite()
        targets = targets.nan_to_num(0, 0, 0)
        near, far = 2 * torch.rand(2, len(labels), groups, slots, 10, device=labels.device) - 1
        anchors = torch.cat(
            [targets + near * self.noise, targets + (far + far.sign()) * self.noise], 2
        )

        real = (labels >= 0).repeat(1, 2)[:, None].expand(-1, groups, -1)
        cost = self.criterion.matcher.box_cost(anchors, targets, known)
        queries = cheapest(torch.where(real[:, :, None], cost, torch.nan), labels[:, None])
        owned = queries[..., None] == torch.arange(2 * slots, device=labels.device)
        objects = torch.where(owned, objects[:, None, :, None], -1).amax(2).flatten(1)
        features = anchors.new_zeros(*objects.shape, self.channels)
        return Noisy(
            features, functional.pad(anchors.flatten(1, 2), (0, 1)), objects, real.flatten(1)
        )

    def recalled(self, old: Noisy, motion: Motion, valid: Tensor) -> Noisy:
        """The previous frame's groups in this frame's coordinates."""
        anchors = either(valid, moved(old.anchors, *motion), 0)
        return old._replace(features=either(valid, old.features, 0), anchors=anchors)

    @torch.no_grad()
    def kept(self, noisy: Noisy) -> Noisy:
        """Some groups, chosen at random, for the next frame."""
        size, device = 2 * self.config.labels, noisy.real.device
        groups = torch.rand(self.config.groups, device=device).argsort()
        rows = groups[: self.config.temporal_groups, None] * size + torch.arange(
            size, device=device
        )
        features, *others = (values.index_select(1, rows.ravel()) for values in noisy)
        return Noisy(features.float(), *others)

    def losses(
        self,
        logits: Tensor,
        anchors: Tensor,
        noisy: Noisy,
        labels: Tensor,
        targets: Tensor,
        objects: Tensor,
    ) -> Tensor:
        """(2,): class and box losses of (layers, B, N, ...) results, divided by the real queries.

        A query whose object has no label in this frame is background.
        """
        same = (noisy.objects[..., None] == objects[:, None]) & (labels >= 0)[:, None]
        paired = same.any(-1) & noisy.real
        rows = same.int().argmax(-1)
        labels = labels.gather(1, rows)
        targets = rows_of(targets, rows)
        focal = torch.where(noisy.real, background_loss(logits), 0)
        focal = focal + correction(logits, labels, paired.expand(focal.shape))
        errors = (anchors[..., :10] - targets.nan_to_num(0, 0, 0)).abs() * self.criterion.by_entry
        box = torch.where(paired[..., None] & targets.isfinite(), errors, 0)
        sums = torch.stack([self.criterion.config.class_weight * focal.sum(), box.sum()])
        return self.config.weight * sums / global_sum(noisy.real.sum()).clamp(min=1)


def with_remembered(fresh: Noisy, old: Noisy, valid: Tensor) -> Noisy:
    """`fresh` with its first groups replaced, in the frames whose memory is valid."""
    joined = (
        torch.cat([a.to(b.dtype), b[:, a.shape[1] :]], 1) for a, b in zip(old, fresh, strict=True)
    )
    return Noisy(*(either(valid, a, b) for a, b in zip(joined, fresh, strict=True)))


def visibility(queries: int, real: Tensor, group_size: int) -> Tensor:
    """(B, T, T): who attends to whom, for `queries` ordinary queries followed by the noisy ones."""
    places = torch.arange(queries + real.shape[1], device=real.device)
    groups = ((places - queries) // group_size).clamp(min=-1)
    readable = functional.pad(real, (queries, 0), value=True)[:, None]
    return (groups[:, None] == groups) & (readable | (places[:, None] == places))
