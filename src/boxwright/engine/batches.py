"""Training batches: drawn, augmented and padded to a few fixed shapes."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from boxwright.data import Dataset
from boxwright.data.augment import move_scene
from boxwright.data.bank import ObjectBank
from boxwright.data.objects import vary_objects
from boxwright.data.paste import paste
from boxwright.engine.recipe import Recipe
from boxwright.errors import InputError
from boxwright.geometry import Array, Boxes

Batch = tuple[Tensor, Tensor, Tensor]


def point_bucket(count: int) -> int:
    """The padded size for a number of points: one of four sizes in each doubling."""
    step = max(1024, (1 << count.bit_length()) // 8)
    return max(1, -(-count // step)) * step


def collate(samples: Sequence[tuple[Array, Boxes]]) -> Batch:
    """Points (B, N, F) padded with NaN, boxes (B, M, 9), and labels (B, M) padded with -1."""
    count = point_bucket(max(len(cloud) for cloud, _ in samples))
    slots = max(32, 1 << (max(len(objects) for _, objects in samples) - 1).bit_length())
    points = np.full((len(samples), count, samples[0][0].shape[1]), np.nan, np.float32)
    boxes = np.ones((len(samples), slots, 9), np.float32)
    labels = np.full((len(samples), slots), -1)
    for i, (cloud, objects) in enumerate(samples):
        points[i, : len(cloud)] = cloud
        boxes[i, : len(objects), :7] = objects.geometry
        boxes[i, : len(objects), 7:] = np.nan if objects.velocities is None else objects.velocities
        labels[i, : len(objects)] = objects.labels
    return torch.from_numpy(points), torch.from_numpy(boxes), torch.from_numpy(labels)


@lru_cache(maxsize=4)
def _shuffled(seed: int, epoch: int, count: int) -> Array:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)


class Batches(torch.utils.data.Dataset[Batch | Exception]):
    """Every batch of a run. Each depends only on the seed and its number, so a run can resume.

    Epochs follow each other in one stream of samples, so all batches are full and no frame is
    dropped, even from a dataset smaller than a batch.
    """

    def __init__(self, dataset: Dataset, recipe: Recipe, seed: int) -> None:
        self.dataset, self.recipe, self.seed = dataset, recipe, seed
        classes = recipe.model.classes
        self.frames = recipe.data.epoch(dataset, classes, seed)
        self.quotas = [recipe.augment.paste.get(name, 0) for name in classes]
        self.bank = ObjectBank(dataset, classes, recipe.data) if any(self.quotas) else None

    def __len__(self) -> int:
        return math.ceil(self.recipe.train.epochs * len(self.frames) / self.recipe.train.batch_size)

    def epochs_after(self, steps: int) -> int:
        """How many epochs are complete after this many steps."""
        train = self.recipe.train
        return min(steps * train.batch_size // len(self.frames), train.epochs)

    def __getitem__(self, step: int) -> Batch | Exception:
        size = self.recipe.train.batch_size
        try:
            return collate([self.sample(step * size + i) for i in range(size)])
        except (InputError, OSError) as error:
            return error  # raised in a worker, it would reach the user wrapped in a traceback

    def sample(self, number: int) -> tuple[Array, Boxes]:
        recipe, (epoch, place) = self.recipe, divmod(number, len(self.frames))
        frame = self.dataset[self.frames[_shuffled(self.seed, epoch, len(self.frames))[place]]]
        assert frame.boxes is not None
        rng = np.random.default_rng([self.seed, 1, number])
        points = recipe.data.points(frame)
        boxes = recipe.data.labels(frame.boxes, recipe.model.classes)
        if self.bank and epoch < recipe.augment.paste_until * recipe.train.epochs:
            obstacles, on_ground = frame.boxes.geometry, recipe.augment.paste_on_ground
            points, boxes = paste(points, boxes, obstacles, self.bank, self.quotas, rng, on_ground)
        points, boxes = vary_objects(points, boxes, recipe.augment.objects, rng)
        return move_scene(points, boxes, recipe.augment, rng)

    def stream(self, start: int, workers: int, pin: bool) -> Iterator[Batch]:
        """The batches from step `start` to the end."""
        steps = range(start, len(self))
        for batch in DataLoader(self, None, sampler=steps, num_workers=workers, pin_memory=pin):
            if isinstance(batch, Exception):
                raise batch
            yield batch
