"""From the head's outputs to final boxes, in fixed shapes."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from boxwright.models.box_losses import corrected_score
from boxwright.models.centerpoint.coder import Coder
from boxwright.models.centerpoint.config import DecodeConfig
from boxwright.models.detections import Detections
from boxwright.ops.nms import suppress


class Decoder(nn.Module):
    """Takes each group's best cells, decodes their boxes and suppresses within the group."""

    members: Tensor
    limits: Tensor
    bounds: Tensor

    def __init__(self, group_sizes: Sequence[int], coder: Coder, config: DecodeConfig) -> None:
        super().__init__()
        self.coder, self.config = coder, config
        # Each group's classes, with the last one repeated to fill the row.
        starts = accumulate(group_sizes, initial=0)
        members = [
            [start + min(k, size - 1) for k in range(max(group_sizes))]
            for start, size in zip(starts, group_sizes, strict=False)
        ]
        limits = config.nms_radii if config.nms == "circle" else [config.nms_iou] * len(members)
        self.register_buffer("members", torch.tensor(members), persistent=False)
        self.register_buffer("limits", torch.tensor(limits).float(), persistent=False)
        self.register_buffer("bounds", torch.tensor(config.centre_range), persistent=False)

    def forward(
        self, logits: Tensor, codes_at: Callable[[Tensor], Tensor], sparing: bool = False
    ) -> Detections:
        """`logits` are (B, classes, H, W); `codes_at` maps (B, groups, K) cells to their codes.

        `sparing` asks for the best cell again in place of any that scores too low to be kept.
        """
        config = self.config
        frames = len(logits)
        groups, size = self.members.shape
        maps = logits.flatten(2).index_select(1, self.members.ravel()).unflatten(1, (groups, size))
        best, cells = maps.amax(2).topk(min(config.candidates, maps.shape[3]))
        scores = best.float().sigmoid()
        confident = scores > config.min_score
        codes = codes_at(cells.where(confident, cells[..., :1]) if sparing else cells).float()
        if self.coder.iou:
            guesses = codes[..., self.coder.parts["iou"].start]
            scores, order = corrected_score(scores, guesses, config.iou_share).topk(cells.shape[2])
            cells, confident = cells.gather(2, order), confident.gather(2, order)
            codes = codes.gather(2, order[..., None].expand_as(codes))
        boxes = self.coder.decode(cells, codes)
        centres = boxes[..., :3]
        in_range = ((centres >= self.bounds[:3]) & (centres <= self.bounds[3:])).all(-1)
        kept = suppress(
            boxes.flatten(0, 1).contiguous(),
            (in_range & confident).flatten(0, 1).contiguous(),
            self.limits.repeat(frames),
            config.keep,
            circle=config.nms == "circle",
        ).unflatten(0, (frames, groups))

        rows = kept.clamp(min=0)
        member = maps.gather(3, cells.gather(2, rows)[:, :, None].expand(-1, -1, size, -1)).argmax(
            2
        )
        return Detections(
            boxes.gather(2, rows[..., None].expand(-1, -1, -1, boxes.shape[3])).flatten(1, 2),
            scores.gather(2, rows).flatten(1),
            torch.where(kept >= 0, self.members[:, :1] + member, -1).flatten(1),
        )
