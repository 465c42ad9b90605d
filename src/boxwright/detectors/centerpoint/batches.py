"""Training batches of points: drawn, augmented and padded to a few fixed shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from boxwright.data import Dataset
from boxwright.data.augment.bank import ObjectBank
from boxwright.data.augment.paste import paste
from boxwright.data.augment.scene import move_scene
from boxwright.data.objects import vary_objects
from boxwright.engine.distributed.world import ALONE, World
from boxwright.engine.recipe import Recipe
from boxwright.engine.training.batches import (
    ShuffledBatches,
    Tensors,
    padded_boxes,
    padded_points,
    point_bucket,
)
from boxwright.geometry import Array, Boxes
from boxwright.models.lidar.choice import encoder_type
from boxwright.models.lidar.encoder import Capacity


class PointBatch(NamedTuple):
    points: Tensor  # (B, N, F), padded with NaN
    boxes: Tensor  # (B, M, 9)
    labels: Tensor  # (B, M), padded with -1
    capacity: Tensors = ()  # `capacity_inputs`, for voxels on a GPU


def capacity_inputs(rows: Sequence[int]) -> Tensors:
    """For each level of voxels, an empty tensor whose length is enough for this many.

    As shapes, the rows choose the graph that replays the step, and are known without reading.
    """
    return tuple(torch.empty(point_bucket(count, 16), 0) for count in rows)


def capacity_of(inputs: Sequence[Tensor], fits: Tensor | None = None) -> Capacity | None:
    return Capacity([len(tensor) for tensor in inputs], fits) if inputs else None


def collate(samples: Sequence[tuple[Array, Boxes]]) -> PointBatch:
    clouds, labelled = zip(*samples, strict=True)
    boxes, labels = map(torch.from_numpy, padded_boxes(labelled))
    return PointBatch(torch.from_numpy(padded_points(clouds)), boxes, labels)


class PointBatches(ShuffledBatches):
    batch_type = PointBatch

    def __init__(
        self,
        dataset: Dataset,
        recipe: Recipe[Any],
        seed: int,
        world: World = ALONE,
        fixed_shapes: bool = False,
    ) -> None:
        """With `fixed_shapes`, the loader counts any voxels, and a batch has their capacity."""
        super().__init__(dataset, recipe, seed, world)
        self.fixed_shapes = fixed_shapes
        self.fields = recipe.data.fields_of(dataset)
        # Where all else has one intensity, another would give the objects away.
        self.repainted = () if dataset.scans.format.has_one_intensity else self.fields
        classes = recipe.model.classes
        self.quotas = [recipe.augment.paste.get(name, 0) for name in classes]
        self.bank = ObjectBank(dataset, classes, recipe.data) if any(self.quotas) else None

    def batch(self, step: int) -> PointBatch:
        batch = collate(list(map(self.sample, self.numbers(step))))
        if not self.fixed_shapes:
            return batch
        config = self.recipe.model
        passes = self.recipe.train.passes(len(batch.points))
        needed = [encoder_type(config).rows_needed(batch.points[own], config) for own in passes]
        return batch._replace(capacity=capacity_inputs(np.max(needed, axis=0).tolist()))

    def sample(self, number: int) -> tuple[Array, Boxes]:
        recipe = self.recipe
        frame, rng, epoch = self.draw(number)
        assert frame.boxes is not None
        points = recipe.data.points(frame, self.fields)
        boxes = recipe.data.labels(frame.boxes, recipe.model.classes)
        if self.bank and epoch < recipe.augment.paste_until * recipe.train.epochs:
            obstacles, on_ground = frame.boxes.geometry, recipe.augment.paste_on_ground
            points, boxes = paste(points, boxes, obstacles, self.bank, self.quotas, rng, on_ground)
        points, boxes = vary_objects(points, boxes, recipe.augment.objects, rng, self.repainted)
        return move_scene(points, boxes, recipe.augment, rng)
