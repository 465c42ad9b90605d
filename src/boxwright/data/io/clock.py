"""The unit of a dataset's timestamps."""

from pathlib import Path

import numpy as np

from boxwright.data.io.description import TimeUnit
from boxwright.errors import InputError
from boxwright.geometry import Array

SECONDS: dict[TimeUnit, float] = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
SHORTEST_GAP, LONGEST_GAP = 1e-3, 8.0  # seconds between the frames of a usual sensor
LATEST = 1e10  # seconds; a greater time is in a smaller unit
_UNIX_TIMES = 9e8, 4e9  # seconds: the years 1998 to 2096


def time_unit(times: Array, scenes: Array, usual: TimeUnit, source: Path, toml: Path) -> TimeUnit:
    """The layout's `usual` unit if the gaps confirm it, or the one in which they are Unix times."""
    order = np.lexsort((times, scenes))
    gaps = np.diff(times[order])[scenes[order][1:] == scenes[order][:-1]]
    gap = float(np.median(gaps)) if gaps.any() else None
    first = float(times.min()) if len(times) else 0

    def fits(unit: TimeUnit, longest: float) -> bool:
        return gap is None or SHORTEST_GAP <= gap * SECONDS[unit] <= longest

    if fits(usual, LONGEST_GAP) and abs(first) * SECONDS[usual] < LATEST:
        return usual
    for unit, seconds in SECONDS.items():
        # A count of microseconds since switching on soon looks like Unix seconds.
        longest = 30 if unit == "s" else 3600
        if _UNIX_TIMES[0] < first * seconds < _UNIX_TIMES[1] and fits(unit, longest):
            return unit
    raise InputError(
        f"{source}: its timestamps start at {first:g} and are {gap or 0:g} apart, which leaves "
        f'their unit open. Give it in {toml}, as time_unit = "s", "ms", "us" or "ns"'
    )
