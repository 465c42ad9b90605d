"""Moving a user's scans so that their ground lies where the model's did, and the boxes back."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from boxwright.console import note
from boxwright.data.ground import CLEAR_RISE, MOST_TILT, Ground, common_ground, ground_in
from boxwright.errors import InputError, require
from boxwright.geometry import Array, Boxes
from boxwright.omissions import Reason, record

# Where the scans' ground is: "auto", "none", its z, or a, b, c, d of ax + by + cz + d = 0.
type Mounting = str | float | Sequence[float]
type Move = Array | None  # the (4, 4) model_from_scan, if the points are moved

_LEVEL = Ground(0, 0, 1, 0)
# What counts as a tilt. A road's camber reaches 4° in one scan, and evens out over several.
_CLEAR_TILT, _CLEAR_TILT_OF_ONE = math.radians(3), math.radians(6)
_LOOK_EVERY = 16  # scans of a stream that has shown no ground in as many
_AS_TRAINED = 0.25  # of a scan's points on the model's ground, for it to need no search
_LEAST_SUPPORT = 0.4  # of the usual share of points on the ground, or a scan is looked at afresh

_OTHER_MOUNTING = Reason(
    "other-mounting",
    "scans have another ground than the rest, and are levelled each by itself",
    "Scans of one mounting are levelled more exactly in a folder of their own.",
)


class Mount(NamedTuple):
    ground: Ground
    support: float  # the usual share of a scan's points that lie on it
    move: Move

    def other_in(self, points: Tensor) -> Ground | None:
        """A scan's own ground, if this one is gone and that is clearly another."""
        if not points.is_cpu:
            return None  # to look would be to wait for the GPU
        scan = points.detach().float().numpy()
        if _support(self.ground, scan) >= _LEAST_SUPPORT * self.support:
            return None
        own = ground_in(scan)
        return own if own and any(_differences(own, self.ground, _CLEAR_TILT_OF_ONE)) else None


def levelled(points: Tensor, move: Move) -> Tensor:
    if move is None:
        return points
    points = points.to(torch.float32, copy=True)
    x, y, z = points[:, :3].T.clone()
    for axis, (a, b, c, shift) in enumerate(move[:3].tolist()):
        points[:, axis] = a * x + b * y + c * z + shift
    return points


def restored(boxes: Boxes, move: Move) -> Boxes:
    return boxes if move is None else boxes.to_frame(move)


class Levelling:
    """Decides on a `Move`. `latest` is the last that it gave."""

    def __init__(self, trained: Sequence[float] = (), mounting: Mounting = "auto") -> None:
        self._trained = Ground(*trained) if trained else None
        word = mounting.strip().lower() if isinstance(mounting, str) else ""
        self._seeks = bool(trained) and word == "auto"
        self._surveyed: tuple[Hashable, set[str]] = None, set()
        self._mount: Mount | None = None
        self._misses = 0
        self.latest: Move = None
        if word not in ("auto", "none"):
            stated = _stated(mounting)
            require(
                trained,
                "this model does not record where its ground was, so scans cannot be levelled for "
                "it. LiDAR models from Boxwright 0.4 on do, if their scans showed one.",
            )
            tilt = _CLEAR_TILT if stated[:3] == _LEVEL[:3] else 0  # a height alone turns nothing
            self._settle(stated, 0, self._move(stated, 2 * tilt, least_rise=0), "As given")

    def survey(self, source: Hashable, ids: Sequence[str], scans: Iterable[Array]) -> Mount | None:
        """For a dataset's frames, from some of their `scans`. It holds for any part of them."""
        if not self._seeks or (source == self._surveyed[0] and self._surveyed[1].issuperset(ids)):
            return self._mount
        found = [(self._ground_in(scan), scan) for scan in scans]
        supports = [_support(ground, scan) for ground, scan in found if ground]
        self._surveyed, self._mount, self.latest = (source, set(ids)), None, None
        if self._trained and 2 * len(supports) > len(found):
            ground = common_ground([ground for ground, _ in found]) or self._trained
            move = self._move(ground, _CLEAR_TILT if len(ids) >= 8 else _CLEAR_TILT_OF_ONE)
            self._settle(ground, float(np.median(supports)), move, "In these scans")
        return self._mount

    def surveyed(self, mount: Mount | None, points: Tensor, name: str) -> Move:
        """For one scan of a dataset that has this `mount`."""
        if mount is None:
            return None
        own = mount.other_in(points)
        record(_OTHER_MOUNTING, name, bool(own), 1)
        return self._move(own, _CLEAR_TILT_OF_ONE) if own else mount.move

    def follow(self, points: Tensor) -> Move:
        """For a stream: decided at its first clear ground, and again only if that one is gone."""
        ground = None
        if self._mount:
            ground = self._mount.other_in(points)
        elif self._seeks:
            self._misses += 1
            if self._misses <= _LOOK_EVERY or not self._misses % _LOOK_EVERY:
                ground = self._ground_in(points.detach().float().cpu().numpy())
        if ground:
            self._surveyed, self._misses = (None, set()), 0
            support = _support(ground, points.detach().float().cpu().numpy())
            self._settle(ground, support, self._move(ground, _CLEAR_TILT_OF_ONE), "In this scan")
        return self.latest

    def _ground_in(self, scan: Array) -> Ground | None:
        """The model's own wins if the scan has it, as a road does over a field beside it."""
        trained = self._trained
        return trained if trained and _support(trained, scan) >= _AS_TRAINED else ground_in(scan)

    def _move(self, ground: Ground, least_tilt: float, least_rise: float = CLEAR_RISE) -> Move:
        trained = self._trained
        assert trained is not None
        has_risen, is_tilted = _differences(ground, trained, least_tilt, least_rise)
        if is_tilted:
            return ground.onto(trained)
        shift = np.eye(4)
        shift[2, 3] = trained.level - ground.level
        return shift if has_risen else None

    def _settle(self, ground: Ground, support: float, move: Move, where: str) -> None:
        assert self._trained is not None
        found = f"{where}, the ground is at z = {ground.level:z.2f} m"
        if move is not None:
            tilt = f" and tilted by {math.degrees(ground.angle_to(_LEVEL)):.1f}°" * bool(
                move[2, 2] < 1
            )
            note(
                f"{found}{tilt}, where the model's was at {self._trained.level:z.2f} m. To "
                "predict, the points are moved to match, and boxes come back in the scans' own "
                "frame (predict --ground none leaves them alone)."
            )
        elif self.latest is not None:
            note(f"{found}, as the model's was. The points are no longer moved.")
        self._mount, self.latest = Mount(ground, support, move), move


def _differences(
    ground: Ground, other: Ground, least_tilt: float, least_rise: float = CLEAR_RISE
) -> tuple[bool, bool]:
    """Whether it is clearly higher or lower, and tilted. The first halves the second's limit."""
    has_risen = abs(ground.level - other.level) > least_rise
    return has_risen, ground.angle_to(other) > least_tilt / (2 if has_risen else 1)


def _support(ground: Ground, scan: Array) -> float:
    sample = scan[:: len(scan) // 512 + 1, :3]
    heights = ground.heights(sample[np.isfinite(sample).all(axis=1)])
    return float((abs(heights) < 0.15).sum() / max(len(heights), 1))


def _stated(mounting: Mounting) -> Ground:
    forms = "auto, none, the ground's z, or a,b,c,d of its plane ax + by + cz + d = 0"
    try:
        values = np.array(
            mounting.split(",") if isinstance(mounting, str) else mounting, float
        ).ravel()
    except (TypeError, ValueError):
        raise InputError(f"ground {mounting!r}: expected {forms}") from None
    values = np.array([0, 0, 1, -values[0]]) if len(values) == 1 else values
    is_plane = (
        not isinstance(mounting, bool)
        and len(values) == 4
        and np.isfinite(values).all()
        and values[:3].any()
    )
    require(is_plane, f"ground {mounting!r}: expected {forms}")
    ground = Ground.of(values * np.copysign(1, values[2]))
    require(
        ground.angle_to(_LEVEL) <= MOST_TILT,
        f"ground {mounting!r}: is tilted by over 45°, and a box has only a yaw. Turn the scans so "
        "that z is about up.",
    )
    return ground
