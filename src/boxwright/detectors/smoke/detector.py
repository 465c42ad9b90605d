"""A trained monocular model, ready to find boxes."""

from collections.abc import Iterator

import numpy as np
import torch

from boxwright.data import Dataset, Frame
from boxwright.data.augment.images import require_image
from boxwright.engine.inference.detector import Detector
from boxwright.detectors.smoke.inputs import (
    camera_of,
    in_cells,
    upright_in_lidar,
    view_from_image,
    viewed,
)
from boxwright.engine.inference.network import Exported, MonoNetwork
from boxwright.engine.recipe import Precision
from boxwright.errors import require
from boxwright.geometry import Array, Boxes
from boxwright.models.smoke.config import SmokeConfig
from boxwright.models.smoke.model import Smoke


class MonoDetector(Detector):
    sensor = "camera"

    def __init__(
        self,
        config: SmokeConfig,
        model: Smoke | Exported,
        device: str | torch.device | None = None,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(config.classes, device, precision)
        self.config = config
        self._use(model, lambda own: MonoNetwork(own, self.dtype))

    def detect(self, frame: Frame) -> Boxes:
        require(isinstance(frame, Frame), "a camera model takes a Frame with a camera, not points")
        return self._boxes(frame, self._inputs(frame))

    def detect_all(self, dataset: Dataset, tracks: bool = False) -> Iterator[Boxes]:
        found = ((frame, self._boxes(frame, x)) for frame, x in self._read(dataset, self._inputs))
        return self._linked(found, tracks)

    def check(self, dataset: Dataset, index: int) -> None:
        require_image(*camera_of(dataset[index], self.config))

    def _inputs(self, frame: Frame) -> tuple[Array, Array]:
        camera, label = camera_of(frame, self.config)
        image, projection = viewed(camera, label, view_from_image(camera, self.config), self.config)
        return image, in_cells(projection, self.config)

    @torch.inference_mode()
    def _boxes(self, frame: Frame, inputs: tuple[Array, Array]) -> Boxes:
        found = self._outputs(*(torch.from_numpy(values[None]) for values in inputs))
        boxes, scores, labels = (values[0] for values in self._fetched(found))
        shown, (camera, _) = labels >= 0, camera_of(frame, self.config)
        geometry = upright_in_lidar(camera, boxes[shown].astype(np.float64), self.config)
        return Boxes(geometry, labels[shown], self.classes, scores[shown])
