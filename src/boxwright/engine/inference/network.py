"""Each detector's whole step on tensors alone: what replays on a GPU, and what is exported."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from boxwright.detectors.images import standardising, transform_colours
from boxwright.engine.graphs.graph import Step
from boxwright.detectors.centerpoint.batches import capacity_of
from boxwright.models.centerpoint.flip import FlipTest
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.layers import frozen
from boxwright.models.smoke.model import Smoke
from boxwright.models.sparsedrive.memory import Memory, Motion
from boxwright.models.sparsedrive.model import SparseDrive, Views

_FOUND = "boxes", "scores", "labels"


class Exported(NamedTuple):
    """A network that runs outside PyTorch. It takes and gives tensors on the CPU."""

    run: Step
    runtime: str  # what runs it and where, in words
    cameras: int = 0  # how many a multi-camera network takes


class LidarNetwork(nn.Module):
    inputs, outputs = ("points",), _FOUND

    def __init__(
        self,
        model: CenterPoint,
        fields: Sequence[str],
        dtype: torch.dtype,
        flip: FlipTest | None = None,
    ) -> None:
        super().__init__()
        self.model, self.dtype, self.flip = frozen(model, dtype), dtype, flip
        self.timed = fields[-1] == "age"

    def forward(self, points: Tensor, *capacity: Tensor) -> Sequence[Tensor]:
        """With `capacity_inputs`, a further last output says whether they sufficed."""
        if self.timed:
            # A raw scan has the beam's number there. The ages of merged sweeps are never all
            # whole numbers, unless they are all 0.
            ages = points[..., -1:]
            points = torch.cat([points[..., :-1], ages * (ages > ages.floor()).any()], -1)
        if not capacity:
            return tuple(self.model(points, self.dtype, None, self.flip))
        fits = points.new_empty((), dtype=torch.bool)
        return *self.model(points, self.dtype, capacity_of(capacity, fits), self.flip), fits


class _ImageNetwork(nn.Module):
    colour_matrix: Tensor

    def __init__(self, model: Smoke | SparseDrive, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.dtype = frozen(model, dtype), dtype
        self.register_buffer("colour_matrix", torch.tensor(standardising(), dtype=torch.float32))

    def standardised(self, images: Tensor) -> Tensor:
        return transform_colours(
            images.float(), self.colour_matrix.expand(*images.shape[:-3], 3, 4)
        )


class MonoNetwork(_ImageNetwork):
    inputs, outputs = ("image", "grid_from_cam"), _FOUND

    def forward(self, image: Tensor, grid_from_cam: Tensor) -> Sequence[Tensor]:
        return tuple(self.model(self.standardised(image), grid_from_cam, self.dtype))


class MultiViewNetwork(_ImageNetwork):
    """Gives the detections, the same frame's tracks, and the next memory."""

    model: SparseDrive
    inputs = *Views._fields, *Motion._fields, *(f"memory_{name}" for name in Memory._fields)
    outputs = (
        *(f"{kind}{name}" for kind in ("", "track_") for name in (*_FOUND, "quality")),
        "track_ids",
        *(f"next_memory_{name}" for name in Memory._fields),
    )

    def forward(self, images: Tensor, matrices: Tensor, *past: Tensor) -> Sequence[Tensor]:
        views = Views(self.standardised(images), matrices)
        seen = self.model.look(views, Motion(*past[:2]), Memory(*past[2:]), self.dtype)
        (found, _, _), (tracks, ids, memory) = (self.model.report(*seen, k) for k in (False, True))
        return *found[:4], *tracks[:4], ids + 1, *memory
