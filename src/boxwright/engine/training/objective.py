"""What a training step minimises: a model's losses on one batch."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from boxwright.detectors.images import transform_colours
from boxwright.detectors.centerpoint.batches import capacity_of
from boxwright.engine.recipe import TrainConfig
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.centerpoint.second_stage import SecondStage
from boxwright.models.layers import frozen
from boxwright.models.sparsedrive.denoising import Noisy
from boxwright.models.sparsedrive.memory import Memory, Motion
from boxwright.models.sparsedrive.model import Labels, SparseDrive, Views


class Objective:
    """For a model that takes the batch as it is.

    `state` is carried on, and is in checkpoints. It has a row for each frame of a step, and `rows`
    are those of the pass in hand.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self.state: dict[str, Tensor] = {}
        self.rows = slice(None)

    def __call__(self, *batch: Tensor) -> dict[str, Tensor]:
        return self.model.losses(*batch, self.dtype)  # type: ignore[operator]

    def advance(self, config: TrainConfig, progress: float) -> None:
        """Prepare for the step that ends this share of the run."""
        if self.model.training and progress > config.batch_norm_until:
            self.model.eval()

    def mode(self) -> Hashable:
        """All that decides a step's work, other than tensors. A graph serves one mode."""
        return self.model.training

    def own_decay(self) -> list[tuple[Tensor, float]]:
        """Views of weights that decay further, each with its rate."""
        return []


class PointObjective(Objective):
    """CenterPoint's first stage. A batch may end with its voxels' `capacity_inputs`."""

    model: CenterPoint

    def __init__(self, model: CenterPoint, dtype: torch.dtype, config: TrainConfig) -> None:
        super().__init__(model, dtype)
        self.config, self.heat_only = config, False

    def __call__(self, *batch: Tensor) -> dict[str, Tensor]:
        points, boxes, labels = batch[:3]
        capacity = capacity_of(batch[3:])
        return self.model.losses(points, boxes, labels, self.dtype, capacity, self.heat_only)

    def advance(self, config: TrainConfig, progress: float) -> None:
        super().advance(config, progress)
        self.heat_only = progress <= config.heat_until

    def mode(self) -> Hashable:
        return super().mode(), self.heat_only

    def own_decay(self) -> list[tuple[Tensor, float]]:
        rate = self.config.offset_decay
        return [(weights, rate) for weights in self.model.head.offset_weights() if rate]


class SecondStageObjective(Objective):
    """Trains only the second stage, on what a frozen copy of the first one finds."""

    model: SecondStage

    def __init__(self, model: CenterPoint, dtype: torch.dtype) -> None:
        assert model.second_stage is not None
        super().__init__(model.second_stage, dtype)
        self.first = frozen(model, dtype)

    def __call__(self, *batch: Tensor) -> dict[str, Tensor]:
        points, boxes, labels = batch[:3]
        found, features = self.first.proposals(points, self.dtype, capacity_of(batch[3:]))
        return self.model.losses(features, found, boxes, labels)


class MonoObjective(Objective):
    """Colours the images on the device."""

    def __call__(self, *batch: Tensor) -> dict[str, Tensor]:
        return super().__call__(transform_colours(*batch[:2]), *batch[2:])


class MultiViewObjective(Objective):
    """Colours and masks the images on the device, and keeps each slot's memory."""

    model: SparseDrive

    def __init__(self, model: SparseDrive, dtype: torch.dtype, slots: int) -> None:
        super().__init__(model, dtype)
        memory, noisy = model.blank_memory(slots)
        for kind, blank in {"memory": memory._asdict(), "noisy": noisy._asdict()}.items():
            for name, values in blank.items():
                self.state[f"{kind}.{name}"] = values.to(model.head.anchors.device)

    def __call__(self, *batch: Tensor) -> dict[str, Tensor]:
        images, colour_matrices, matrices, depths, focal_lengths, columns, rows, *others = batch
        shown = ~(rows[:, None, :, None, None] & columns[:, None, None, :, None])
        views = Views(transform_colours(images, colour_matrices).mul_(shown), matrices)
        motion, truth = Motion(*others[:2]), Labels(*others[2:], depths, focal_lengths)  # type: ignore[call-arg]
        places = [values[self.rows] for values in self.state.values()]
        held, split = [values.clone() for values in places], len(Memory._fields)
        past = Memory(*held[:split]), Noisy(*held[split:])
        terms, (memory, noisy) = self.model.losses(views, motion, truth, past, self.dtype)
        for place, values in zip(places, (*memory, *noisy), strict=True):
            place.copy_(values)
        return terms
