"""A trained model, ready to find boxes."""

from collections.abc import Iterator
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from boxwright.data import Dataset, Frame
from boxwright.data.selection import DataConfig
from boxwright.engine.batches import point_bucket
from boxwright.engine.devices import pick_device, pick_dtype
from boxwright.engine.model_file import read_model
from boxwright.engine.recipe import Precision
from boxwright.engine.replay import replayed
from boxwright.errors import require
from boxwright.files import read_ahead
from boxwright.geometry import Array, Boxes
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.layers import frozen

_READERS = 8  # threads, to keep up with a GPU


class Detector:
    """Holds its own frozen copy of a model. On a GPU, call it from one thread at a time."""

    def __init__(
        self,
        model: CenterPoint,
        point_fields: tuple[str, ...],
        device: str | torch.device | None = None,
        precision: Precision = "auto",
        data: DataConfig | None = None,
    ) -> None:
        self.data = data or DataConfig()
        self.classes, self.point_fields = model.config.classes, point_fields
        self.device = pick_device(device)
        dtype = pick_dtype(precision, self.device)
        network = partial(frozen(model, dtype).to(self.device), dtype=dtype)
        timed = point_fields[-1] == "age"
        self._run = replayed(lambda x: network(_without_rings(x) if timed else x), self.device)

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

    def detect_all(self, dataset: Dataset) -> Iterator[Boxes]:
        """The boxes of each frame in turn. The next few frames are read meanwhile."""

        def read(index: int) -> Array:
            return self.data.points(dataset[index])

        clouds = read_ahead(
            read, range(len(dataset)), _READERS if self.device.type == "cuda" else 1
        )
        return map(self.detect, clouds)


def _without_rings(points: Tensor) -> Tensor:
    """A raw scan's last column is the beam's number, where the model expects the point's age.

    The ages of merged sweeps are never all whole numbers, unless they are all 0.
    """
    ages = points[..., -1:]
    return torch.cat([points[..., :-1], ages * (ages.frac() > 0).any()], -1)


def load(
    path: str | PathLike[str],
    device: str | torch.device | None = None,
    precision: Precision = "auto",
) -> Detector:
    """Open a model file, or the model of a finished run's folder. No pickled code is run."""
    file = Path(path).expanduser()
    header, model, _ = read_model(file / "model.safetensors" if file.is_dir() else file)
    return Detector(model, header.point_fields, device, precision, header.recipe.data)
