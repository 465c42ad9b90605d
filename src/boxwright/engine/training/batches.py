"""What every detector's training batches have in common."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, get_worker_info

from boxwright import limits
from boxwright.data import Dataset, Frame
from boxwright.engine.distributed.world import ALONE, World
from boxwright.engine.memory import explaining_shared_memory, require_shared_memory
from boxwright.engine.recipe import Recipe
from boxwright.engine.training.signals import leave_stops_to_parent
from boxwright.errors import InputError
from boxwright.geometry import Array, Boxes

# A named tuple of tensors. A last field that has a default holds a tuple of further tensors.
type Batch = tuple[Any, ...]
type Tensors = tuple[Tensor, ...]


def flattened(batch: Batch) -> Tensors:
    """As a loader sends it, and as a CUDA graph takes it."""
    return (*batch[:-1], *batch[-1]) if isinstance(batch[-1], tuple) else tuple(batch)


def unflattened(batch_type: Any, tensors: Sequence[Tensor]) -> Any:
    if not batch_type._field_defaults:
        return batch_type(*tensors)
    single = len(batch_type._fields) - 1
    return batch_type(*tensors[:single], tuple(tensors[single:]))


def point_bucket(count: int, sizes: int = 4) -> int:
    """The padded size for a number of points: one of so many `sizes` in each doubling."""
    step = max(1024, (1 << count.bit_length()) // (2 * sizes))
    return max(1, -(-count // step)) * step


def padded_points(clouds: Sequence[Array]) -> Array:
    """(B, N, F) float32, padded with NaN to one of a few sizes."""
    count = point_bucket(max(map(len, clouds)))
    points = np.full((len(clouds), count, clouds[0].shape[1]), np.nan, np.float32)
    for row, cloud in zip(points, clouds, strict=True):
        row[: len(cloud)] = cloud
    return points


def padded_boxes(frames: Sequence[Boxes]) -> tuple[Array, Array]:
    """Boxes (B, M, 9), and labels (B, M) padded with -1. M is a power of two, at least 32."""
    slots = max(32, 1 << (max(map(len, frames)) - 1).bit_length())
    boxes = np.ones((len(frames), slots, 9), np.float32)
    labels = np.full((len(frames), slots), -1)
    for i, objects in enumerate(frames):
        boxes[i, : len(objects), :7] = objects.geometry
        boxes[i, : len(objects), 7:] = np.nan if objects.velocities is None else objects.velocities
        labels[i, : len(objects)] = objects.labels
    return boxes, labels


class Batches(torch.utils.data.Dataset[Tensors | Exception], ABC):
    """Every batch of a run. Each depends only on the seed and its number, so a run can resume.

    Epochs follow each other in one stream of samples, so all batches are full and no frame is
    dropped, even from a dataset smaller than a batch.
    """

    batch_type: ClassVar[Any]  # the named tuple
    # What pads a field of this name when shapes grow on a GPU. Others are padded with 0.
    fills: ClassVar[Mapping[str, float]] = {"points": math.nan, "boxes": 1, "labels": -1}
    model_labelled: Mapping[str, Boxes] = {}  # all the labels of frames to which a model added some

    def __init__(
        self, dataset: Dataset, recipe: Recipe[Any], seed: int, epoch_size: int, world: World
    ) -> None:
        self.dataset, self.recipe, self.seed, self.epoch_size = dataset, recipe, seed, epoch_size
        samples, size = recipe.train.epochs * epoch_size, recipe.train.process_batch
        limits.require_within("train.epochs", samples, limits.SAMPLES, "frames to train on")
        # A step's samples are the same however many processes share them.
        self.total = size * world.size
        self.slots = range(size * world.rank, size * (world.rank + 1))

    @abstractmethod
    def batch(self, step: int) -> Batch: ...

    def frame(self, index: int) -> Frame:
        frame = self.dataset[index]
        boxes = self.model_labelled.get(frame.id)
        return frame if boxes is None else replace(frame, boxes=boxes)

    def __len__(self) -> int:
        return math.ceil(self.recipe.train.epochs * self.epoch_size / self.total)

    def epochs_after(self, steps: int) -> int:
        """How many epochs are complete after this many steps."""
        return min(steps * self.total // self.epoch_size, self.recipe.train.epochs)

    def padded(self, tensors: Tensors, sides: Sequence[int]) -> Tensors:
        """Enlarged to these sides, of each tensor in turn."""
        wanted = iter(sides)
        enlarged = []
        for tensor, name in zip_longest(tensors, self.batch_type._fields[: len(tensors)]):
            gaps = [gap for side in tensor.shape for gap in (next(wanted) - side, 0)][::-1]
            fill = self.fills.get(name, 0)
            enlarged.append(functional.pad(tensor, gaps, value=fill) if any(gaps) else tensor)
        return tuple(enlarged)

    def __getitem__(self, step: int) -> Tensors | Exception:
        try:
            batch = flattened(self.batch(step))
            if get_worker_info():
                # The queue would do this in a thread, whose failure leaves the reader waiting.
                with explaining_shared_memory():
                    for tensor in batch:
                        tensor.share_memory_()
            return batch
        except (InputError, OSError) as error:
            return error  # raised in a worker, it would reach the user wrapped in a traceback

    def stream(self, start: int, workers: int, pin: bool) -> Generator[Tensors]:
        """The batches from step `start` to the end."""
        if workers:
            require_shared_memory()
        steps = range(start, len(self))
        options: Any = {"pin_memory": pin, "worker_init_fn": leave_stops_to_parent}
        if workers and sys.platform == "linux":
            # A fork shares the index and the object bank, and need not import PyTorch again.
            options["multiprocessing_context"] = "fork"
        for batch in DataLoader(self, None, sampler=steps, num_workers=workers, **options):
            if isinstance(batch, Exception):
                raise batch
            yield batch


class ShuffledBatches(Batches):
    """For a model that meets each frame by itself, in a new order every epoch."""

    def __init__(
        self, dataset: Dataset, recipe: Recipe[Any], seed: int, world: World = ALONE
    ) -> None:
        self.frames = recipe.data.epoch(dataset, recipe.model.classes, seed)
        super().__init__(dataset, recipe, seed, len(self.frames), world)

    def numbers(self, step: int) -> list[int]:
        """Of this process's samples."""
        return [step * self.total + slot for slot in self.slots]

    def draw(self, number: int) -> tuple[Frame, np.random.Generator, int]:
        """The run's sample of this number: its frame, its own generator, and its epoch."""
        epoch, place = divmod(number, self.epoch_size)
        frame = self.frame(self.frames[_shuffled(self.seed, epoch, self.epoch_size)[place]])
        return frame, np.random.default_rng([self.seed, 1, number]), epoch


@lru_cache(maxsize=4)
def _shuffled(seed: int, epoch: int, count: int) -> Array:
    return np.random.default_rng([seed, 0, epoch]).permutation(count)
