"""A trained monocular model, ready to find boxes."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from boxwright.data import Dataset, Frame
from boxwright.data.images import require_image
from boxwright.engine.camera_inputs import standardising, tinted
from boxwright.engine.detector import Detector
from boxwright.engine.mono_inputs import camera_of, in_cells, view_from_image, viewed
from boxwright.engine.recipe import Precision
from boxwright.engine.replay import replayed
from boxwright.errors import require
from boxwright.geometry import Array, Boxes
from boxwright.models.layers import frozen
from boxwright.models.smoke.model import Smoke


class MonoDetector(Detector):
    sensor = "camera"

    def __init__(
        self, model: Smoke, device: str | torch.device | None = None, precision: Precision = "auto"
    ) -> None:
        super().__init__(model.config.classes, device, precision)
        self.config, self._model = model.config, frozen(model, self.dtype).to(self.device)
        self._tint = torch.tensor(standardising()[None], dtype=torch.float32, device=self.device)
        self._run = replayed(self.network, self.device)

    def detect(self, frame: Frame) -> Boxes:
        require(isinstance(frame, Frame), "a camera model takes a Frame with a camera, not points")
        return self._boxes(frame, self._inputs(frame))

    def detect_all(self, dataset: Dataset, tracks: bool = False) -> Iterator[Boxes]:
        found = ((frame, self._boxes(frame, x)) for frame, x in self._read(dataset, self._inputs))
        return self._linked(found, tracks)

    def check(self, dataset: Dataset, index: int) -> None:
        require_image(*camera_of(dataset[index], self.config))

    def network(self, images: Tensor, grid_from_cam: Tensor) -> Sequence[Tensor]:
        """One frame's bytes and projection -> rows of a camera box, its score and its label."""
        boxes, scores, labels = self._model(tinted(images, self._tint), grid_from_cam, self.dtype)
        return [torch.cat([boxes, scores[..., None], labels[..., None]], -1)[0]]

    def _inputs(self, frame: Frame) -> tuple[Array, Array]:
        camera, label = camera_of(frame, self.config)
        image, projection = viewed(camera, label, view_from_image(camera, self.config), self.config)
        return image, in_cells(projection, self.config)

    @torch.inference_mode()
    def _boxes(self, frame: Frame, inputs: tuple[Array, Array]) -> Boxes:
        rows = self._run(*(torch.from_numpy(values[None]) for values in inputs))[0].cpu().numpy()
        rows, (camera, _) = rows[rows[:, 8] >= 0], camera_of(frame, self.config)
        geometry = camera.boxes_from_camera(rows[:, :7].astype(np.float64))
        return Boxes(geometry, rows[:, 8].astype(np.int64), self.classes, rows[:, 7])
