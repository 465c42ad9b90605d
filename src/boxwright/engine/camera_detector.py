"""A trained multi-camera model, and the memory that its caller carries from frame to frame."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from boxwright.data import Dataset, Frame
from boxwright.data.images import require_image
from boxwright.engine.camera_inputs import framed, framing_of, standardising, tinted
from boxwright.engine.detector import Detector
from boxwright.engine.recipe import Precision
from boxwright.engine.replay import replayed
from boxwright.errors import require
from boxwright.geometry import Array, Boxes
from boxwright.models.layers import frozen
from boxwright.models.sparsedrive.memory import Memory, Motion
from boxwright.models.sparsedrive.model import SparseDrive, Views


@dataclass(frozen=True)
class StreamMemory:
    """What `step` returns for the next call. It is never changed, so it can be used again."""

    queries: Memory
    frame: Frame  # only its scene, time and pose


class CameraDetector(Detector):
    sensor = "camera"

    def __init__(
        self,
        model: SparseDrive,
        device: str | torch.device | None = None,
        precision: Precision = "auto",
    ) -> None:
        super().__init__(model.config.classes, device, precision)
        self._model, self._framing = (
            frozen(model, self.dtype).to(self.device),
            framing_of(model.config),
        )
        self._blank = Memory(*(values.to(self.device) for values in model.blank_memory(1)[0]))
        self._tint = torch.tensor(standardising(), dtype=torch.float32, device=self.device)
        self._runs = [
            replayed(partial(self.network, tracks), self.device) for tracks in (False, True)
        ]

    def detect(self, frame: Frame) -> Boxes:
        return self.step(frame)[0]

    def step(
        self, frame: Frame, memory: StreamMemory | None = None, tracks: bool = False
    ) -> tuple[Boxes, StreamMemory]:
        """The frame's boxes, best first, and the memory to pass with the next frame.

        The memory is forgotten at a new scene, or after a gap in time. With `tracks`, each query
        is reported at most once, only if it is probable enough, and with its track id.
        """
        require(isinstance(frame, Frame), "a camera model takes a Frame with cameras, not points")
        return self._step(frame, framed(frame, self._framing), memory, tracks)

    def detect_all(self, dataset: Dataset, tracks: bool = False) -> Iterator[Boxes]:
        memory = None
        for frame, views in self._read(dataset, partial(framed, framing=self._framing)):
            boxes, memory = self._step(frame, views, memory, tracks)
            yield boxes

    def check(self, dataset: Dataset, index: int) -> None:
        for name, camera in dataset[index].cameras.items():
            require_image(camera, f"camera {name} of frame {dataset.ids[index]}")

    def network(
        self, tracks: bool, images: Tensor, matrices: Tensor, *others: Tensor
    ) -> Sequence[Tensor]:
        """One step on tensors alone: the fields of `Views`, `Motion` and `Memory`, images as bytes.

        Returns the boxes' fields side by side, and then the next memory's.
        """
        views = Views(tinted(images, self._tint.expand(*images.shape[:2], 3, 4)), matrices)
        past = Motion(*others[:2]), Memory(*others[2:])
        found, ids, memory = self._model(views, *past, self.dtype, tracks)
        floats = torch.cat([found.boxes, found.scores[..., None], found.quality], -1)
        return floats[0], torch.stack([found.labels[0], ids[0]]), *memory

    @torch.inference_mode()
    def _step(
        self, frame: Frame, views: tuple[Array, Array], memory: StreamMemory | None, tracks: bool
    ) -> tuple[Boxes, StreamMemory]:
        motion = frame.motion_since(memory.frame) if memory else (np.eye(4), np.nan)
        arrays = views[0], *(np.asarray(values, np.float32) for values in (views[1], *motion))
        inputs = (
            *(torch.from_numpy(a[None]) for a in arrays),
            *(memory.queries if memory else self._blank),
        )
        floats, integers, *queries = self._runs[tracks](*inputs)
        values, (labels, ids) = floats.cpu().numpy(), integers.cpu().numpy()
        boxes = Boxes(
            *(values[:, :7], labels, self.classes, values[:, 9], values[:, 7:9]),
            track_ids=ids + 1 if tracks else None,
            quality=values[:, 10:],
        )
        place = Frame(
            frame.id, None, None, {}, frame.scene, frame.timestamp, frame.world_from_lidar
        )
        return boxes[labels >= 0], StreamMemory(Memory(*queries), place)
