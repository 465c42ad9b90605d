"""`frames.txt`: each frame's scene, time and pose."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from boxwright.data.folder.table import Columns, read_table
from boxwright.errors import require
from boxwright.geometry import Array, pose_matrices

_POSE = "x", "y", "z", "qw", "qx", "qy", "qz"
_NAMES = {name: name for name in ("id", "scene", "timestamp", *_POSE)} | {"time": "timestamp"}
_COLUMNS = Columns(_NAMES, (), ("id",), ("id", "scene"))
_LONGEST_GAP = 30.0  # seconds, for the usual gap in a scene


class Moment(NamedTuple):
    scene: str | None = None
    timestamp: float | None = None
    world_from_lidar: Array | None = None


def read_moments(path: Path) -> dict[str, Moment]:
    """By id. With times and no poses, the sensor stands still."""
    lines, numbers, texts = read_table(path, _COLUMNS)
    given = [name for name in _POSE if name in numbers]
    require(len(given) in (0, 7), f"{path}: a pose needs all of {' '.join(_POSE)}")
    require(not given or "timestamp" in numbers, f"{path}: poses need a timestamp column")
    scenes, times = texts.get("scene", [""] * len(lines)), numbers.get("timestamp")
    moments, seen = {}, set()
    for row, (line, name) in enumerate(zip(lines, texts.get("id", []), strict=True)):
        where, time, pose = f"{path}, line {line}", times[row] if times else None, None
        require(name not in moments, f"{where}: frame {name} is listed twice")
        if time is not None:
            require((scenes[row], time) not in seen, f"{where}: its scene has that timestamp twice")
            values = np.array([numbers[key][row] for key in given] or [0, 0, 0, 1, 0, 0, 0])
            require(
                abs(np.linalg.norm(values[3:]) - 1) < 0.01,
                f"{where}: qw qx qy qz are no unit quaternion",
            )
            pose = pose_matrices(values[:3], values[3:])
            seen.add((scenes[row], time))
        moments[name] = Moment(scenes[row], time, pose)
    ordered = sorted(seen)
    gaps = [b[1] - a[1] for a, b in zip(ordered, ordered[1:], strict=False) if a[0] == b[0]]  # noqa: RUF007
    require(
        not gaps or np.median(gaps) <= _LONGEST_GAP,
        f"{path}: timestamps must be in seconds, but a scene's are {np.median(gaps or 0):g} apart",
    )
    return moments
