"""The one place that knows each kind of detector: how it is built, fed, trained and run."""

from typing import Any, cast

import numpy as np
import torch

from boxwright.data import Dataset
from boxwright.engine import devices
from boxwright.engine.training.batches import Batches
from boxwright.detectors.sparsedrive.batches import ClipBatches
from boxwright.engine.inference.detector import Detector
from boxwright.engine.header import Header
from boxwright.detectors.centerpoint.detector import LidarDetector
from boxwright.detectors.smoke.batches import MonoBatches, labels_in_view
from boxwright.detectors.smoke.detector import MonoDetector
from boxwright.detectors.sparsedrive.detector import MultiViewDetector
from boxwright.engine.inference.network import Exported, LidarNetwork, MonoNetwork, MultiViewNetwork
from boxwright.engine.training.objective import (
    MonoObjective,
    MultiViewObjective,
    Objective,
    PointObjective,
    SecondStageObjective,
)
from boxwright.detectors.centerpoint.batches import PointBatches
from boxwright.engine.recipe import Precision, Recipe
from boxwright.engine.distributed.world import ALONE, World
from boxwright.errors import require
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.smoke.config import SmokeConfig
from boxwright.models.smoke.model import Smoke
from boxwright.models.smoke.priors import fitted_coder
from boxwright.models.sparsedrive.model import SparseDrive
from boxwright.models.sparsedrive.priors import clustered

Model = CenterPoint | Smoke | SparseDrive


def empty_model(recipe: Recipe, point_fields: tuple[str, ...]) -> Model:
    """A model to load weights into. Nothing is downloaded."""
    config = recipe.model
    if isinstance(config, CenterPointConfig):
        return CenterPoint(config, len(point_fields))
    return Smoke(config) if isinstance(config, SmokeConfig) else SparseDrive(config)


def starting_model(recipe: Recipe, dataset: Dataset, seed: int) -> Model:
    """The model before its first step, with pretrained weights and the dataset's priors."""
    config = recipe.model
    if isinstance(config, CenterPointConfig):
        return empty_model(recipe, recipe.data.fields_of(dataset))
    if isinstance(config, SmokeConfig):
        smoke = Smoke(config, pretrained=True)
        smoke.coder = fitted_coder(config, *labels_in_view(dataset, recipe))
        return smoke
    model = SparseDrive(config, pretrained=True)
    if config.anchors == "kmeans":
        labelled = (
            recipe.data.labels(dataset.boxes(i), config.classes) for i in range(len(dataset))
        )
        centres = np.concatenate([boxes.geometry[:, :3] for boxes in labelled])
        centres = centres[np.hypot(*centres[:, :2].T) < config.range]
        places = clustered(centres, config.queries, config.range, seed)
        model.head.anchors.data[:, :3] = torch.from_numpy(places)
    return model


def batches_for(
    recipe: Recipe, dataset: Dataset, seed: int, device: torch.device, world: World = ALONE
) -> Batches:
    if recipe.kind == "centerpoint":
        return PointBatches(dataset, recipe, seed, world, fixed_shapes=devices.is_gpu(device))
    return (MonoBatches if recipe.kind == "smoke" else ClipBatches)(dataset, recipe, seed, world)


def objective_for(model: Model, recipe: Recipe, dtype: torch.dtype) -> Objective:
    if isinstance(model, CenterPoint):
        if model.second_stage:
            return SecondStageObjective(model, dtype)
        return PointObjective(model, dtype, recipe.train)
    if isinstance(model, Smoke):
        return MonoObjective(model, dtype)
    return MultiViewObjective(model, dtype, recipe.train.process_batch)


def network_for(
    model: Model, point_fields: tuple[str, ...], dtype: torch.dtype
) -> LidarNetwork | MonoNetwork | MultiViewNetwork:
    if isinstance(model, CenterPoint):
        return LidarNetwork(model, point_fields, dtype)
    return MonoNetwork(model, dtype) if isinstance(model, Smoke) else MultiViewNetwork(model, dtype)


def detector_for(
    model: Model | Exported,
    header: Header,
    device: str | torch.device | None,
    precision: Precision,
    flip: bool = False,
) -> Detector:
    config, own = header.recipe.model, cast(Any, model)
    require(
        not flip or isinstance(model, CenterPoint),
        "the flip test is for a CenterPoint that has not been exported",
    )
    detector: Detector
    if isinstance(config, CenterPointConfig):
        options = header.recipe.data, flip, header.intensity_scale
        detector = LidarDetector(config, own, header.point_fields, device, precision, *options)
    elif isinstance(config, SmokeConfig):
        detector = MonoDetector(config, own, device, precision)
    else:
        detector = MultiViewDetector(config, own, device, precision)
    detector.header = header
    return detector
