"""A trained monocular model, ready to find boxes."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from boxwright.data import Dataset, Frame
from boxwright.data.augment.images import require_image
from boxwright.detectors.smoke.inputs import (
    camera_of,
    in_cells,
    upright_in_lidar,
    view_from_image,
    viewed,
)
from boxwright.engine.inference.detector import SingleFrameDetector
from boxwright.geometry import Array, Boxes


class MonoDetector(SingleFrameDetector):
    def check(self, dataset: Dataset, index: int) -> None:
        require_image(*camera_of(dataset[index], self.config))

    def inputs(self, frame: Frame) -> tuple[Array, Array]:
        camera, label = camera_of(frame, self.config)
        image, projection = viewed(camera, label, view_from_image(camera, self.config), self.config)
        return image, in_cells(projection, self.config)

    def boxes(self, frame: Frame, found: Mapping[str, Array]) -> Boxes:
        in_camera = self._best_first(frame, found)
        camera, _ = camera_of(frame, self.config)
        geometry = upright_in_lidar(camera, in_camera.geometry.astype(np.float64), self.config)
        return replace(in_camera, geometry=geometry)
