"""What one frame hands to the next. It is an argument and a result, and never hidden state."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from boxwright.models.sparsedrive.anchors import moved, rows_of
from boxwright.models.sparsedrive.config import MemoryConfig

_USUAL_INTERVAL = 0.5  # seconds


class Motion(NamedTuple):
    """From the previous frame to this one."""

    now_from_then: Tensor  # (B, 4, 4)
    elapsed: Tensor  # (B,) seconds; NaN where this frame does not continue that one's scene


class Memory(NamedTuple):
    """The K queries that were most confident in the previous frame."""

    features: Tensor  # (B, K, C)
    anchors: Tensor  # (B, K, 11)
    confidence: Tensor  # (B, K)
    ids: Tensor  # (B, K)
    next_id: Tensor  # (B,)
    valid: Tensor  # (B,)

    @classmethod
    def blank(cls, frames: int, size: int, channels: int) -> "Memory":
        features, anchors, confidence = (
            torch.zeros(frames, size, *w) for w in ([channels], [11], [])
        )
        counts = torch.full((frames, size), -1), torch.zeros(frames, dtype=torch.int64)
        return cls(features, anchors, confidence, *counts, torch.zeros(frames, dtype=torch.bool))

    def recalled(self, motion: Motion, config: MemoryConfig) -> tuple["Memory", Tensor]:
        """The memory in this frame's coordinates, blank where it has lapsed, and the interval."""
        valid = self.valid & (motion.elapsed.abs() <= config.max_gap)
        anchors = either(valid, moved(self.anchors, *motion), 0)
        if config.swap_heading:
            anchors = torch.cat(
                [anchors[..., :6], anchors[..., 6:8].flip(-1), anchors[..., 8:]], -1
            )
        kept = either(valid, self.features, 0), anchors, either(valid, self.confidence, 0)
        interval = torch.where(valid & (motion.elapsed != 0), motion.elapsed, _USUAL_INTERVAL)
        return Memory(*kept, either(valid, self.ids, -1), self.next_id, valid), interval

    def merged(self, features: Tensor, anchors: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The remembered queries and then the best fresh ones; or, where blank, all the fresh."""
        best = logits.amax(-1).topk(logits.shape[1] - self.ids.shape[1]).indices
        first, second = (
            either(self.valid, torch.cat([old.to(new.dtype), rows_of(new, best)], 1), new)
            for old, new in ((self.features, features), (self.anchors, anchors))
        )
        return first, second

    @torch.no_grad()
    def updated(
        self, features: Tensor, anchors: Tensor, logits: Tensor, config: MemoryConfig
    ) -> tuple["Memory", Tensor]:
        """The memory for the next frame, from the last layer's queries, and those queries' ids."""
        fresh = 0, logits.shape[1] - self.ids.shape[1]
        ids = functional.pad(self.ids, fresh, value=-1)
        ids = torch.where(ids < 0, self.next_id[:, None] + (ids < 0).cumsum(1) - 1, ids)
        faded = functional.pad(config.decay * self.confidence, fresh)
        confidence, best = logits.amax(-1).sigmoid().maximum(faded).topk(self.ids.shape[1])
        kept = rows_of(features, best).float(), rows_of(anchors, best), confidence
        sound = sum(values.flatten(1).sum(1) for values in kept).isfinite()  # type: ignore[union-attr]
        return Memory(*kept, ids.gather(1, best), ids.amax(1) + 1, sound), ids


def either(chosen: Tensor, these: Tensor, others: Tensor | float) -> Tensor:
    """`these` for the frames where the (B,) `chosen` holds, and `others` for the rest."""
    return torch.where(chosen.view(-1, *[1] * (these.ndim - 1)), these, others)
