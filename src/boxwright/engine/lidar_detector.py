"""A trained LiDAR model, ready to find boxes."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from boxwright.data import Dataset, Frame
from boxwright.data.selection import DataConfig
from boxwright.engine.detector import Detector
from boxwright.engine.point_batches import point_bucket, room_for
from boxwright.engine.recipe import Precision
from boxwright.engine.replay import replayed
from boxwright.errors import require
from boxwright.geometry import Boxes
from boxwright.models.centerpoint.flip import FlipTest
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.detections import Detections
from boxwright.models.layers import frozen


class LidarDetector(Detector):
    sensor = "lidar"

    def __init__(
        self,
        model: CenterPoint,
        point_fields: tuple[str, ...],
        device: str | torch.device | None = None,
        precision: Precision = "auto",
        data: DataConfig | None = None,
        flip: bool = False,
    ) -> None:
        super().__init__(model.config.classes, device, precision)
        self.data, self.point_fields = data or DataConfig(), point_fields
        self._network = frozen(model, self.dtype).to(self.device)
        self._flip = FlipTest(model.coder) if flip else None
        self._step = replayed(self._find, self.device)

    def _find(self, points: Tensor, *room: Tensor) -> Detections:
        points = _without_rings(points) if self.point_fields[-1] == "age" else points
        return self._network(points, self.dtype, len(room[0]) if room else None, self._flip)

    def _run(self, points: Tensor) -> Sequence[Tensor]:
        points = self._flip.views(points) if self._flip else points
        room = room_for(points, self._network.config) if points.is_cuda else ()
        return self._step(points, *room)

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
        boxes, scores, labels = (tensor.cpu().numpy()[0] for tensor in self._run(padded[None]))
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


def _without_rings(points: Tensor) -> Tensor:
    """A raw scan's last column is the beam's number, where the model expects the point's age.

    The ages of merged sweeps are never all whole numbers, unless they are all 0.
    """
    ages = points[..., -1:]
    return torch.cat([points[..., :-1], ages * (ages.frac() > 0).any()], -1)
