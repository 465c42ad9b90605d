"""What a headerless scan's values show of its columns. Its size alone never decides."""

import numpy as np

from boxwright.geometry import Array

MOST_VALUES = 50_400  # that are worth looking at
_LEAST_VALUES = 600
_COUNTS = range(3, 17)
_MOST_SWEEPS, OLDEST = 40, 30.0  # in a merged scan, and the seconds that they span


def holds_floats(values: Array) -> bool:
    """Other types, read as float32, give absurd magnitudes."""
    sizes = abs(np.nan_to_num(values))
    absurd = (sizes > 1e20) | ((sizes > 0) & (sizes < 1e-20))
    # A float32 that was widened to float64 has only three bits in its lower half.
    lower = values.view("<u4")[::2]
    widened = lower.any() and not (lower << 3).any()
    return len(values) < _LEAST_VALUES or bool(absurd.mean() < 0.05 and not widened)


def count_columns(values: Array) -> int | None:
    """Of rows that start with x, y and z, if these flat values leave only one reading.

    Columns differ in their signs, magnitudes and roundness, so these repeat with the row. They
    repeat with several rows if a sensor's beams take turns.
    """
    if len(values) < _LEAST_VALUES or not (period := _period(values)):
        return None
    block = values[: len(values) // period * period].reshape(-1, period)
    for count in (count for count in range(3, period) if period % count == 0):
        rows = block.reshape(len(block), -1, count)
        if _are_neighbours(rows):
            return count
        if _are_alike(rows):
            return None
    whole = (block[:, :3] == np.floor(block[:, :3])) & (block[:, :3] != 0)
    return period if whole.mean(0)[:2].max() < 0.15 else None


def are_ages(values: Array) -> bool:
    """Merged sweeps have a few times, in seconds from 0. A ring, a clock or a point's own time
    does not.
    """
    times, counts = np.unique(values, return_counts=True)
    few = 1 < len(times) <= _MOST_SWEEPS and counts.min() > counts.max() / 10
    return bool(few and times[0] == 0 and times[-1] <= OLDEST and (times % 1).any())


def are_rings(values: Array, x: Array, y: Array, z: Array) -> bool:
    """Beam numbers are whole, and settle a point's elevation, which an intensity does not."""
    with np.errstate(all="ignore"):
        elevations = np.arctan2(z, np.hypot(x, y), dtype=float)
    real = np.isfinite(elevations + values) & (x != 0)
    elevations = elevations[real]
    beams, members, counts = np.unique(values[real], return_inverse=True, return_counts=True)
    if not 8 <= len(beams) <= min(256, len(elevations) / 10) or (beams % 1).any():
        return False
    means = np.bincount(members, elevations) / counts
    return bool((elevations - means[members]).var() < 0.05 * elevations.var())


def _traits(values: Array) -> Array:
    sizes = abs(np.nan_to_num(values))
    return np.stack(
        [values < 0, sizes == np.floor(sizes), *(sizes > 4.0**k for k in range(-1, 4))]
    ).astype(np.float32)


def _period(values: Array) -> int | None:
    """The shortest that explains about as much of the values' traits as any."""
    traits = _traits(values)
    traits -= traits.mean(1, keepdims=True)
    explained = {}
    for count in _COUNTS:
        rows = traits[:, : len(values) // count * count].reshape(len(traits), -1, count)
        explained[count] = np.square(np.einsum("trc->tc", rows) / rows.shape[1]).mean()
    most = max(explained.values())
    shortest = next(count for count, share in explained.items() if share >= 0.9 * most)
    return shortest if most > max(0.002, 7 / len(values)) else None


def _are_neighbours(rows: Array) -> bool:
    """Whether the (blocks, K, columns) rows of a block lie at one bearing, as beams do."""
    with np.errstate(all="ignore"):
        places = np.nan_to_num(rows[..., 0] + 1j * rows[..., 1].astype(float), posinf=0, neginf=0)
    turns = [*(places[:, 1:] * places[:, :-1].conj()).T, places[:, 0] * places[::-1, 0].conj()]
    gaps = [np.median(abs(np.angle(own[own != 0]))) for own in turns if own.any()]
    # The last is between distant blocks: bearings that never change show nothing.
    return len(gaps) == len(turns) and max(gaps[:-1]) < min(0.05, gaps[-1] / 10) and gaps[-1] > 0.02


def _are_alike(rows: Array) -> bool:
    """Whether x and y could be the same quantities in each of those rows. A beam with no returns
    leaves 0 or NaN, which could be anything.
    """
    shares = []
    for own in np.nan_to_num(rows[..., :2]).swapaxes(0, 1):
        if len(returns := own[own.any(axis=1)]) > 20:
            shares.append(_traits(returns).mean(1))
    return not shares or bool(np.ptp(shares, axis=0).max() < 0.3)
