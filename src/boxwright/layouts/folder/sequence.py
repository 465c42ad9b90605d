"""The order of a folder's frames, and `frames.txt`: each one's scene, time and pose."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import numpy as np

from boxwright.data.dataset import Moment
from boxwright.data.io.clock import SECONDS, time_unit
from boxwright.data.io.description import NAME, TimeUnit
from boxwright.data.io.table import Columns, read_table
from boxwright.errors import require
from boxwright.geometry import pose_matrices

_POSE = "x", "y", "z", "qw", "qx", "qy", "qz"
_NAMES = {name: name for name in ("id", "scene", "timestamp", *_POSE)} | {"time": "timestamp"}
_COLUMNS = Columns(_NAMES, (), ("id",), ("id", "scene"))


def read_moments(path: Path, unit: TimeUnit | None = None) -> dict[str, Moment]:
    """By id. With times and no poses, the sensor stands still."""
    lines, numbers, texts = read_table(path, _COLUMNS)
    given = [name for name in _POSE if name in numbers]
    require(len(given) in (0, 7), f"{path}: a pose needs all of {' '.join(_POSE)}")
    require(not given or "timestamp" in numbers, f"{path}: poses need a timestamp column")
    scenes, times = texts.get("scene", [""] * len(lines)), numbers.get("timestamp")
    moments = {}
    seen = set()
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
    if not times:
        return moments
    numbered = np.unique(scenes, return_inverse=True)[1]
    seconds = SECONDS[unit or time_unit(np.array(times), numbered, "s", path, path.with_name(NAME))]
    return {
        name: moment._replace(timestamp=time * seconds)
        for (name, moment), time in zip(moments.items(), times, strict=True)
    }


def require_rate(moments: Iterable[Moment], rate: float, path: Path) -> None:
    """That the timestamps, which are used where there are any, fit a declared `frame_rate`."""
    times = sorted((own.scene, own.timestamp) for own in moments if own.timestamp is not None)
    gaps = [late - early for (one, early), (other, late) in pairwise(times) if one == other]
    gap = float(np.median(gaps)) if gaps else 1 / rate
    require(
        2 / 3 < gap * rate < 3 / 2,
        f"{path}: its timestamps are {gap:g} s apart, but {NAME} has frame_rate = {rate:g}. Take "
        "out the one that is wrong, or declare their time_unit",
    )


def in_order(paths: Sequence[Path]) -> list[Path]:
    """By the numbers in their names, so that 10 follows 9, and the time 4.25 comes before 4.3."""
    fractions = [found for path in paths for found in re.findall(r"\d\.(\d+)(?![.\d])", path.stem)]
    # Among fractions of several lengths, one that ends in 0 counts on: 1.9, 1.10, 1.11.
    counting = len(set(map(len, fractions))) > 1 and any(re.match(r".+0$", f) for f in fractions)
    number = re.compile(r"(\d+)" if counting else r"(\d+(?:\.\d+(?!\.?\d))?)")

    def key(path: Path) -> list[str | Decimal]:
        parts = number.split(path.name)
        return [Decimal(part) if place % 2 else part for place, part in enumerate(parts)]

    return sorted(paths, key=key)
