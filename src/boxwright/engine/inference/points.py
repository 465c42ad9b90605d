"""A frame's points as a model was trained on them: its fields, sweeps and intensity scale."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from boxwright import limits
from boxwright.data import Frame
from boxwright.data.io.intensity import Intensities
from boxwright.data.io.scans import require_seconds
from boxwright.engine.recipe import Recipe
from boxwright.errors import require
from boxwright.geometry import Array
from boxwright.omissions import Reason, record

_OUT_OF_RANGE = Reason(
    "out-of-range",
    "points lie outside the model's range, where nothing is found",
    "Scans must be in metres, with the axes and the sensor's height that it was trained with.",
    notable=0.6,
    fatal=0.99,
    as_share=True,
)
_NO_INTENSITY = Reason(
    "no-intensity",
    "scans have only one value for the intensity that the model was trained with",
    'It will find less. Train one with data.point_fields = ["x", "y", "z"].',
)


class PointReader:
    def __init__(
        self, recipe: Recipe[Any], point_fields: tuple[str, ...], intensity_scale: float
    ) -> None:
        self.config = recipe.model
        self.data = recipe.data
        self.point_fields = point_fields
        self.intensity_scale = intensity_scale
        self.last_gain = 1.0

    def read(self, frame: Frame) -> Array:
        return self.data.points(frame, self.point_fields)

    def checked(self, frame: Frame) -> Tensor:
        """(N, F), on their own device and in their own scale."""
        points: Any = self.read(frame)
        if not isinstance(points, Tensor):
            require(points.dtype.kind in "fiu", f"frame {frame.id}: its points are not numbers")
            points = torch.from_numpy(np.array(points, np.float32))
        require(
            points.ndim == 2 and points.shape[1] == len(self.point_fields),
            f"the model takes points of shape (N, {len(self.point_fields)}), with the fields "
            f"{', '.join(self.point_fields)}; these have shape {tuple(points.shape)}",
        )
        limits.require_within("the scan", len(points), limits.POINTS, "points")
        return points

    def scaled(self, points: Tensor, gain: float) -> Tensor:
        if gain != 1:
            points = points.to(torch.float32, copy=True)
            points[:, self.point_fields.index("intensity")] *= gain
        return points

    def gain(self, sample: Tensor, frame: Frame) -> float:
        """Looks at a sample of the points, and returns what brings them to the model's scale.

        A declared scale wins, and then the whole dataset's. Bare scans are a stream, whose gain
        stands until one of them tells otherwise.
        """
        points = sample.numpy()
        name = f"frame {frame.id}"
        wanted = self.intensity_scale
        inside = self.config.holds(points)
        placed = np.isfinite(points[:, :3]).all(axis=1).sum()
        record(_OUT_OF_RANGE, name, placed - inside.sum(), placed, [self.config.range_text])
        if self.point_fields[-1] == "age" and (points[inside, -1] % 1).any():
            require_seconds(points[inside, -1], name)  # whole numbers are rings, and count as 0
        if "intensity" not in self.point_fields or not wanted:
            return 1.0
        if frame.intensity_scale:
            self.last_gain = wanted / frame.intensity_scale
        elif frame.intensities and not frame.is_edited:
            record(_NO_INTENSITY, name, frame.intensities.constant, 1)
            self.last_gain = frame.intensities.gain(wanted, name)
        elif (
            seen := Intensities.of(points[inside, self.point_fields.index("intensity")])
        ).are_telling:
            self.last_gain = seen.gain(wanted, name)
        return self.last_gain


def sample_of(points: Tensor) -> Tensor:
    return points[:: len(points) // 512 + 1].float()
