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
from boxwright.engine.detector import Detector
from boxwright.engine.networks import Exported, LidarNetwork
from boxwright.engine.point_batches import point_bucket, room_for
from boxwright.engine.recipe import Precision
from boxwright.errors import require
from boxwright.geometry import Array, Boxes
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.centerpoint.flip import FlipTest
from boxwright.models.centerpoint.model import CenterPoint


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
        self.intensity_scale = intensity_scale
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
        padded = points.to(self.device, torch.float32)
        if self.device.type == "cuda" or not len(points):  # only a graph needs a fixed size
            padding = 0, 0, 0, point_bucket(len(points)) - len(points)
            padded = functional.pad(padded, padding, value=torch.nan)
        if "intensity" in self.point_fields and (factor := self._gain(points, given)) != 1:
            padded = torch.cat([padded[:, :3], factor * padded[:, 3:4], padded[:, 4:]], 1)
        batch = self._flip.views(padded[None]) if self._flip else padded[None]
        room = room_for(batch, self.config) if batch.is_cuda else ()
        boxes, scores, labels = (tensor.cpu().numpy()[0] for tensor in self.run(batch, *room))
        velocities = boxes[:, 7:] if boxes.shape[1] > 7 else None
        order = np.argsort(-scores, kind="stable")
        return Boxes(boxes[:, :7], labels, self.classes, scores, velocities)[
            order[labels[order] >= 0]
        ]

    def detect_all(self, dataset: Dataset, tracks: bool = False) -> Iterator[Boxes]:
        read = self._read(dataset, self.data.points)  # a frame keeps the points that it has read
        return self._linked(((frame, self.detect(frame)) for frame, _ in read), tracks)

    def _gain(self, points: Tensor, frame: Frame | None) -> float:
        """What brings the intensities to the model's scale, judged by some points in range."""
        sample = points[:: len(points) // 512 + 1].float().cpu().numpy()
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
