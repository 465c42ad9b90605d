"""Training batches of single images."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from boxwright.data import Dataset, Frame
from boxwright.data.augment.images import random_colour_jitter
from boxwright.detectors.images import standardising
from boxwright.detectors.smoke.inputs import (
    camera_of,
    in_cells,
    upright_in,
    upright_in_lidar,
    view_from_image,
    viewed,
)
from boxwright.engine.recipe import Recipe
from boxwright.engine.training.batches import ShuffledBatches, padded_boxes
from boxwright.errors import require
from boxwright.geometry import Array, Boxes, mirrored_boxes, mirrored_projection
from boxwright.models.smoke.config import SmokeConfig
from boxwright.omissions import Reason, accounted, record

_OUT_OF_VIEW = Reason(
    "out-of-view",
    "labels are left out, since their centre is outside the image",
    "If the camera does see them, check its calibration.",
    notable=0.3,
)


class MonoBatch(NamedTuple):
    images: Tensor  # (B, H, W, 3) bytes
    colour_matrices: Tensor  # (B, 3, 4)
    grid_from_cam: Tensor  # (B, 3, 4)
    boxes: Tensor  # (B, M, 7) camera boxes
    labels: Tensor  # (B, M), padded with -1
    taught: Tensor  # (B,) whether a frame teaches its boxes, or only its heat map


class MonoBatches(ShuffledBatches):
    batch_type = MonoBatch

    def batch(self, step: int) -> MonoBatch:
        arrays, labelled = zip(*map(self.sample, self.numbers(step)), strict=True)
        boxes, labels = padded_boxes(labelled)
        fields = {name: np.stack([own[name] for own in arrays]) for name in arrays[0]}
        fields |= {"boxes": boxes[..., :7].copy(), "labels": labels}
        return MonoBatch(**{name: torch.from_numpy(values) for name, values in fields.items()})

    def sample(self, number: int) -> tuple[dict[str, Array], Boxes]:
        """A frame's rows of the batch, and its camera boxes."""
        config, changes = self.recipe.model, self.recipe.augment.images
        frame, rng, _ = self.draw(number)
        camera, label = camera_of(frame, config)
        boxes, labels = _labels(frame, self.recipe)
        moved = rng.random() < changes.chance and (changes.zoom != (1, 1) or changes.shift > 0)
        move = (rng.uniform(*changes.zoom), changes.shift * rng.uniform(-1, 1, 2)) if moved else ()
        image, projection = viewed(camera, label, view_from_image(camera, config, *move), config)
        if rng.random() < changes.mirror:
            image = image[:, ::-1]
            boxes = mirrored_boxes(boxes)
            projection = mirrored_projection(projection, image.shape[1])
        colour_matrix = standardising(random_colour_jitter(changes, rng)).astype(np.float32)
        taught = np.array(not moved or config.loss.moved_boxes)
        arrays = {
            "images": image,
            "colour_matrices": colour_matrix,
            "grid_from_cam": in_cells(projection, config),
            "taught": taught,
        }
        return arrays, Boxes(boxes, labels, config.classes)


def _labels(frame: Frame, recipe: Recipe[SmokeConfig]) -> tuple[Array, Array]:
    """Camera boxes and their classes."""
    assert frame.boxes is not None
    boxes = recipe.data.labels(frame.boxes, recipe.model.classes)
    camera, _ = camera_of(frame, recipe.model)
    return upright_in(camera, boxes.geometry, recipe.model), boxes.labels


def labels_in_view(dataset: Dataset, recipe: Recipe[SmokeConfig]) -> tuple[Array, Array, Array]:
    """The camera boxes whose centre is in the image, their classes, and focal lengths in cells."""
    config = recipe.model
    rows = []
    total = 0
    for frame in dataset:
        camera, _ = camera_of(frame, config)
        boxes, labels = _labels(frame, recipe)
        total += len(boxes)
        seen = camera.sees(upright_in_lidar(camera, boxes, config)) & (boxes[:, 2] > 0)
        focal = in_cells(view_from_image(camera, config) @ camera.image_from_cam, config)[1, 1]
        rows.append((boxes[seen], labels[seen], np.full(seen.sum(), focal)))
    boxes, labels, focal_lengths = map(np.concatenate, zip(*rows, strict=True))
    require(len(boxes), f"{dataset.folder}: no training label is in the camera's view")
    with accounted():
        record(_OUT_OF_VIEW, dataset.split, total - len(boxes), total, [f"split {dataset.split}"])
    return boxes, labels, focal_lengths
