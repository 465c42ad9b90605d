"""SparseDrive, as the engine sees it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from boxwright.data import Dataset
from boxwright.detectors.images import ImageNetwork, ImageObjective, transform_colours
from boxwright.detectors.sparsedrive.batches import ClipBatch, ClipBatches
from boxwright.detectors.sparsedrive.detector import MultiViewDetector
from boxwright.engine.distributed.world import World
from boxwright.engine.inference.detector import Detector, RunOptions
from boxwright.engine.inference.network import FOUND, Exported, Network
from boxwright.engine.inheritance import class_rows, places_of
from boxwright.engine.method import Method, Trained
from boxwright.engine.model_file import State
from boxwright.engine.training.batches import Batches
from boxwright.engine.training.objective import Objective
from boxwright.geometry import rotation_z
from boxwright.models.sparsedrive.config import SparseDriveConfig
from boxwright.models.sparsedrive.denoising import Noisy
from boxwright.models.sparsedrive.memory import Memory, Motion
from boxwright.models.sparsedrive.model import Labels, SparseDrive, Views
from boxwright.models.sparsedrive.priors import clustered

_MEMORY = tuple(f"memory_{name}" for name in Memory._fields)
_DETECTIONS = *FOUND, "quality"
_TRACKS = tuple(f"track_{name}" for name in _DETECTIONS)


class MultiViewObjective(ImageObjective):
    """Colours and masks the images on the device, and keeps each slot's memory."""

    batch_type = ClipBatch

    def __init__(self, model: SparseDrive, dtype: torch.dtype, slots: int) -> None:
        super().__init__(model, dtype)
        memory, noisy = model.blank_memory(slots)
        for kind, blank in {"memory": memory._asdict(), "noisy": noisy._asdict()}.items():
            for name, values in blank.items():
                self.state[f"{kind}.{name}"] = values.to(model.head.anchors.device)

    def __call__(self, batch: ClipBatch) -> dict[str, Tensor]:
        masked = (
            batch.masked_rows[:, None, :, None, None] & batch.masked_columns[:, None, None, :, None]
        )
        images = transform_colours(batch.images, batch.colour_matrices).mul_(~masked)
        truth = Labels(batch.boxes, batch.labels, batch.objects, batch.depths, batch.focal_lengths)
        places = {name: values[self.rows] for name, values in self.state.items()}
        past = (
            Memory(*(places[f"memory.{name}"].clone() for name in Memory._fields)),
            Noisy(*(places[f"noisy.{name}"].clone() for name in Noisy._fields)),
        )
        motion = Motion(batch.now_from_then, batch.elapsed)
        terms, (memory, noisy) = self.model.losses(
            Views(images, batch.matrices), motion, truth, past, self.dtype
        )
        for place, values in zip(places.values(), (*memory, *noisy), strict=True):
            place.copy_(values)
        return terms


class MultiViewNetwork(ImageNetwork):
    """Gives the detections, the same frame's tracks, and the next memory."""

    inputs = *Views._fields, *Motion._fields, *_MEMORY
    carried = {name: f"next_{name}" for name in _MEMORY}  # noqa: RUF012
    outputs = *_DETECTIONS, *_TRACKS, "track_ids", *carried.values()
    tables = (
        _DETECTIONS,
        _TRACKS,
        ("next_memory_anchors", "next_memory_confidence", "next_memory_features"),
    )

    def forward(
        self,
        images: Tensor,
        matrices: Tensor,
        now_from_then: Tensor,
        elapsed: Tensor,
        *memory: Tensor,
    ) -> Sequence[Tensor]:
        views = Views(self.standardised(images), matrices)
        seen = self.model.look(views, Motion(now_from_then, elapsed), Memory(*memory), self.dtype)
        found, _, _ = self.model.report(*seen, False)
        tracks, ids, next_memory = self.model.report(*seen, True)
        return *found[:4], *tracks[:4], ids + 1, *next_memory

    def example_inputs(self, seed: int, cameras: int) -> list[Tensor]:
        images, lens = self.example_views(seed, cameras)
        forwards = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]])
        turns = [lens @ forwards @ rotation_z(2 * np.pi * k / cameras) for k in range(cameras)]
        motion = np.eye(4)
        motion[:3, :3] = rotation_z(0.05 * seed)
        motion[0, 3] = -2
        others = np.pad(turns, ((0, 0), (0, 0), (0, 1)), constant_values=0.1), motion, 0.5
        blank = Memory.blank(1, self.model.config.memory.size, self.model.config.channels)
        return [images[None], *(torch.tensor(np.array(v)).float()[None] for v in others), *blank]


class SparseDriveMethod(Method[SparseDriveConfig, SparseDrive]):
    settings_type = SparseDriveConfig

    def build(self) -> SparseDrive:
        return SparseDrive(self.config)

    def start(self, dataset: Dataset, seed: int, pretrained: bool = True) -> SparseDrive:
        config = self.config
        model = SparseDrive(config, pretrained)
        if config.anchors == "kmeans":
            frames = map(dataset.boxes, range(len(dataset)))
            labelled = (self.recipe.data.labels(boxes, config.classes) for boxes in frames)
            centres = np.concatenate([boxes.geometry[:, :3] for boxes in labelled])
            places = clustered(centres[config.holds(centres)], config.queries, config.range, seed)
            model.head.anchors.data[:, :3] = torch.from_numpy(places)
        return model

    def start_from(
        self, source: Trained[SparseDrive], dataset: Dataset, seed: int
    ) -> tuple[SparseDrive, State]:
        theirs, weights = source.model.config, source.model.state_dict()
        places = places_of(self.config.classes, theirs.classes)
        for layer in range(theirs.head.layers):
            weights |= class_rows(weights, f"head.layers.{layer}.refinement.classes", places)
        if theirs.range != self.config.range:
            del weights["head.anchors"]
        return self.start(dataset, seed, theirs.backbone.name != self.config.backbone.name), weights

    def batches(self, dataset: Dataset, seed: int, world: World, device: torch.device) -> Batches:
        return ClipBatches(dataset, self.recipe, seed, world)

    def objective(self, model: SparseDrive, dtype: torch.dtype) -> Objective:
        return MultiViewObjective(model, dtype, self.recipe.train.process_batch)

    def network(self, model: SparseDrive, dtype: torch.dtype) -> Network:
        return MultiViewNetwork(model, dtype)

    def detector(self, model: SparseDrive | Exported, options: RunOptions) -> Detector:
        return MultiViewDetector(self, model, options)


METHOD = SparseDriveMethod
