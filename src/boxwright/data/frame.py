"""One moment of sensor data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from boxwright.data.clock import LATEST
from boxwright.data.clouds import as_rows, by_name, usual_names
from boxwright.data.intensity import Intensities
from boxwright.data.scans import stacked
from boxwright.errors import require
from boxwright.geometry import Array, Boxes, Camera, as_array, as_pose

# Takes `sweeps`, `drop_near` and the fields. It is pickled with its frame, so it holds little.
Reader: TypeAlias = Callable[[int, bool, tuple[str, ...]], Array]


class _Points:
    """A field that is given as an array, or as a function that reads one when it is first used."""

    def __get__(self, frame: "Frame | None", _: type) -> Array:
        return frame.read_points() if frame else None  # type: ignore[return-value] # the default

    def __set__(self, frame: "Frame", value: Array | Reader | None) -> None:
        source = np.empty((0, 3), np.float32) if value is None else value
        vars(frame).update(_source=source, _clouds={})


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

    def __post_init__(self) -> None:
        own, name = vars(self), f"frame {self.id}"
        if not callable(own["_source"]):
            own["_source"], own["point_fields"] = _table(own["_source"], self.point_fields, name)
            own["intensities"] = None  # the points may no longer be the dataset's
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
        self, sweeps: int = 10, drop_near: bool = False, fields: Sequence[str] = ()
    ) -> Array:
        """The frame's own scan merged with those before it, up to `sweeps` in all.

        Earlier scans lose the points within 1 m of the sensor in both x and y, and with
        `drop_near` the frame's own does too. `fields` may be any that the scan holds, and are
        `point_fields` by default. A single scan's age is 0.
        """
        source, clouds = vars(self)["_source"], vars(self)["_clouds"]
        fields = tuple(fields) or self.point_fields
        if not callable(source):
            if fields == self.point_fields or not self.point_fields:
                return source
            named = dict(zip(self.point_fields, as_array(source, "points").T, strict=False))
            return stacked(usual_names(named, f"frame {self.id}"), fields, f"frame {self.id}")
        require(fields[:3] in ((), ("x", "y", "z")), "fields must start with x, y and z")
        if (sweeps, drop_near, fields) not in clouds:
            clouds[sweeps, drop_near, fields] = source(sweeps, drop_near, fields)
        return clouds[sweeps, drop_near, fields]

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
        if points.dtype.names:
            named = usual_names(by_name(points), name)
            fields = (*"xyz", *(own for own in named if own not in ("x", "y", "z")))
            points = stacked(named, fields, name)
        elif points.ndim != 2:
            points = as_rows(points, name)
    elif points.ndim == 3:
        points = points.flatten(0, 1)
    return points, tuple(fields)
