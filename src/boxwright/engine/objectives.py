"""What a training step minimises: a model's losses on one batch."""

import torch
from torch import Tensor, nn

from boxwright.engine.camera_inputs import tinted
from boxwright.models.sparsedrive.denoising import Noisy
from boxwright.models.sparsedrive.memory import Memory, Motion
from boxwright.models.sparsedrive.model import Labels, SparseDrive, Views


class Objective:
    """For a model that takes the batch as it is. `state` is carried on, and is in checkpoints."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self.state: dict[str, Tensor] = {}

    def __call__(self, *batch: Tensor) -> dict[str, Tensor]:
        return self.model.losses(*batch, self.dtype)  # type: ignore[operator]


class MonoObjective(Objective):
    """Colours the images on the device."""

    def __call__(self, *batch: Tensor) -> dict[str, Tensor]:
        return super().__call__(tinted(*batch[:2]), *batch[2:])


class CameraObjective(Objective):
    """Colours and masks the images on the device, and keeps each slot's memory."""

    model: SparseDrive

    def __init__(self, model: SparseDrive, dtype: torch.dtype, slots: int) -> None:
        super().__init__(model, dtype)
        memory, noisy = model.blank_memory(slots)
        for kind, blank in {"memory": memory._asdict(), "noisy": noisy._asdict()}.items():
            for name, values in blank.items():
                self.state[f"{kind}.{name}"] = values.to(model.head.anchors.device)

    def __call__(self, *batch: Tensor) -> dict[str, Tensor]:
        images, tints, matrices, depths, focal_lengths, columns, rows, *others = batch
        shown = ~(rows[:, None, :, None, None] & columns[:, None, None, :, None])
        views = Views(tinted(images, tints).mul_(shown), matrices)
        motion, truth = Motion(*others[:2]), Labels(*others[2:], depths, focal_lengths)  # type: ignore[call-arg]
        held, split = [values.clone() for values in self.state.values()], len(Memory._fields)
        past = Memory(*held[:split]), Noisy(*held[split:])
        terms, (memory, noisy) = self.model.losses(views, motion, truth, past, self.dtype)
        for place, values in zip(self.state.values(), (*memory, *noisy), strict=True):
            place.copy_(values)
        return terms
