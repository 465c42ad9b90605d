"""A trained LiDAR model, ready to find boxes."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from boxwright import limits
from boxwright.data import Dataset, Frame
from boxwright.data.intensity import intensity_factor
from boxwright.data.selection import DataConfig
from boxwright.engine import devices
from boxwright.engine.detector import Detector
from boxwright.engine.networks import Exported, LidarNetwork
from boxwright.engine.point_batches import capacity_inputs, point_bucket
from boxwright.engine.recipe import Precision
from boxwright.errors import require
from boxwright.geometry import Array, Boxes
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.centerpoint.flip import FlipTest
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.centerpoint.voxels import rows_needed

_SPARE_VOXELS = 1.25  # times a scan's own, when the capacity grows


class LidarDetector(Detector):
    sensor = "lidar"

    def __init__(
        self,
        config: CenterPointConfig,
        model: CenterPoint | Exported,
        point_fields: tuple[str, ...],
        device: str | torch.device | None = None,
        precision: Precision = "auto",
        data: DataConfig | None = None,
        flip: bool = False,
        intensity_scale: float = 0.0,
    ) -> None:
        super().__init__(config.classes, device, precision)
        self.config, self.data, self.point_fields = config, data or DataConfig(), point_fields
        self._flip = FlipTest(model.coder) if flip and isinstance(model, CenterPoint) else None
        self.intensity_scale, self._last_gain = intensity_scale, 1.0
        self._voxel_rows = [0] * len(config.voxels.channels)  # enough for every scan so far
        timed = point_fields[-1] == "age"
        self._use(model, lambda own: LidarNetwork(own, timed, self.dtype, self._flip))

    @torch.inference_mode()
    def detect(self, frame: Frame | Tensor | ArrayLike) -> Boxes:
        """A frame, or bare (N, len(point_fields)) points -> boxes in their frame, best first.

        A frame's sweeps are merged as they were in training. Points that are not finite or lie
        outside the model's range are left out. Intensity is brought to the model's scale.
        """
        given = frame if isinstance(frame, Frame) else None
        points = self._fields_of(frame) if isinstance(frame, Frame) else frame
        if not isinstance(points, Tensor):
            points = torch.from_numpy(np.array(points, np.float32))
        require(
            points.ndim == 2 and points.shape[1] == len(self.point_fields),
            f"the model takes points of shape (N, {len(self.point_fields)}), with the fields "
            f"{', '.join(self.point_fields)}; these have shape {tuple(points.shape)}",
        )
        limits.require_within("the scan", len(points), limits.POINTS, "points")
        if points.is_cpu or not devices.is_gpu(self.device):
            points = points.cpu()
            boxes, scores, labels = self._found(points, self._gain(_sample(points), given))
        else:
            # Looking at the intensities first would wait for the GPU. They come with the results,
            # and if they need another gain than the last scan's, the step is repeated.
            points, guess = points.to(self.device), self._last_gain
            sample = _sample(points).to("cpu", non_blocking=True)
            boxes, scores, labels = self._found(points, guess)
            self._last_gain = self._gain(sample, given)
            if self._last_gain != guess:
                boxes, scores, labels = self._found(points, self._last_gain)
        velocities = boxes[:, 7:] if boxes.shape[1] > 7 else None
        order = np.argsort(-scores, kind="stable")
        return Boxes(boxes[:, :7], labels, self.classes, scores, velocities)[
            order[labels[order] >= 0]
        ]

    def detect_all(self, dataset: Dataset, tracks: bool = False) -> Iterator[Boxes]:
        read = self._read(dataset, self.data.points)  # a frame keeps the points that it has read
        return self._linked(((frame, self.detect(frame)) for frame, _ in read), tracks)

    def _found(self, points: Tensor, gain: float) -> list[Array]:
        """The network's boxes, scores and labels. Unless the voxels' capacity has to grow, the host
        waits for a GPU once.
        """
        points = points.to(self.device, torch.float32, non_blocking=True)
        fixed_shapes = devices.is_gpu(self.device)
        if fixed_shapes or not len(points):
            padding = 0, 0, 0, point_bucket(len(points)) - len(points)
            points = functional.pad(points, padding, value=torch.nan)
        if gain != 1:
            points = torch.cat([points[:, :3], gain * points[:, 3:4], points[:, 4:]], 1)
        batch = self._flip.views(points[None]) if self._flip else points[None]
        if not (fixed_shapes and self.config.voxels.height):
            return [values[0] for values in self._fetched(self._outputs(batch))]
        *found, fits = self._fetched(self._outputs(batch, *capacity_inputs(self._voxel_rows)))
        if not fits:
            needed = np.multiply(rows_needed(batch, self.config), _SPARE_VOXELS).astype(int)
            self._voxel_rows = np.maximum(self._voxel_rows, needed).tolist()
            *found, _ = self._fetched(self._outputs(batch, *capacity_inputs(self._voxel_rows)))
        return [values[0] for values in found]

    def _gain(self, points: Tensor, frame: Frame | None) -> float:
        """What brings the intensities to the model's scale, judged by those of these in range."""
        if "intensity" not in self.point_fields:
            return 1.0
        sample = points.numpy()
        low, high = np.reshape(self.config.point_range, (2, 3))
        values = sample[((sample[:, :3] >= low) & (sample[:, :3] < high)).all(1), 3]
        own, name = (frame.intensity_scale, f"frame {frame.id}") if frame else (None, "the scan")
        return intensity_factor(values, own, self.intensity_scale, name)

    def _fields_of(self, frame: Frame) -> Array:
        """The frame's points with the model's fields. A single scan has an age of 0."""
        points, fields = self.data.points(frame), frame.point_fields
        if fields in ((), self.point_fields):
            return points
        missing = [name for name in self.point_fields if name not in (*fields, "age")]
        require(
            not missing,
            f"frame {frame.id} has the point fields {', '.join(fields)}, but the model was "
            f"trained with {', '.join(missing)} too",
        )
        ages = np.zeros(len(points), np.float32)
        return np.column_stack(
            [points[:, fields.index(n)] if n in fields else ages for n in self.point_fields]
        )

    def check(self, dataset: Dataset, index: int) -> None:
        dataset.check_scans(index, self.data.sweeps)


def _sample(points: Tensor) -> Tensor:
    return points[:: len(points) // 512 + 1].float()
