"""Training batches of camera images, in which each slot streams one clip after another."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from boxwright.data import Dataset
from boxwright.data.augment.clips import schedule
from boxwright.data.augment.images import nearest_depths, random_colour_jitter, random_grid
from boxwright.data.augment.scene import move_boxes, random_move
from boxwright.detectors.images import standardising
from boxwright.detectors.sparsedrive.inputs import framed, framing_of
from boxwright.engine.distributed.world import ALONE, World
from boxwright.engine.recipe import Recipe
from boxwright.engine.training.batches import Batches, Tensors, padded_boxes
from boxwright.geometry import Array, Boxes
from boxwright.models.sparsedrive.config import SparseDriveConfig


class ClipBatch(NamedTuple):
    images: Tensor  # (B, cameras, H, W, 3) bytes
    colour_matrices: Tensor  # (B, cameras, 3, 4)
    matrices: Tensor  # (B, cameras, 3, 4), which project into the images
    depths: Tensor  # (B, cameras, rows, columns) of the nearest points, or infinity
    focal_lengths: Tensor  # (B, cameras)
    masked_columns: Tensor  # (B, W) and
    masked_rows: Tensor  # (B, H): the grid mask blanks the pixels where they cross
    now_from_then: Tensor  # (B, 4, 4), since the slot's last frame
    elapsed: Tensor  # (B,) seconds, or NaN at the start of a clip
    boxes: Tensor  # (B, M, 9)
    labels: Tensor  # (B, M), padded with -1
    objects: Tensor  # (B, M) track ids


class ClipBatches(Batches):
    """A clip keeps one framing and one move."""

    batch_type = ClipBatch
    fills = {**Batches.fills, "depths": math.inf, "focal_lengths": 1, "objects": -1}  # noqa: RUF012

    def __init__(
        self, dataset: Dataset, recipe: Recipe[SparseDriveConfig], seed: int, world: World = ALONE
    ) -> None:
        super().__init__(dataset, recipe, seed, len(dataset), world)
        self.config = recipe.model
        self.plan = schedule(dataset.scenes, self.total, len(self), recipe.data.clips, seed)

    def batch(self, step: int) -> ClipBatch:
        samples = [self.sample(step, slot) for slot in self.slots]
        by_camera, by_frame, labelled = zip(*samples, strict=True)
        cameras = max(len(arrays["images"]) for arrays in by_camera)
        for arrays in by_camera:
            # Padding repeats real images, so as not to disturb the norms, but nothing reads it.
            if (count := len(arrays["images"])) < cameras:
                arrays.update({k: v[np.arange(cameras) % count] for k, v in arrays.items()})
                arrays["matrices"][count:], arrays["depths"][count:] = 0, np.inf
        boxes, labels = padded_boxes(labelled)
        objects = np.full_like(labels, -1)
        for row, named in zip(objects, labelled, strict=True):
            row[: len(named)] = named.track_ids
        rows = [views | frame for views, frame in zip(by_camera, by_frame, strict=True)]
        arrays = {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        arrays |= {"boxes": boxes, "labels": labels, "objects": objects}
        tensors = {name: torch.from_numpy(values) for name, values in arrays.items()}
        return ClipBatch(
            **{k: t.float() if t.is_floating_point() else t for k, t in tensors.items()}
        )

    def padded(self, tensors: Tensors, sides: Sequence[int]) -> Tensors:
        batch = ClipBatch(*super().padded(tensors, sides))
        real = ClipBatch(*tensors).images.shape[1]
        for camera in range(real, batch.images.shape[1]):  # repeat real ones, as in `batch`
            for values in batch.images, batch.colour_matrices:
                values[:, camera] = values[:, camera % real]
        return batch

    def sample(self, step: int, slot: int) -> tuple[dict[str, Array], dict[str, Array], Boxes]:
        """The arrays that have a row for each camera, the frame's own, and its labels."""
        config, augment, (index, clip) = self.config, self.recipe.augment, self.plan[step, slot]
        frame = self.frame(index)
        for_clip = np.random.default_rng([self.seed, 5, clip])
        framing = framing_of(config).varied(augment.images, for_clip)
        move = random_move(augment, for_clip)
        rng = np.random.default_rng([self.seed, 1, step, slot])

        images, matrices = framed(frame, framing)
        rows, columns = (side // config.strides[0] for side in config.image_size[::-1])
        depths = np.full((len(images), rows, columns), np.inf, np.float32)
        for matrix, nearest in zip(matrices, depths, strict=True) if config.learns_depth else ():
            nearest_depths(frame.read_points(1, True), matrix, config.strides[0], nearest)
        focal_lengths = [c.image_from_cam[0, 0] * framing.scale(c) for c in frame.cameras.values()]
        by_camera = {
            "images": images,
            "colour_matrices": np.stack(
                [standardising(random_colour_jitter(augment.images, rng)) for _ in images]
            ),
            "matrices": matrices @ np.linalg.inv(move),
            "depths": depths,
            "focal_lengths": np.array(focal_lengths),
        }

        now_from_then = np.eye(4)
        elapsed = np.nan
        if step and self.plan[step - 1, slot, 1] == clip:
            now_from_then, elapsed = frame.motion_since(self.dataset[self.plan[step - 1, slot, 0]])
        assert frame.boxes is not None
        boxes = self.recipe.data.labels(frame.boxes, config.classes, identities=True)
        boxes = boxes[config.holds(boxes.geometry)]
        masked_columns, masked_rows = random_grid(augment.images, config.image_size, rng)
        by_frame = {
            "masked_columns": masked_columns,
            "masked_rows": masked_rows,
            "now_from_then": move @ now_from_then @ np.linalg.inv(move),
            "elapsed": np.array(elapsed),
        }
        # Denoising takes the first labels, which should be a random few.
        return by_camera, by_frame, move_boxes(boxes[rng.permutation(len(boxes))], move)
