"""A trained multi-camera model, and the memory that its caller carries from frame to frame."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from boxwright.data import Dataset, Frame
from boxwright.data.io.clock import LONGEST_GAP
from boxwright.detectors.sparsedrive.inputs import framed, framing_of
from boxwright.engine.inference.detector import Detector, RunOptions
from boxwright.engine.inference.network import FOUND, Exported
from boxwright.engine.method import Method
from boxwright.errors import require
from boxwright.geometry import Array, Boxes
from boxwright.models.sparsedrive.config import SparseDriveConfig
from boxwright.models.sparsedrive.memory import Memory
from boxwright.models.sparsedrive.model import SparseDrive

_LONGEST_FIRST_GAP = 30.0  # seconds: the milliseconds between frames at 30 Hz are more


@dataclass(frozen=True)
class StreamMemory:
    """What `step` returns for the next call. It is never changed, so it can be used again."""

    queries: Memory
    frame: Frame  # only its scene, time and pose
    in_seconds: bool = False  # whether a short gap has shown that of the stream's times


class MultiViewDetector(Detector):
    def __init__(
        self,
        method: Method[SparseDriveConfig, SparseDrive],
        model: SparseDrive | Exported,
        options: RunOptions,
    ) -> None:
        super().__init__(method, model, options)
        config = method.config
        self._framing = framing_of(config)
        self._cameras = model.cameras if isinstance(model, Exported) else 0
        blank = Memory.blank(1, config.memory.size, config.channels)
        self._blank = Memory(*(values.to(self.device) for values in blank))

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
        require(isinstance(memory, StreamMemory | None), "memory is what the last step returned")
        if memory and not memory.in_seconds:
            gap = frame.motion_since(memory.frame)[1]
            require(
                not gap > _LONGEST_FIRST_GAP,
                f"frame {frame.id} comes {gap:g} after the last; timestamps must be in seconds. "
                "After a real pause, pass no memory",
            )
        return self._step(frame, framed(frame, self._framing), memory, tracks)

    def detect_all(self, dataset: Dataset, tracks: bool = False) -> Iterator[Boxes]:
        memory = None
        for frame, views in self._read(dataset, partial(framed, framing=self._framing)):
            boxes, memory = self._step(frame, views, memory, tracks)
            yield boxes

    @torch.inference_mode()
    def _step(
        self, frame: Frame, views: tuple[Array, Array], memory: StreamMemory | None, tracks: bool
    ) -> tuple[Boxes, StreamMemory]:
        if self._cameras:
            spare = self._cameras - len(frame.cameras)
            require(
                spare >= 0,
                f"frame {frame.id} has {len(frame.cameras)} cameras, but the model was exported "
                f"for up to {self._cameras}; export it with --cameras {len(frame.cameras)}",
            )
            views = tuple(np.pad(v, [(0, spare)] + [(0, 0)] * (v.ndim - 1)) for v in views)  # type: ignore[assignment]
        motion = frame.motion_since(memory.frame) if memory else (np.eye(4), np.nan)
        arrays = views[0], *(np.asarray(values, np.float32) for values in (views[1], *motion))
        inputs = (
            *(torch.from_numpy(a[None]) for a in arrays),
            *(memory.queries if memory else self._blank),
        )
        outputs = self._outputs(*inputs)
        prefix = "track_" if tracks else ""
        wanted = {name: outputs[prefix + name] for name in (*FOUND, "quality")}
        found = self._fetched(wanted | ({"ids": outputs["track_ids"]} if tracks else {}))
        found = {name: values[found["labels"] >= 0] for name, values in found.items()}
        boxes = Boxes(
            found["boxes"][:, :7],
            found["labels"],
            self.classes,
            found["scores"],
            velocities=found["boxes"][:, 7:],
            track_ids=found.get("ids"),
            quality=found["quality"],
        )
        queries = (outputs[f"next_memory_{name}"] for name in Memory._fields)
        place = Frame(
            frame.id, None, None, {}, frame.scene, frame.timestamp, frame.world_from_lidar
        )
        in_seconds = bool(memory and (memory.in_seconds or abs(motion[1]) <= LONGEST_GAP))
        return boxes, StreamMemory(Memory(*queries), place, in_seconds)
