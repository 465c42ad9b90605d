"""What every trained model offers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from boxwright.data import Dataset, Frame
from boxwright.data.augment.images import require_image
from boxwright.data.ground import SURVEYED
from boxwright.engine.devices import describe, pick_device, pick_dtype
from boxwright.engine.graphs.graph import Step
from boxwright.engine.graphs.replay import Replayed
from boxwright.engine.header import Header
from boxwright.engine.inference.levelling import (
    Levelling,
    Mount,
    Mounting,
    Move,
    levelled,
    restored,
)
from boxwright.engine.inference.network import FOUND, Exported, Network
from boxwright.engine.inference.points import PointReader, sample_of
from boxwright.engine.memory import explaining_memory
from boxwright.engine.recipe import Precision
from boxwright.errors import require
from boxwright.files import read_ahead
from boxwright.geometry import Array, Boxes
from boxwright.omissions import Reason, record
from boxwright.tracking import Tracker

if TYPE_CHECKING:
    from boxwright.engine.method import Method

_READERS = 8  # threads, to keep up with a GPU
_NOT_FINITE = Reason(
    "not-finite",
    "boxes are left out, since the model gave a value that is not finite",
    "Check its weights and its decoding.",
    fatal=1.0,
)


class RunOptions(NamedTuple):
    device: str | torch.device | None = None
    precision: Precision = "auto"
    flip: bool = False  # test-time augmentation
    intensity_scale: float = 0.0  # the brightest return's value in training; 0 if not known
    trained_ground: Sequence[float] = ()  # where it was in training, if that is known
    ground: Mounting = "auto"


class Detector(ABC):
    """Holds its own frozen copy of a model. On a GPU, call it from one thread at a time."""

    can_flip = False
    run: Step  # its network
    header: Header | None = None  # of its file
    runtime: str  # its device and precision, in words

    def __init__(
        self, method: "Method[Any, Any]", model: nn.Module | Exported, options: RunOptions
    ) -> None:
        require(
            not options.flip or (self.can_flip and not isinstance(model, Exported)),
            "the flip test is for a CenterPoint that has not been exported",
        )
        self.config = method.config
        self.classes: tuple[str, ...] = method.config.classes
        self.sensors: tuple[str, ...] = method.config.sensors
        self.sensor = self.sensors[0]
        self.point_fields = method.point_fields
        self.intensity_scale = options.intensity_scale
        self._points = PointReader(method.recipe, self.point_fields, self.intensity_scale)
        self._levelling = Levelling(options.trained_ground, options.ground)
        self.device = pick_device(options.device)
        self.dtype = pick_dtype(options.precision, self.device)
        other = "use a smaller model" if self.device.type == "cpu" else "use --device cpu"
        self._memory_advice = f"One frame is too much: stop other programs that use it, or {other}."
        self.runtime = describe(self.device, options.precision, chosen=options.device is not None)
        if isinstance(model, Exported):
            self.run = model.run
            self.runtime = model.runtime
            self.device = torch.device("cpu")
            self._output_names = model.outputs
            return
        with explaining_memory(self.device, self._memory_advice):
            network = self._network(method, model, options).to(self.device)
        self.run = Replayed(network, self.device)
        self._output_names = network.outputs

    @abstractmethod
    def detect(self, frame: Frame) -> Boxes:
        """The boxes in one frame by itself, in its LiDAR's coordinates, best first."""

    @abstractmethod
    def detect_all(self, dataset: Dataset, tracks: bool = False) -> Iterator[Boxes]:
        """The boxes of each frame in turn. With `tracks`, they have `track_ids`."""

    @property
    def model_from_scan(self) -> Move:
        """The (4, 4) motion by which scans were last levelled, or None if they were left alone."""
        return self._levelling.latest

    def survey(self, dataset: Dataset) -> Mount | None:
        """Find the ground, once for a dataset and any part of it."""
        require(isinstance(dataset, Dataset), "detect_all takes a dataset; for frames, call detect")
        scans = (frame.read_points(1) for frame in dataset.sample(SURVEYED))
        return self._levelling.survey((dataset.folder, dataset.split), dataset.ids, scans)

    def detect_scans(self, frames: Iterable[Frame], sample: Sequence[Frame]) -> Iterator[Boxes]:
        """The boxes of loose scans, whose ground is found in the `sample` of them."""
        scans = (frame.read_points(1) for frame in sample)
        mount = self._levelling.survey(object(), [frame.id for frame in sample], scans)
        return (self._detect_mounted(frame, mount) for frame in frames)

    def _detect_mounted(self, frame: Frame, mount: Mount | None) -> Boxes:
        return self.detect(frame)

    def check(self, dataset: Dataset, index: int) -> None:
        """Raise now if a file that this frame needs is missing."""
        if "lidar" in self.sensors:
            dataset.check_scans(index, self._points.data.sweeps)
        if "camera" in self.sensors:
            for name, camera in dataset[index].cameras.items():
                require_image(camera, f"camera {name} of frame {dataset.ids[index]}")

    def _network(self, method: "Method[Any, Any]", model: Any, options: RunOptions) -> Network:
        return method.network(model, self.dtype)

    def _as_frame(self, given: Any) -> Frame:
        if isinstance(given, Frame):
            return given
        require(
            "camera" not in self.sensors, "a camera model takes a Frame with a camera, not points"
        )
        return Frame("of bare points", given)

    def _outputs(self, *inputs: Tensor) -> dict[str, Tensor]:
        with explaining_memory(self.device, self._memory_advice):
            return dict(zip(self._output_names, self.run(*inputs), strict=False))

    def _fetched(self, outputs: Mapping[str, Tensor]) -> dict[str, Array]:
        """The first frame's rows, on the host, for which it waits once."""
        copies = {name: tensor.to("cpu", non_blocking=True) for name, tensor in outputs.items()}
        if self.device.type != "cpu":
            torch.cuda.current_stream(self.device).synchronize()
        return {name: tensor.numpy()[0] for name, tensor in copies.items()}

    def _best_first(self, frame: Frame, found: Mapping[str, Array]) -> Boxes:
        require(
            [found[name].ndim for name in FOUND] == [2, 1, 1] and found["boxes"].shape[1] in (7, 9),
            "a network must give boxes (1, K, 7) or (1, K, 9), scores (1, K) and labels (1, K)",
        )
        order = np.argsort(-found["scores"], kind="stable")
        order = order[found["labels"][order] >= 0]
        boxes, scores, labels = (found[name][order] for name in FOUND)
        finite = np.isfinite(boxes[:, :7].sum(1) + scores)
        record(_NOT_FINITE, f"frame {frame.id}", len(order) - finite.sum(), len(order))
        boxes, scores, labels = boxes[finite], scores[finite], labels[finite]
        velocities = boxes[:, 7:] if boxes.shape[1] > 7 else None
        return Boxes(np.ascontiguousarray(boxes[:, :7]), labels, self.classes, scores, velocities)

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


class SingleFrameDetector(Detector):
    """For a network that has no memory. It needs only `inputs`."""

    @abstractmethod
    def inputs(self, frame: Frame) -> Sequence[Array]:
        """The network's, without their batch axis. A dataset's are made ahead, in other threads.

        For a model with a LiDAR, `frame.points` have its fields, sweeps and intensity scale.
        """

    def boxes(self, frame: Frame, found: Mapping[str, Array]) -> Boxes:
        """From the network's outputs, which by default are in the LiDAR's frame."""
        return self._best_first(frame, found)

    def detect(self, frame: Frame | Tensor | ArrayLike) -> Boxes:
        frame = self._as_frame(frame)
        has_points = "lidar" in self.sensors
        move = self._levelling.follow(self._points.checked(frame)) if has_points else None
        return restored(self._detect(frame, self._prepared(frame, move)), move)

    def detect_all(self, dataset: Dataset, tracks: bool = False) -> Iterator[Boxes]:
        prepared = self._read(dataset, partial(self._mounted, mount=self.survey(dataset)))
        found = ((frame, restored(self._detect(frame, x), move)) for frame, (x, move) in prepared)
        return self._linked(found, tracks)

    def _detect_mounted(self, frame: Frame, mount: Mount | None) -> Boxes:
        inputs, move = self._mounted(frame, mount)
        return restored(self._detect(frame, inputs), move)

    def _mounted(self, frame: Frame, mount: Mount | None) -> tuple[Sequence[Array] | None, Move]:
        move = (
            self._levelling.surveyed(mount, self._points.checked(frame), frame.id)
            if mount
            else None
        )
        return self._prepared(frame, move), move

    def _prepared(self, frame: Frame, move: Move) -> Sequence[Array] | None:
        """None if there is nothing to look at."""
        if "lidar" not in self.sensors:
            return self.inputs(frame)
        reader = self._points
        given = levelled(reader.checked(frame).detach().float().cpu(), move)
        points = reader.scaled(given, reader.gain(sample_of(given), frame)).numpy()
        points = points[np.isfinite(points).all(axis=1)]
        if self.sensors == ("lidar",) and not self.config.holds(points).any():
            return None
        described: Any = {
            "point_fields": self.point_fields,
            "intensity_scale": self.intensity_scale or None,
        }
        return self.inputs(replace(frame, points=points, **described))

    @torch.inference_mode()
    def _detect(self, frame: Frame, inputs: Sequence[Array] | None) -> Boxes:
        if inputs is None:
            return Boxes(np.empty((0, 7)), np.empty(0, int), self.classes, np.empty(0))
        outputs = self._outputs(*(torch.from_numpy(values[None]) for values in inputs))
        return self.boxes(frame, self._fetched(outputs))
