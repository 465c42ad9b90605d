"""SMOKE, as the engine sees it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from boxwright.data import Dataset
from boxwright.detectors.images import ImageNetwork, ImageObjective, transform_colours
from boxwright.detectors.smoke.batches import MonoBatch, MonoBatches, labels_in_view
from boxwright.detectors.smoke.detector import MonoDetector
from boxwright.engine.distributed.world import World
from boxwright.engine.inference.detector import Detector, RunOptions
from boxwright.engine.inference.network import Exported, Network
from boxwright.engine.inheritance import class_rows, picked, places_of
from boxwright.engine.method import Method, Trained
from boxwright.engine.model_file import State
from boxwright.engine.training.batches import Batches
from boxwright.engine.training.objective import Objective
from boxwright.models.smoke.config import SmokeConfig
from boxwright.models.smoke.model import Smoke
from boxwright.models.smoke.priors import fitted_coder


class MonoObjective(ImageObjective):
    """Colours the images on the device."""

    batch_type = MonoBatch

    def __call__(self, batch: MonoBatch) -> dict[str, Tensor]:
        images = transform_colours(batch.images, batch.colour_matrices)
        return self.model.losses(
            images, batch.grid_from_cam, batch.boxes, batch.labels, batch.taught, self.dtype
        )


class MonoNetwork(ImageNetwork):
    inputs = "image", "grid_from_cam"

    def forward(self, image: Tensor, grid_from_cam: Tensor) -> Sequence[Tensor]:
        return tuple(self.model(self.standardised(image), grid_from_cam, self.dtype))

    def example_inputs(self, seed: int, cameras: int) -> list[Tensor]:
        image, lens = self.example_views(seed, 1)
        lens[:2] /= self.model.config.strides[0]
        return [image, torch.tensor(np.c_[lens, [1, 0.1, 0]]).float()[None]]


class SmokeMethod(Method[SmokeConfig, Smoke]):
    settings_type = SmokeConfig

    def build(self) -> Smoke:
        return Smoke(self.config)

    def start(self, dataset: Dataset, seed: int, pretrained: bool = True) -> Smoke:
        model = Smoke(self.config, pretrained)
        model.coder = fitted_coder(self.config, *labels_in_view(dataset, self.recipe))
        return model

    def start_from(
        self, source: Trained[Smoke], dataset: Dataset, seed: int
    ) -> tuple[Smoke, State]:
        """The codes are relative to the priors, so a known class keeps those too."""
        code, theirs = self.config.code, source.model.config
        model = self.start(dataset, seed, theirs.backbone.name != self.config.backbone.name)
        weights, places = source.model.state_dict(), places_of(self.config.classes, theirs.classes)
        weights |= class_rows(weights, "head.heat", places)
        for name, stated in ("coder.sizes", code.sizes), ("coder.depths", code.depths):
            own = zip(self.config.classes, places, strict=True)
            weights[name] = picked(
                weights[name], [-1 if n in stated else place for n, place in own]
            )
        if focal_length := weights["coder.focal_length"]:  # new classes' depths must be for it too
            model.coder.depths *= focal_length / model.coder.focal_length
        if code.size_order != theirs.code.size_order:
            for name in "head.code.weight", "head.code.bias":
                weights[name] = weights[name][[0, 1, 2, 5, 4, 3, 6, 7]]
        return model, weights

    def batches(self, dataset: Dataset, seed: int, world: World, device: torch.device) -> Batches:
        return MonoBatches(dataset, self.recipe, seed, world)

    def objective(self, model: Smoke, dtype: torch.dtype) -> Objective:
        return MonoObjective(model, dtype)

    def network(self, model: Smoke, dtype: torch.dtype) -> Network:
        return MonoNetwork(model, dtype)

    def detector(self, model: Smoke | Exported, options: RunOptions) -> Detector:
        return MonoDetector(self, model, options)


METHOD = SmokeMethod
