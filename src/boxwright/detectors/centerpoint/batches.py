"""Training batches of points: drawn, augmented and padded to a few fixed shapes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from boxwright.data import Dataset
from boxwright.data.augment.scene import move_scene
from boxwright.data.augment.bank import ObjectBank
from boxwright.data.augment.objects import vary_objects
from boxwright.data.augment.paste import paste
from boxwright.engine.training.batches import Batch, ShuffledBatches, padded_boxes
from boxwright.engine.recipe import Recipe
from boxwright.engine.distributed.world import ALONE, World
from boxwright.geometry import Array, Boxes
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.lidar.voxels import Capacity, rows_needed


def point_bucket(count: int, sizes: int = 4) -> int:
    """The padded size for a number of points: one of so many `sizes` in each doubling."""
    step = max(1024, (1 << count.bit_length()) // (2 * sizes))
    return max(1, -(-count // step)) * step


def capacity_inputs(rows: Sequence[int]) -> Batch:
    """For each level of voxels, an empty tensor whose length is enough for this many.

    As shapes, the rows choose the graph that replays the step, and are known without reading.
    """
    return tuple(torch.empty(point_bucket(count, 16), 0) for count in rows)


def capacity_of(inputs: Sequence[Tensor], fits: Tensor | None = None) -> Capacity | None:
    return Capacity([len(tensor) for tensor in inputs], fits) if inputs else None


def collate(samples: Sequence[tuple[Array, Boxes]]) -> Batch:
    """Points (B, N, F) padded with NaN, boxes (B, M, 9), and labels (B, M) padded with -1."""
    count = point_bucket(max(len(cloud) for cloud, _ in samples))
    points = np.full((len(samples), count, samples[0][0].shape[1]), np.nan, np.float32)
    for row, (cloud, _) in zip(points, samples, strict=True):
        row[: len(cloud)] = cloud
    return tuple(map(torch.from_numpy, (points, *padded_boxes([boxes for _, boxes in samples]))))


class PointBatches(ShuffledBatches):
    fills = np.nan, 1, -1, *[0] * 5

    def __init__(
        self,
        dataset: Dataset,
        recipe: Recipe,
        seed: int,
        world: World = ALONE,
        fixed_shapes: bool = False,
    ) -> None:
        """With `fixed_shapes`, the loader counts any voxels, and a batch ends with its capacity."""
        super().__init__(dataset, recipe, seed, world)
        self.fixed_shapes, self.fields = fixed_shapes, recipe.data.fields_of(dataset)
        # Where all else has one intensity, another would give the objects away.
        self.repainted = () if dataset.scans.format.has_one_intensity else self.fields
        classes = recipe.model.classes
        self.quotas = [recipe.augment.paste.get(name, 0) for name in classes]
        self.bank = ObjectBank(dataset, classes, recipe.data) if any(self.quotas) else None

    def batch(self, step: int) -> Batch:
        batch, config = collate(list(map(self.sample, self.numbers(step)))), self.recipe.model
        assert isinstance(config, CenterPointConfig)
        if not (self.fixed_shapes and config.voxels.height):
            return batch
        passes = self.recipe.train.passes(len(batch[0]))
        needed = [rows_needed(batch[0][frames], config) for frames in passes]
        return *batch, *capacity_inputs(np.max(needed, axis=0).tolist())

    def sample(self, number: int) -> tuple[Array, Boxes]:
        recipe, (frame, rng, epoch) = self.recipe, self.draw(number)
        assert frame.boxes is not None
        points = recipe.data.points(frame, self.fields)
        boxes = recipe.data.labels(frame.boxes, recipe.model.classes)
        if self.bank and epoch < recipe.augment.paste_until * recipe.train.epochs:
            obstacles, on_ground = frame.boxes.geometry, recipe.augment.paste_on_ground
            points, boxes = paste(points, boxes, obstacles, self.bank, self.quotas, rng, on_ground)
        points, boxes = vary_objects(points, boxes, recipe.augment.objects, rng, self.repainted)
        return move_scene(points, boxes, recipe.augment, rng)
