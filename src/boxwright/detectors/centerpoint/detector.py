"""A trained LiDAR model, ready to find boxes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from boxwright import limits
from boxwright.data import Dataset, Frame
from boxwright.data.io.intensity import Intensities
from boxwright.data.io.scans import require_seconds
from boxwright.detectors.centerpoint.batches import capacity_inputs
from boxwright.detectors.centerpoint.network import LidarNetwork
from boxwright.engine import devices
from boxwright.engine.inference.detector import Detector, RunOptions
from boxwright.engine.inference.network import Exported, Network
from boxwright.engine.method import Method
from boxwright.engine.training.batches import point_bucket
from boxwright.errors import require
from boxwright.geometry import Array, Boxes
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.centerpoint.flip import FlipTest
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.lidar.choice import encoder_type
from boxwright.omissions import Reason, record

_SPARE_VOXELS = 1.25  # times a scan's own, when the capacity grows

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


class LidarDetector(Detector):
    can_flip = True

    def __init__(
        self,
        method: Method[CenterPointConfig, CenterPoint],
        model: CenterPoint | Exported,
        options: RunOptions,
    ) -> None:
        self._flip: FlipTest | None = None
        super().__init__(method, model, options)
        self.data = method.recipe.data
        self.intensity_scale = options.intensity_scale
        self._last_gain = 1.0
        self._output_names += ("fits",)
        self._rows_needed = partial(encoder_type(self.config).rows_needed, config=self.config)
        self._capacity: list[int] | None = None  # enough for every scan so far

    def _network(
        self, method: Method[Any, Any], model: CenterPoint, options: RunOptions
    ) -> Network:
        self._flip = FlipTest(model.coder) if options.flip else None
        return LidarNetwork(model, self.point_fields, self.dtype, self._flip)

    @torch.inference_mode()
    def detect(self, frame: Frame | Tensor | ArrayLike) -> Boxes:
        """A frame, or bare (N, len(point_fields)) points -> boxes in their frame, best first.

        A frame's sweeps are merged as they were in training. Points that are not finite or lie
        outside the model's range are left out. Intensity is brought to the model's scale.
        """
        frame = frame if isinstance(frame, Frame) else Frame("of bare points", frame)  # type: ignore[arg-type]
        points: Any = self._points(frame)
        if not isinstance(points, Tensor):
            require(points.dtype.kind in "fiu", f"frame {frame.id}: its points are not numbers")
            points = torch.from_numpy(np.array(points, np.float32))
        require(
            points.ndim == 2 and points.shape[1] == len(self.point_fields),
            f"the model takes points of shape (N, {len(self.point_fields)}), with the fields "
            f"{', '.join(self.point_fields)}; these have shape {tuple(points.shape)}",
        )
        limits.require_within("the scan", len(points), limits.POINTS, "points")
        if points.is_cpu or not devices.is_gpu(self.device):
            points = points.cpu()
            found = self._found(points, self._gain(_sample(points), frame))
        else:
            # Looking at the intensities first would wait for the GPU. They come with the results,
            # and if they need another gain than the last scan's, the step is repeated.
            points, guess = points.to(self.device), self._last_gain
            sample = _sample(points).to("cpu", non_blocking=True)
            found = self._found(points, guess)
            if self._gain(sample, frame) != guess:
                found = self._found(points, self._last_gain)
        return self._best_first(found)

    def detect_all(self, dataset: Dataset, tracks: bool = False) -> Iterator[Boxes]:
        read = self._read(dataset, self._points)  # a frame keeps the points that it has read
        return self._linked(((frame, self.detect(frame)) for frame, _ in read), tracks)

    def _points(self, frame: Frame) -> Array:
        return self.data.points(frame, self.point_fields)

    def _found(self, points: Tensor, gain: float) -> dict[str, Array]:
        """The network's boxes, scores and labels. Unless the voxels' capacity has to grow, the host
        waits for a GPU once.
        """
        points = points.to(self.device, torch.float32, non_blocking=True)
        fixed_shapes = devices.is_gpu(self.device)
        if fixed_shapes or not len(points):
            padding = 0, 0, 0, point_bucket(len(points)) - len(points)
            points = functional.pad(points, padding, value=torch.nan)
        if gain != 1:
            points = points.clone()
            points[:, self.point_fields.index("intensity")] *= gain
        batch = self._flip.views(points[None]) if self._flip else points[None]
        if not fixed_shapes:
            return self._fetched(self._outputs(batch))
        if self._capacity is None:
            self._capacity = self._with_spare(batch)
        found = self._fetched(self._outputs(batch, *capacity_inputs(self._capacity)))
        if not found.get("fits", True):
            self._capacity = np.maximum(self._capacity, self._with_spare(batch)).tolist()
            found = self._fetched(self._outputs(batch, *capacity_inputs(self._capacity)))
        return found

    def _with_spare(self, batch: Tensor) -> list[int]:
        return [int(_SPARE_VOXELS * rows) for rows in self._rows_needed(batch)]

    def _gain(self, sample: Tensor, frame: Frame) -> float:
        """Looks at a sample of the points, and returns what brings them to the model's scale.

        A declared scale wins, and then the whole dataset's. Bare scans are a stream, whose gain
        stands until one of them tells otherwise.
        """
        points, name, wanted = sample.numpy(), f"frame {frame.id}", self.intensity_scale
        inside, placed = self.config.holds(points), np.isfinite(points[:, :3]).all(axis=1).sum()
        record(_OUT_OF_RANGE, name, placed - inside.sum(), placed, [self.config.range_text])
        if self.point_fields[-1] == "age" and (points[inside, -1] % 1).any():
            require_seconds(points[inside, -1], name)  # whole numbers are rings, and count as 0
        if "intensity" not in self.point_fields or not wanted:
            return 1.0
        if frame.intensity_scale:
            self._last_gain = wanted / frame.intensity_scale
        elif frame.intensities and not frame.is_edited:
            record(_NO_INTENSITY, name, frame.intensities.constant, 1)
            self._last_gain = frame.intensities.gain(wanted, name)
        elif (
            seen := Intensities.of(points[inside, self.point_fields.index("intensity")])
        ).are_telling:
            self._last_gain = seen.gain(wanted, name)
        return self._last_gain

    def check(self, dataset: Dataset, index: int) -> None:
        dataset.check_scans(index, self.data.sweeps)


def _sample(points: Tensor) -> Tensor:
    return points[:: len(points) // 512 + 1].float()
