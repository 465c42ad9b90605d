"""One moment of sensor data."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from boxwright.data.io.clock import LATEST
from boxwright.data.io.clouds import as_rows, by_name, usual_names
from boxwright.data.io.intensity import Intensities
from boxwright.data.io.scans import ScanFormat, stacked
from boxwright.errors import require
from boxwright.geometry import Array, Boxes, Camera, as_array, as_pose

# Takes `sweeps`, `drop_near` and the fields. It is pickled with its frame, so it holds little.
type Reader = Callable[[int, bool, tuple[str, ...]], Array]


_USUAL_SWEEPS = 10


class _Scan:
    """A reader, and what it has read. Copies of a frame with the same points share it."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.clouds = dict[tuple[int, bool, tuple[str, ...]], Array]()
        self.lent: Array | None = None  # what `points` gave, which the caller may edit in place
        self._checksum = 0

    def read(self, *request: Any) -> Array:
        if request not in self.clouds:
            self.clouds[request] = self.reader(*request)
        return self.clouds[request]

    def lend(self, fields: tuple[str, ...]) -> Array:
        if self.lent is None:
            self.lent = self.read(_USUAL_SWEEPS, False, fields)
            self._checksum = zlib.crc32(self.lent.data)
        return self.lent

    @property
    def is_edited(self) -> bool:
        return self.lent is not None and zlib.crc32(self.lent.data) != self._checksum


class _Points:
    """A field that is given as an array, or as a function that reads one when it is first used."""

    def __get__(self, frame: "Frame | None", _: type) -> Array:
        if frame is None:
            return None  # type: ignore[return-value] # the default
        return frame._scan.lend(frame.point_fields) if frame._scan else vars(frame)["_given"]

    def __set__(self, frame: "Frame", value: Array | Reader | None) -> None:
        vars(frame)["_given"] = np.empty((0, 3), np.float32) if value is None else value


@dataclass(frozen=True, eq=False, repr=False)
class Frame:
    """Points and boxes share the LiDAR's frame. Scene, timestamp and pose are for sequences."""

    id: str
    points: _Points = _Points()
    boxes: Boxes | None = None  # None for a frame that was never labelled
    cameras: dict[str, Camera] = field(default_factory=dict)
    scene: str | None = None
    timestamp: float | None = None  # seconds
    world_from_lidar: Array | None = None  # (4, 4)
    point_fields: tuple[str, ...] = ()  # if not given, they are taken to be a model's own
    intensity_scale: float | None = None  # the brightest return's value, if that is known
    intensities: Intensities | None = None  # what its whole dataset's values show
    _scan: _Scan | None = None  # a field, so that `dataclasses.replace` carries it over

    @classmethod
    def of_scan(cls, name: str, path: Path, form: ScanFormat, **others: Any) -> Self:
        """A frame that has one scan and no sweeps, and reads it when its points are first used."""
        return cls(
            name,
            partial(_read_single_scan, form, path),
            point_fields=form.fields,
            intensity_scale=form.declared_scale,
            intensities=form.intensities,
            **others,
        )

    def __post_init__(self) -> None:
        own = vars(self)
        name = f"frame {self.id}"
        if callable(own["_given"]):
            own["_scan"] = _Scan(own.pop("_given"))
        elif not (self._scan and self._scan.lent is own["_given"]):
            own["_given"], own["point_fields"] = _table(own["_given"], self.point_fields, name)
            own.update(_scan=None, intensities=None)  # the points are no longer the dataset's
        if self.world_from_lidar is not None:
            own["world_from_lidar"] = as_pose(self.world_from_lidar, "world_from_lidar")
        require(isinstance(self.cameras, dict), f"{name}: cameras is a dict of them, by name")
        require(
            self.timestamp is None or not abs(self.timestamp) >= LATEST,
            f"{name}: its timestamp of {self.timestamp} must be in seconds",
        )
        require(
            self.intensity_scale is None or 0 < self.intensity_scale < np.inf,
            f"{name}: intensity_scale must be above 0",
        )

    def read_points(
        self, sweeps: int = _USUAL_SWEEPS, drop_near: bool = False, fields: Sequence[str] = ()
    ) -> Array:
        """The frame's own scan merged with those before it, up to `sweeps` in all.

        Earlier scans lose the points within 1 m of the sensor in both x and y, and with
        `drop_near` the frame's own does too. `fields` may be any that the scan holds, and are
        `point_fields` by default. A single scan's age is 0.
        """
        fields, name = tuple(fields) or self.point_fields, f"frame {self.id}"
        require(fields[:3] in ((), ("x", "y", "z")) or not self._scan, "fields start with x, y, z")
        is_usual = (sweeps, drop_near) == (_USUAL_SWEEPS, False)
        if self._scan and ((is_usual and fields == self.point_fields) or not self.is_edited):
            return self._scan.read(sweeps, drop_near, fields)
        require(
            is_usual or not self._scan or "age" not in self.point_fields,
            f"{name}: its points were edited, but other sweeps are asked for. Edit what "
            f"read_points({sweeps}, {drop_near}) gives, and pass that",
        )
        if fields == self.point_fields or not self.point_fields:
            return self.points
        named = dict(zip(self.point_fields, as_array(self.points, name).T, strict=False))
        return stacked(usual_names(named, name), fields, name)

    @property
    def is_edited(self) -> bool:
        """Whether the `points` that it read have been changed in place."""
        return bool(self._scan and self._scan.is_edited)

    def motion_since(self, earlier: "Frame") -> tuple[Array, float]:
        """The (4, 4) transform from that frame's coordinates to ours, and the seconds since.

        The seconds are NaN if the scenes differ, or if neither frame is part of a sequence.
        """
        times, poses = (
            (self.timestamp, earlier.timestamp),
            (self.world_from_lidar, earlier.world_from_lidar),
        )
        if self.scene != earlier.scene or all(value is None for value in (*times, *poses)):
            return np.eye(4), np.nan
        require(
            all(value is not None and np.isfinite(value).all() for value in (*times, *poses)),
            f"frames {earlier.id} and {self.id} each need a finite timestamp and world_from_lidar",
        )
        return np.linalg.inv(poses[0]) @ poses[1], times[0] - times[1]  # type: ignore[arg-type, operator]

    def __repr__(self) -> str:
        boxes = "no labels" if self.boxes is None else f"{len(self.boxes)} boxes"
        return f"<Frame {self.id}: {boxes}, cameras {', '.join(self.cameras) or 'none'}>"


def _table(points: Any, fields: Sequence[str], name: str) -> tuple[Any, tuple[str, ...]]:
    """(N, F) points and their fields, from an organised or a structured array too."""
    if not hasattr(points, "detach"):  # a tensor stays on its device
        points = as_array(points, f"{name}: its points")
    if getattr(points.dtype, "names", None):
        named = usual_names(by_name(points), name)
        fields = (*"xyz", *(own for own in named if own not in ("x", "y", "z")))
        return stacked(named, fields, name), tuple(fields)
    require(
        points.ndim != 3 or not 2 <= len(points) <= 8,
        f"{name}: points of shape {tuple(points.shape)} could be a batch. Give one scan, (N, F)",
    )
    if points.ndim != 2:
        points = as_rows(as_array(points, name), name)
    return points, tuple(fields)


def _read_single_scan(
    form: ScanFormat, path: Path, sweeps: int, drop_near: bool, fields: Sequence[str]
) -> Array:
    return form.read(path, fields)
