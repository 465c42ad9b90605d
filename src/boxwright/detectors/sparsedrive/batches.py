"""Training batches of camera images, in which each slot streams one clip after another."""

from collections.abc import Sequence

import numpy as np
import torch

from boxwright.data import Dataset
from boxwright.data.augment.scene import move_boxes, random_move
from boxwright.data.augment.clips import schedule
from boxwright.data.augment.images import nearest_depths, random_colour_jitter, random_grid
from boxwright.engine.training.batches import Batch, Batches, padded_boxes
from boxwright.detectors.images import framed, framing_of, standardising
from boxwright.engine.recipe import Recipe
from boxwright.engine.distributed.world import ALONE, World
from boxwright.geometry import Array, Boxes
from boxwright.models.sparsedrive.config import SparseDriveConfig


class ClipBatches(Batches):
    """A batch is the arguments of `MultiViewObjective`. A clip keeps one framing and one move."""

    fills = 0, 0, 0, np.inf, 1, 0, 0, 0, 0, 1, -1, -1

    def __init__(self, dataset: Dataset, recipe: Recipe, seed: int, world: World = ALONE) -> None:
        super().__init__(dataset, recipe, seed, len(dataset), world)
        assert isinstance(recipe.model, SparseDriveConfig)
        self.config = recipe.model
        self.plan = schedule(dataset.scenes, self.total, len(self), recipe.data.clips, seed)

    def batch(self, step: int) -> Batch:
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
        fields = [*zip(*(a.values() for a in by_camera), strict=True), *zip(*by_frame, strict=True)]
        tensors = map(torch.from_numpy, [*map(np.stack, fields), boxes, labels, objects])
        return tuple(t.float() if t.is_floating_point() else t for t in tensors)

    def padded(self, batch: Batch, sides: Sequence[int]) -> Batch:
        padded = super().padded(batch, sides)
        own, cameras = batch[0].shape[1], padded[0].shape[1]
        for camera in range(own, cameras):  # their images and colour matrices, as in `batch`
            for values in padded[:2]:
                values[:, camera] = values[:, camera % own]
        return padded

    def sample(self, step: int, slot: int) -> tuple[dict[str, Array], list[Array], Boxes]:
        """The arrays that have a row for each camera, the frame's own, and its labels."""
        config, augment, (index, clip) = self.config, self.recipe.augment, self.plan[step, slot]
        frame, for_clip = self.dataset[index], np.random.default_rng([self.seed, 5, clip])
        framing, move = (
            framing_of(config).varied(augment.images, for_clip),
            random_move(augment, for_clip),
        )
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

        now_from_then, elapsed = np.eye(4), np.nan
        if step and self.plan[step - 1, slot, 1] == clip:
            now_from_then, elapsed = frame.motion_since(self.dataset[self.plan[step - 1, slot, 0]])
        motion = move @ now_from_then @ np.linalg.inv(move), np.array(elapsed)
        assert frame.boxes is not None
        boxes = self.recipe.data.labels(frame.boxes, config.classes, identities=True)
        boxes = boxes[np.hypot(*boxes.geometry[:, :2].T) < config.range]
        grid = random_grid(augment.images, config.image_size, rng)
        # Denoising takes the first labels, which should be a random few.
        return by_camera, [*grid, *motion], move_boxes(boxes[rng.permutation(len(boxes))], move)
