"""A trained LiDAR model, ready to find boxes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from boxwright.data import Dataset, Frame
from boxwright.detectors.centerpoint.batches import capacity_inputs
from boxwright.detectors.centerpoint.network import LidarNetwork
from boxwright.engine import devices
from boxwright.engine.inference.detector import Detector, RunOptions
from boxwright.engine.inference.levelling import Mount, Move, levelled, restored
from boxwright.engine.inference.network import Exported, Network
from boxwright.engine.inference.points import sample_of
from boxwright.engine.method import Method
from boxwright.engine.training.batches import point_bucket
from boxwright.geometry import Array, Boxes
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.centerpoint.flip import FlipTest
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.lidar.choice import encoder_type

_SPARE_VOXELS = 1.25  # times a scan's own, when the capacity grows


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
        outside the model's range are left out. Intensity is brought to the model's scale, and
        the ground to where the model's was.
        """
        frame = self._as_frame(frame)
        points = self._points.checked(frame)
        return self._boxes(frame, points, self._levelling.follow(points))

    @torch.inference_mode()
    def _detect_mounted(self, frame: Frame, mount: Mount | None) -> Boxes:
        points = self._points.checked(frame)
        return self._boxes(frame, points, self._levelling.surveyed(mount, points, frame.id))

    def _boxes(self, frame: Frame, points: Tensor, move: Move) -> Boxes:
        points = levelled(points, move)
        if points.is_cpu or not devices.is_gpu(self.device):
            points = points.cpu()
            found = self._found(points, self._points.gain(sample_of(points), frame))
        else:
            # Looking at the intensities first would wait for the GPU. They come with the results,
            # and if they need another gain than the last scan's, the step is repeated.
            points = points.to(self.device)
            guess = self._points.last_gain
            sample = sample_of(points).to("cpu", non_blocking=True)
            found = self._found(points, guess)
            if self._points.gain(sample, frame) != guess:
                found = self._found(points, self._points.last_gain)
        return restored(self._best_first(frame, found), move)

    def detect_all(self, dataset: Dataset, tracks: bool = False) -> Iterator[Boxes]:
        mount = self.survey(dataset)
        read = self._read(dataset, self._points.read)  # a frame keeps the points that it has read
        return self._linked(
            ((frame, self._detect_mounted(frame, mount)) for frame, _ in read), tracks
        )

    def _found(self, points: Tensor, gain: float) -> dict[str, Array]:
        """The network's boxes, scores and labels. Unless the voxels' capacity has to grow, the host
        waits for a GPU once.
        """
        points = points.to(self.device, torch.float32, non_blocking=True)
        fixed_shapes = devices.is_gpu(self.device)
        if fixed_shapes or not len(points):
            padding = 0, 0, 0, point_bucket(len(points)) - len(points)
            points = functional.pad(points, padding, value=torch.nan)
        points = self._points.scaled(points, gain)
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
