"""From the last layer's queries to final boxes, in fixed shapes."""

from typing import NamedTuple

import torch
from torch import Tensor

from boxwright.models.sparsedrive.anchors import decode, rows_of
from boxwright.models.sparsedrive.config import DecodeConfig
from boxwright.ops.nms import suppress

_APART = 1000.0  # metres between classes in suppression, so that they never meet


class Ranked(NamedTuple):
    """By falling score. Label -1 marks a row that is not reported."""

    boxes: Tensor  # (B, K, 9)
    scores: Tensor  # (B, K) the class's probability times the centerness
    labels: Tensor  # (B, K)
    quality: Tensor  # (B, K, 2) centerness and yawness, from 0 to 1
    queries: Tensor  # (B, K)


def rank(
    logits: Tensor, anchors: Tensor, quality: Tensor, config: DecodeConfig, tracks: bool
) -> Ranked:
    """The most probable (query, class) pairs. For `tracks`, only each query's best class."""
    classes, every = logits.shape[2], logits.sigmoid()
    candidates = every.amax(2) if tracks else every.flatten(1)
    probability, places = candidates.topk(min(config.keep, candidates.shape[1]))
    queries = places if tracks else places // classes
    labels = every.argmax(2).gather(1, places) if tracks else places % classes
    scores = probability * quality[..., 0].gather(1, queries).sigmoid()
    scores, order = scores.sort(dim=1, descending=True, stable=True)
    probability, queries, labels = (x.gather(1, order) for x in (probability, queries, labels))

    boxes = decode(rows_of(anchors, queries))
    shown = (scores >= config.min_score) & (probability >= config.track_probability * tracks)
    if config.nms_iou < 1:
        apart = torch.cat([boxes[..., :1] + _APART * labels[..., None], boxes[..., 1:7]], -1)
        kept = suppress(
            apart, shown, scores.new_full((len(scores),), config.nms_iou), shown.shape[1]
        )
        shown = (kept[..., None] == torch.arange(shown.shape[1], device=kept.device)).any(1)
    labels = torch.where(shown, labels, -1)
    return Ranked(boxes, scores, labels, rows_of(quality, queries).sigmoid(), queries)
