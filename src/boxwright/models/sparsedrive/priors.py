"""Where the queries start."""

import warnings

import numpy as np

from boxwright.geometry import Array

_MAX_BOXES = 100_000  # more hardly move the centres
_GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))
_USUAL_HEIGHT = -1.0  # of an object's centre, under a LiDAR on a car's roof


def spread(count: int, reach: float, height: float = _USUAL_HEIGHT) -> Array:
    """(count, 3) places that cover a disc evenly, as a sunflower's seeds do."""
    number = np.arange(count) + 0.5
    radius, angle = reach * np.sqrt(number / max(count, 1)), number * _GOLDEN_ANGLE
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle), np.full(count, height)])


def clustered(centres: Array, count: int, reach: float, seed: int) -> Array:
    """(count, 3): the k-means of (N, 3) box centres, and a spread of others if those are few."""
    from scipy.cluster.vq import kmeans2

    rng = np.random.default_rng([seed, 3])
    centres = rng.permutation(np.unique(centres.round(1), axis=0))[:_MAX_BOXES]
    if len(centres) <= count:
        height = np.median(centres[:, 2]) if len(centres) else _USUAL_HEIGHT
        return np.vstack([centres, spread(count - len(centres), reach, height)])
    with warnings.catch_warnings(action="ignore"):  # a cluster that empties keeps its place
        return kmeans2(centres, centres[:count].copy(), iter=20, minit="matrix")[0]
