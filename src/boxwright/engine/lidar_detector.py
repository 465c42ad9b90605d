"""A trained LiDAR model, ready to find boxes."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from boxwright.data import Dataset, Frame
from boxwright.data.selection import DataConfig
from boxwright.engine.detector import Detector
from boxwright.engine.networks import Exported, LidarNetwork
from boxwright.engine.point_batches import point_bucket, room_for
from boxwright.engine.recipe import Precision
from boxwright.errors import require
from boxwright.geometry import Boxes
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
    ) -> None:
        super().__init__(config.classes, device, precision)
        self.config, self.data, self.point_fields = config, data or DataConfig(), point_fields
        self._flip = FlipTest(model.coder) if flip and isinstance(model, CenterPoint) else None
        timed = point_fields[-1] == "age"
        self._use(model, lambda own: LidarNetwork(own, timed, self.dtype, self._flip))

    @torch.inference_mode()
    def detect(self, frame: Frame | Tensor | ArrayLike) -> Boxes:
        """A frame, or bare (N, len(point_fields)) points -> boxes in their frame, best first.

        A frame's sweeps are merged as they were in training. Points that are not finite or lie
        outside the model's range are left out.
        """
        points = self.data.points(frame) if isinstance(frame, Frame) else frame
        if not isinstance(points, Tensor):
            points = torch.from_numpy(np.array(points, np.float32))
        require(
            points.ndim == 2 and points.shape[1] == len(self.point_fields),
            f"the model takes points of shape (N, {len(self.point_fields)}), with the fields "
            f"{', '.join(self.point_fields)}; these have shape {tuple(points.shape)}",
        )
        padding = 0, 0, 0, point_bucket(len(points)) - len(points)
        padded = functional.pad(points.to(self.device, torch.float32), padding, value=torch.nan)
        batch = self._flip.views(padded[None]) if self._flip else padded[None]
        room = room_for(batch, self.config) if batch.is_cuda else ()
        boxes, scores, labels = (tensor.cpu().numpy()[0] for tensor in self.run(batch, *room))
        velocities = boxes[:, 7:] if boxes.shape[1] > 7 else None
        order = np.argsort(-scores, kind="stable")
        return Boxes(boxes[:, :7], labels, self.classes, scores, velocities)[
            order[labels[order] >= 0]
        ]

    def detect_all(self, dataset: Dataset, tracks: bool = False) -> Iterator[Boxes]:
        clouds = self._read(dataset, self.data.points)
        return self._linked(((frame, self.detect(points)) for frame, points in clouds), tracks)

    def check(self, dataset: Dataset, index: int) -> None:
        dataset.check_scans(index, self.data.sweeps)
