"""A detector: CenterPoint, with a camera's features added to each bird's-eye cell that it sees."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import boxwright as bw
from boxwright.extend import detectors as parts

SIZE = 320, 96  # of the images, as the network takes them


class FusionSettings(parts.CenterPointConfig, frozen=True, kw_only=True, tag="fusion"):
    sensors = "lidar", "camera"
    recipe_keys = *parts.SCENE_KEYS, "data.point_fields"
    image_channels: int = 16


class Fusion(nn.Module):
    def __init__(self, config, point_fields):
        super().__init__()
        self.config = config
        self.point_fields = point_fields
        self.lidar = parts.CenterPoint(config, point_fields)
        width = config.image_channels
        self.image = nn.Sequential(
            nn.Conv2d(3, width, 4, 4), nn.ReLU(), nn.Conv2d(width, self.lidar.neck.out_channels, 1)
        )
        x0, y0, z0, x1, y1, z1 = config.point_range
        rows, columns = config.map_grid.shape
        x = x0 + (torch.arange(columns) + 0.5) * (x1 - x0) / columns
        y = y0 + (torch.arange(rows) + 0.5) * (y1 - y0) / rows
        axes = torch.broadcast_tensors(x, y[:, None], torch.tensor((z0 + z1) / 2), torch.ones(()))
        self.register_buffer("centres", torch.stack(axes, -1))  # (rows, columns, 4)

    def maps(self, points, image, matrix, dtype):
        """The heat logits, and a function that gives the box codes at some cells."""
        features, _ = self.lidar.features(points, dtype)
        places = self.centres @ matrix[:, None].mT
        grid = (places[..., :2] / places[..., 2:].clamp(min=0.1)).clamp(-2, 2)
        seen = self.image(image.permute(0, 3, 1, 2).float() / 255 - 0.5)
        seen = functional.grid_sample(seen, grid, align_corners=False)
        seen = seen * (places[:, None, :, :, 2] > 0.1)
        logits, shared = self.lidar.head(features + seen.to(dtype))
        return logits, partial(self.lidar.head.boxes, shared)


def view_of(frame):
    """The first camera's image, and the (3, 4) matrix that projects into it, from -1 to 1."""
    if not frame.cameras:
        raise bw.InputError(f"frame {frame.id} has no camera")
    camera = next(iter(frame.cameras.values()))
    width, height = camera.size
    smaller = np.diag([SIZE[0] / width, SIZE[1] / height, 1])
    square = np.array([[2 / width, 0, -1], [0, 2 / height, -1], [0, 0, 1]])
    image = parts.warped(camera, f"the camera of frame {frame.id}", smaller, SIZE)
    return image, (square @ camera.image_from_lidar).astype(np.float32)


class Batch(NamedTuple):
    points: Tensor
    images: Tensor
    matrices: Tensor
    boxes: Tensor
    labels: Tensor


class FusionBatches(parts.ShuffledBatches):
    batch_type = Batch

    def batch(self, step):
        clouds, images, matrices, labelled = zip(*map(self.sample, self.numbers(step)), strict=True)
        arrays = parts.padded_points(clouds), np.stack(images), np.stack(matrices)
        return Batch(*map(torch.from_numpy, (*arrays, *parts.padded_boxes(labelled))))

    def sample(self, number):
        frame, rng, _ = self.draw(number)
        data = self.recipe.data
        move = parts.random_move(self.recipe.augment, rng)
        points = data.points(frame, data.fields_of(self.dataset)).copy()
        points[:, :3] = parts.transform_points(move, points[:, :3])
        image, matrix = view_of(frame)
        boxes = parts.move_boxes(data.labels(frame.boxes, self.recipe.model.classes), move)
        return points, image, (matrix @ np.linalg.inv(move)).astype(np.float32), boxes


class FusionObjective(parts.Objective):
    batch_type = Batch

    def __call__(self, batch):
        criterion = self.model.lidar.criterion
        targets = criterion.targets(batch.boxes, batch.labels)
        logits, codes_at = self.model.maps(batch.points, batch.images, batch.matrices, self.dtype)
        cells = targets.cells.flatten(1)[:, None].expand(-1, len(self.model.config.groups), -1)
        return {k: term.sum() for k, term in criterion(logits, codes_at(cells), targets).items()}


class FusionNetwork(parts.Network):
    inputs = "points", "image", "matrix"
    dynamic_axes = {"points": 1}  # noqa: RUF012

    def forward(self, points, image, matrix):
        return tuple(self.model.lidar.decoder(*self.model.maps(points, image, matrix, self.dtype)))

    def example_inputs(self, seed, cameras):
        random = torch.Generator().manual_seed(seed)
        image = torch.randint(256, (1, SIZE[1], SIZE[0], 3), generator=random, dtype=torch.uint8)
        ahead = torch.tensor([[[0.0, -1, 0, 0], [0, 0, -3, 0], [1, 0, 0, 0]]])
        return [
            parts.example_scan(self.model.config, self.model.point_fields, seed)[None],
            image,
            ahead,
        ]


class FusionDetector(parts.SingleFrameDetector):
    def inputs(self, frame):
        return parts.padded_points([frame.points])[0], *view_of(frame)


class FusionMethod(parts.Method):
    settings_type = FusionSettings

    def build(self):
        return Fusion(self.config, len(self.point_fields))

    def batches(self, dataset, seed, world, device):
        return FusionBatches(dataset, self.recipe, seed, world)

    def objective(self, model, dtype):
        return FusionObjective(model, dtype)

    def network(self, model, dtype):
        return FusionNetwork(model, dtype)

    def detector(self, model, options):
        return FusionDetector(self, model, options)
