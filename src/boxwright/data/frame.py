"""One moment of sensor data."""

from dataclasses import dataclass, field

from boxwright.geometry import Array, Boxes, Camera


@dataclass(frozen=True, eq=False)
class Frame:
    """Points and boxes share the LiDAR's frame."""

    id: str
    points: Array  # (N, F) float32, starting with x, y, z
    boxes: Boxes | None = None  # None for a frame that was never labelled
    cameras: dict[str, Camera] = field(default_factory=dict)
