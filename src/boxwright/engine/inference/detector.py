"""What every trained model offers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from boxwright.data import Dataset, Frame
from boxwright.engine.devices import describe, pick_device, pick_dtype
from boxwright.engine.graphs.graph import Step
from boxwright.engine.header import Header
from boxwright.engine.memory import explaining_memory
from boxwright.engine.inference.network import Exported
from boxwright.engine.recipe import Precision
from boxwright.engine.graphs.replay import Replayed
from boxwright.errors import require
from boxwright.files import read_ahead
from boxwright.geometry import Array, Boxes
from boxwright.tracking import Tracker

_READERS = 8  # threads, to keep up with a GPU


class Detector(ABC):
    """Holds its own frozen copy of a model. On a GPU, call it from one thread at a time."""

    sensor: str  # "lidar" or "camera"
    point_fields: tuple[str, ...] = ()
    run: Step  # its network
    header: Header | None = None  # of its file
    runtime: str  # its device and precision, in words

    def __init__(
        self, classes: tuple[str, ...], device: str | torch.device | None, precision: Precision
    ) -> None:
        self.classes, self.device = classes, pick_device(device)
        self.dtype = pick_dtype(precision, self.device)
        other = "use a smaller model" if self.device.type == "cpu" else "use --device cpu"
        self._memory_advice = f"One frame is too much: stop other programs that use it, or {other}."
        self.runtime = describe(self.device, precision, chosen=device is not None)

    @abstractmethod
    def detect(self, frame: Frame) -> Boxes:
        """The boxes in one frame by itself, in its LiDAR's coordinates, best first."""

    @abstractmethod
    def detect_all(self, dataset: Dataset, tracks: bool = False) -> Iterator[Boxes]:
        """The boxes of each frame in turn. With `tracks`, they have `track_ids`."""

    @abstractmethod
    def check(self, dataset: Dataset, index: int) -> None:
        """Raise now if a file that this frame needs is missing."""

    def _use[M: nn.Module](self, model: M | Exported, network: Callable[[M], nn.Module]) -> None:
        if isinstance(model, Exported):
            self.run, self.runtime, self.device = model.run, model.runtime, torch.device("cpu")
            return
        with explaining_memory(self.device, self._memory_advice):
            self.run = Replayed(network(model).to(self.device), self.device)

    def _outputs(self, *inputs: Tensor) -> Sequence[Tensor]:
        with explaining_memory(self.device, self._memory_advice):
            return self.run(*inputs)

    def _fetched(self, tensors: Sequence[Tensor]) -> list[Array]:
        """On the host, for which it waits once."""
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        if self.device.type != "cpu":
            torch.cuda.current_stream(self.device).synchronize()
        return [tensor.numpy() for tensor in copies]

    def _linked(self, found: Iterable[tuple[Frame, Boxes]], tracks: bool) -> Iterator[Boxes]:
        """The boxes, passed through a tracker if `tracks` are wanted."""
        tracker = Tracker(longest_gap=math.inf)  # a dataset has checked its own clock
        for frame, boxes in found:
            if tracks:
                require(
                    frame.timestamp is not None, f"frame {frame.id} has no timestamp to track by"
                )
                pose = frame.timestamp or 0, frame.world_from_lidar, frame.scene
                boxes = tracker.update(boxes, *pose)
            yield boxes

    def _read[T](self, dataset: Dataset, read: Callable[[Frame], T]) -> Iterator[tuple[Frame, T]]:
        """Each frame with what `read` makes of it, a few frames ahead of the caller."""

        require(isinstance(dataset, Dataset), "detect_all takes a dataset; for frames, call detect")

        def both(index: int) -> tuple[Frame, T]:
            frame = dataset[index]
            return frame, read(frame)

        return read_ahead(both, range(len(dataset)), _READERS if self.device.type == "cuda" else 1)
