"""A trained model, ready to find boxes."""

from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from boxwright.data import Frame
from boxwright.engine.batches import point_bucket
from boxwright.engine.devices import pick_device, pick_dtype
from boxwright.engine.model_file import read_model
from boxwright.engine.recipe import Precision
from boxwright.engine.replay import replayed
from boxwright.errors import require
from boxwright.geometry import Boxes
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.layers import frozen


class Detector:
    """Holds its own frozen copy of a model. On a GPU, call it from one thread at a time."""

    def __init__(
        self,
        model: CenterPoint,
        point_fields: tuple[str, ...],
        device: str | torch.device | None = None,
        precision: Precision = "auto",
    ) -> None:
        self.classes, self.point_fields = model.config.classes, point_fields
        self.device = pick_device(device)
        dtype = pick_dtype(precision, self.device)
        self._run = replayed(
            partial(frozen(model, dtype).to(self.device), dtype=dtype), self.device
        )

    @torch.inference_mode()
    def detect(self, frame: Frame | Tensor | ArrayLike) -> Boxes:
        """A frame, or bare (N, len(point_fields)) points -> boxes in their frame, best first.

        Points that are not finite or lie outside the model's range are left out.
        """
        points = frame.points if isinstance(frame, Frame) else frame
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


def load(
    path: str | PathLike[str],
    device: str | torch.device | None = None,
    precision: Precision = "auto",
) -> Detector:
    """Open a model file, or the model of a finished run's folder. No pickled code is run."""
    file = Path(path).expanduser()
    header, model, _ = read_model(file / "model.safetensors" if file.is_dir() else file)
    return Detector(model, header.point_fields, device, precision)
