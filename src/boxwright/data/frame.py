"""One moment of sensor data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from boxwright.errors import require
from boxwright.geometry import Array, Boxes, Camera

Reader: TypeAlias = Callable[[int, bool], Array]  # takes `sweeps` and `drop_near`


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

    def read_points(self, sweeps: int = 10, drop_near: bool = False) -> Array:
        """The frame's own scan merged with those before it, up to `sweeps` in all.

        Earlier scans lose the points within 1 m of the sensor in both x and y, and with
        `drop_near` the frame's own does too. A frame with no earlier scans, as in KITTI, gives
        `points` whatever the arguments.
        """
        source, clouds = vars(self)["_source"], vars(self)["_clouds"]
        if not callable(source):
            return source
        if (sweeps, drop_near) not in clouds:
            clouds[sweeps, drop_near] = source(sweeps, drop_near)
        return clouds[sweeps, drop_near]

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
