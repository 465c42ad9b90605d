"""From the last layer's queries to final boxes, in fixed shapes."""

from typing import NamedTuple

import torch
from torch import Tensor

from boxwright.models.sparsedrive.anchors import decode, rows_of
from boxwright.models.sparsedrive.config import DecodeConfig
from boxwright.ops.nms import suppress

_APART = 1000.0  # metres between classes in suppression, so that they never meet
_LEAST_SIDE = 2.0  # metres: smaller boxes count as this long, since their centres are as uncertain


class Ranked(NamedTuple):
    """By falling score. Label -1 marks a row that is not reported."""

    boxes: Tensor  # (B, K, 9)
    scores: Tensor  # (B, K) the class's probability times the centerness
    labels: Tensor  # (B, K)
    quality: Tensor  # (B, K, 2) centerness and yawness, from 0 to 1
    queries: Tensor  # (B, K)
    classes: Tensor  # (B, K) the labels, of unreported rows too


def rank(
    logits: Tensor, anchors: Tensor, quality: Tensor, config: DecodeConfig, tracks: bool
) -> Ranked:
    """The most probable (query, class) pairs. For `tracks`, only each query's best class."""
    classes = logits.shape[2]
    every = logits.sigmoid()
    once = tracks or config.best_class
    candidates = every.amax(2) if once else every.flatten(1)
    probability, places = candidates.topk(min(config.keep, candidates.shape[1]))
    queries = places if once else places // classes
    labels = every.argmax(2).gather(1, places) if once else places % classes
    scores = probability * quality[..., 0].gather(1, queries).sigmoid()
    scores, order = scores.topk(scores.shape[1])
    probability, queries, labels = (x.gather(1, order) for x in (probability, queries, labels))

    boxes = decode(rows_of(anchors, queries))
    shown = (scores >= config.min_score) & (probability >= config.track_probability * tracks)
    if config.nms_iou < 1:
        apart = torch.cat([boxes[..., :1] + _APART * labels[..., None], boxes[..., 1:7]], -1)
        kept = suppress(
            apart, shown, scores.new_full((len(scores),), config.nms_iou), shown.shape[1]
        )
        shown = (kept[..., None] == torch.arange(shown.shape[1], device=kept.device)).any(1)
    quality = rows_of(quality, queries).sigmoid()
    return Ranked(boxes, scores, torch.where(shown, labels, -1), quality, queries, labels)


def inherit(found: Ranked, ids: Tensor, remembered: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' (B, K) ids and the memory's, once each reported box has swapped its id for the
    oldest among the unreported boxes of its class that stand on it.

    Without this, suppression would end a track whenever a newer query outscored its own.
    """
    rows = torch.arange(ids.shape[1], device=ids.device)
    shown = found.labels >= 0
    centres = found.boxes[..., :2]
    reach = found.boxes[..., 3:5].amax(-1)
    gaps = torch.linalg.vector_norm(centres[:, :, None] - centres[:, None], dim=-1)
    near = (gaps < reach[..., None].clamp(min=_LEAST_SIDE) / 2) & shown[..., None]
    near &= found.classes[..., None] == found.classes[:, None]
    owners = torch.where(shown, rows, torch.where(near, gaps, torch.inf).argmin(1))
    members = near & (owners[:, None] == rows[:, None])
    oldest = torch.where(members, ids[:, None], ids[..., None]).amin(2)

    def swapped(values: Tensor) -> Tensor:
        own, taken = (values[..., None] == side[:, None] for side in (ids, oldest))
        return values + ((own.long() - taken.long()) * (oldest - ids)[:, None]).sum(2)

    return swapped(ids), swapped(remembered)
