"""Random changes to each labelled object by itself, for datasets with few distinct objects."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from boxwright.data.inside import points_inside
from boxwright.geometry import Array, Boxes
from boxwright.ops.cpu.compiling import kernel
from boxwright.settings import NonNegative, Settings, Share

# Added to a box to find its points: wider, for those on its faces, and clear of the ground.
_MARGIN = np.array([0, 0, 0.1, 0.2, 0.2, 0.05, 0])
_MIN_POINTS = 10  # no object is cut or thinned below this


class ObjectsConfig(Settings, frozen=True):
    scale: Share = 0.0
    rotation: NonNegative = 0.0
    intensity: Share = 0.0
    cut: Share = 0.0
    thin: Share = 0.0


def vary_objects(
    points: Array,
    boxes: Boxes,
    config: ObjectsConfig,
    rng: np.random.Generator,
    fields: Sequence[str] = (),
) -> tuple[Array, Boxes]:
    """Stretch and turn each object on the spot, repaint it, and hide some of its points.

    Only points whose `fields` name an intensity are repainted.
    """
    if config == ObjectsConfig() or not boxes:
        return points, boxes
    before = boxes.geometry
    count = len(boxes)
    after = before.copy()
    after[:, 3:6] *= 1 + config.scale * rng.uniform(-1, 1, (count, 3))
    after[:, 2] += (after[:, 5] - before[:, 5]) / 2
    after[:, 6] += config.rotation * rng.uniform(-1, 1, count)
    gains = 1 + config.intensity * rng.uniform(-1, 1, count)

    inside = points_inside(points, before + _MARGIN)
    column = fields.index("intensity") if "intensity" in fields else -1
    points, owners = _carry(points, *inside, before, after, gains, column)
    kept = np.ones(len(points), bool)
    for index, (cut, thin) in enumerate(rng.random((count, 2)) < (config.cut, config.thin)):
        members = inside.of(index)
        members = members[owners[members] == index]
        if (cut or thin) and len(members) > _MIN_POINTS:
            shown = _unhidden(points[members], rng) if cut else np.ones(len(members), bool)
            if thin:
                shown &= rng.random(len(members)) < rng.uniform(0.2, 1)
            if shown.sum() >= _MIN_POINTS:
                kept[members] = shown
    return points.compress(kept, axis=0), replace(boxes, geometry=after)


def _unhidden(points: Array, rng: np.random.Generator) -> Array:
    """Which points stay in view when something covers up to 65% of them: one side, or the base."""
    sideways = points[:, 1] * points[0, 0] - points[:, 0] * points[0, 1]
    extent = (sideways, -sideways, -points[:, 2])[rng.integers(3)]
    return extent <= extent.min() + np.ptp(extent) * rng.uniform(0.35, 1)


@kernel
def _carry(
    points: Array,
    rows: Array,
    starts: Array,
    before: Array,
    after: Array,
    gains: Array,
    intensity: int,
) -> tuple[Array, Array]:
    """The points moved with their boxes, and each point's box or -1."""
    out = points.copy()
    owners = np.full(len(points), -1, np.int32)
    for k in range(len(before)):
        old, new = before[k], after[k]
        cos = np.cos(old[6])
        sin = np.sin(old[6])
        new_cos = np.cos(new[6])
        new_sin = np.sin(new[6])
        for i in rows[starts[k] : starts[k + 1]]:
            x, y = points[i, 0] - old[0], points[i, 1] - old[1]
            along, across = (
                (cos * x + sin * y) * new[3] / old[3],
                (cos * y - sin * x) * new[4] / old[4],
            )
            out[i, 0] = new[0] + new_cos * along - new_sin * across
            out[i, 1] = new[1] + new_sin * along + new_cos * across
            out[i, 2] = new[2] + (points[i, 2] - old[2]) * new[5] / old[5]
            owners[i] = k
            if intensity >= 0:
                out[i, intensity] = points[i, intensity] * gains[k]
    return out, owners
