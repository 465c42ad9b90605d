"""CenterPoint's greedy tracker, which also works for detections that have no velocity."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from boxwright.data.io.clock import LATEST, LONGEST_GAP
from boxwright.errors import InputError, require
from boxwright.geometry import Array, Boxes, as_pose
from boxwright.omissions import Reason, record
from boxwright.ops.cpu.compiling import kernel


class Gate(NamedTuple):
    """How far a detection may be from where its track expects it, in metres."""

    measured: float  # when the detection has a velocity: the authors' gates
    estimated: float  # when it has none
    top_speed: float  # metres a second along the heading, for a track whose motion is not yet known


GATES = {
    "car": Gate(4, 2, 20),
    "truck": Gate(4, 2, 20),
    "bus": Gate(5.5, 2, 20),
    "trailer": Gate(3, 2, 20),
    "pedestrian": Gate(1, 1.5, 1),
    "motorcycle": Gate(13, 2, 20),
    "bicycle": Gate(3, 2, 8),
}

# Other datasets' names. Any class that is in neither table is followed as cars are.
_LIKE = {
    **dict.fromkeys(("cyclist", "rider", "bike", "bicyclist", "scooter"), "bicycle"),
    **dict.fromkeys(("person", "person_sitting", "human", "adult", "child"), "pedestrian"),
    **dict.fromkeys(("motorbike", "motorcyclist", "motor"), "motorcycle"),
}
_NOT_TRACKED = Reason(
    "other-class",
    "boxes are not tracked, since the tracker has no gate for their class",
    "With no gates, it follows every class.",
    notable=0.9,
)

_GAIN = 0.5  # the share of a surprise in position that goes into an estimated velocity
_TRUST = 0.5  # without velocities, a track's last score counts as this many gates of nearness

# The columns of the tracks' state. A position is that at the time of the last frame.
_X, _Y, _VX, _VY, _KIND, _ID, _SCORE, _MISSES, _UNSEEN_FOR, _MOTION_KNOWN = range(10)


class Tracker:
    """Gives each detection the id of its track, one frame at a time. Ids count from 1.

    It follows every class, or only those that `gates` names, in any letter case; a plain number is
    a gate in metres. A track ends when it has been missed in `max_age` frames in a row. Times are
    refused as not being seconds if the first two are over `longest_gap` apart.
    """

    def __init__(
        self,
        gates: Mapping[str, Gate | float] | None = None,
        max_age: int = 3,
        longest_gap: float = LONGEST_GAP,
    ) -> None:
        require(isinstance(gates, Mapping | None), "gates is a mapping from class to metres")
        named, speed = gates or {}, GATES["car"].top_speed
        rows = [gate if isinstance(gate, Gate) else (gate, gate, speed) for gate in named.values()]
        self._gates = np.array(rows, np.float64).reshape(-1, 3)
        require((self._gates[:, :2] > 0).all(), "gates must be above 0")
        require(max_age >= 1, f"max_age must be 1 or more, not {max_age}")
        self._kinds = {name.casefold(): kind for kind, name in enumerate(named)}
        self._follows_all, self._longest_gap = gates is None, longest_gap
        self._max_age, self._next_id = max_age, 1
        self._scene: Hashable = None
        self.reset()

    def reset(self) -> None:
        """End every track. Their ids are not used again."""
        self._tracks = np.empty((0, 10))
        self._time: float | None = None

    def update(
        self,
        boxes: Boxes,
        timestamp: float,
        world_from_lidar: Array | None = None,
        scene: Hashable = None,
    ) -> Boxes:
        """One frame's detections -> those of tracked classes, in their order, with `track_ids`.

        `timestamp` is in seconds. Boxes are in a frame that does not move, unless the sensor's
        (4, 4) pose is given. A new `scene` ends every track. A box with no velocity, or in a frame
        where all are zero, is given the one estimated from its track.
        """
        require(isinstance(boxes, Boxes), "update takes Boxes")
        if scene != self._scene:
            self._scene = scene
            self.reset()
        timestamp, elapsed = self._timed(timestamp)
        if world_from_lidar is not None:
            world_from_lidar = as_pose(world_from_lidar, "world_from_lidar")
        kinds = np.array(list(map(self._kind, boxes.classes)), np.int64)[boxes.labels]
        rows = np.flatnonzero(kinds >= 0)
        if len(rows) < len(boxes):
            record(
                _NOT_TRACKED, timestamp, len(boxes) - len(rows), len(boxes), boxes[kinds < 0].names
            )
        boxes = boxes[rows] if len(rows) < len(boxes) else boxes
        world = boxes if world_from_lidar is None else boxes.to_world(world_from_lidar)
        geometry = np.ascontiguousarray(world.geometry, np.float64)
        scores = np.ones(len(rows)) if boxes.scores is None else boxes.scores.astype(np.float64)
        require(np.isfinite(geometry.sum() + scores.sum()), "a box or its score is not finite")
        velocities = np.full((len(rows), 2), np.nan)
        if world.velocities is not None and np.nansum(abs(world.velocities)):
            velocities[:] = world.velocities

        self._tracks, ids = _step(
            *(self._tracks, self._gates, elapsed, self._max_age, self._next_id),
            *(geometry, velocities, kinds[rows], scores, np.argsort(-scores, kind="stable")),
        )
        self._time = timestamp
        self._next_id = max(self._next_id, int(ids.max(initial=0)) + 1)
        if world_from_lidar is not None:
            velocities = velocities @ world_from_lidar[:2, :2]
        return replace(boxes, track_ids=ids, velocities=velocities)

    def _kind(self, name: str) -> int:
        """A class's row among the gates, or -1."""
        name = name.casefold()
        if self._follows_all and name not in self._kinds:
            self._kinds[name] = len(self._gates)
            gate = GATES.get(_LIKE.get(name, name), GATES["car"])
            self._gates = np.vstack([self._gates, gate])
        return self._kinds.get(name, -1)

    def _timed(self, timestamp: float) -> tuple[float, float]:
        """It as a number, and the seconds since the last."""
        require(not isinstance(timestamp, np.timedelta64), "give the time as a number of seconds")
        try:
            time = float(timestamp)
        except (TypeError, ValueError):
            raise InputError(
                f"tracking needs each frame's time in seconds, not {timestamp!r}"
            ) from None
        require(abs(time) < LATEST, f"timestamp {timestamp} must be in seconds")
        if self._time is None:
            return time, 1.0
        elapsed = time - self._time
        require(
            elapsed > 0,
            f"timestamp {time:.16g} does not follow {self._time:.16g}; reset() starts a sequence",
        )
        require(
            elapsed <= self._longest_gap,
            f"timestamps must be in seconds, but the first two are {elapsed:g} apart. If frames "
            "are that rare, give the Tracker a longest_gap",
        )
        self._longest_gap = np.inf  # any later long gap is a pause
        return time, elapsed


@kernel
def _step(
    old: Array,
    gates: Array,
    elapsed: float,
    max_age: int,
    next_id: int,
    boxes: Array,
    velocities: Array,
    kinds: Array,
    scores: Array,
    order: Array,
) -> tuple[Array, Array]:
    """The tracks after this frame, and each box's id. Unknown `velocities` are filled in."""
    by_kind = np.argsort(old[:, _KIND], kind="mergesort")
    starts = np.searchsorted(old[by_kind, _KIND], np.arange(len(gates) + 1))
    old, free = old[by_kind], np.ones(len(old), np.bool_)
    new = np.zeros((len(boxes) + len(old), old.shape[1]))
    ids = np.empty(len(boxes), np.int64)
    for count, i in enumerate(order):
        gate, x, y = gates[kinds[i]], boxes[i, 0], boxes[i, 1]
        vx, vy = velocities[i, 0], velocities[i, 1]
        among = starts[kinds[i]], starts[kinds[i] + 1]
        measured = np.isfinite(vx + vy)
        if measured:
            best = _nearest(old, free, among, x - vx * elapsed, y - vy * elapsed, gate[0])
        else:
            best = _likeliest(old, free, among, boxes[i], gate, elapsed)
            vx = 0.0
            vy = 0.0
        if best >= 0 and not measured:
            track = old[best]
            gain = (_GAIN if track[_MOTION_KNOWN] else 1) / (track[_UNSEEN_FOR] + elapsed)
            vx = track[_VX] + gain * (x - track[_X] - track[_VX] * elapsed)
            vy = track[_VY] + gain * (y - track[_Y] - track[_VY] * elapsed)
        if best >= 0:
            ids[i], free[best] = old[best, _ID], False
        else:
            ids[i], next_id = next_id, next_id + 1
        track, velocities[i, 0], velocities[i, 1] = new[count], vx, vy
        track[_X], track[_Y], track[_VX], track[_VY] = x, y, vx, vy
        track[_KIND], track[_ID], track[_SCORE] = kinds[i], ids[i], min(max(scores[i], 0), 1)
        track[_MOTION_KNOWN] = measured or best >= 0

    count = len(boxes)
    for k in range(len(old)):
        if free[k] and old[k, _MISSES] + 1 < max_age:
            new[count] = old[k]
            new[count, _X] += old[k, _VX] * elapsed
            new[count, _Y] += old[k, _VY] * elapsed
            new[count, _MISSES] += 1
            new[count, _UNSEEN_FOR] += elapsed
            count += 1
    return new[:count], ids


@kernel
def _nearest(
    tracks: Array, free: Array, among: tuple[int, int], x: float, y: float, gate: float
) -> int:
    """The nearest free track, if it is within the gate of where the box was a frame ago."""
    best, least = -1, np.inf
    for k in range(among[0], among[1]):
        squared = (x - tracks[k, _X]) ** 2 + (y - tracks[k, _Y]) ** 2
        if squared < least and free[k]:
            best, least = k, squared
    return best if least <= gate * gate else -1


@kernel
def _likeliest(
    tracks: Array, free: Array, among: tuple[int, int], box: Array, gate: Array, elapsed: float
) -> int:
    """The free track that best explains the box, each moving on at its own velocity, or -1.

    The gate of a track that began in the last frame is stretched along the box's heading.
    """
    best, least = -1, np.inf
    radius, reach = gate[1], gate[1] + gate[2] * elapsed
    for k in range(among[0], among[1]):
        x = box[0] - tracks[k, _X] - tracks[k, _VX] * elapsed
        y = box[1] - tracks[k, _Y] - tracks[k, _VY] * elapsed
        if x * x + y * y > reach * reach or not free[k]:
            continue
        distance = inside = np.sqrt(x * x + y * y) / radius
        if not (tracks[k, _MOTION_KNOWN] or tracks[k, _MISSES]):
            cos = np.cos(box[6])
            sin = np.sin(box[6])
            inside = np.hypot((x * cos + y * sin) / reach, (y * cos - x * sin) / radius)
        cost = distance - _TRUST * tracks[k, _SCORE]
        if inside <= 1 and cost < least:
            best, least = k, cost
    return best
