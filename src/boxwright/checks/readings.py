"""Other readings of the labels, tried against the points.

A reading is judged by the points that its box holds, leaving out the ground: a box that is too low
gathers more of the road than of the object.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from boxwright.checks.findings import ALL, Finding, some
from boxwright.data.inside import points_inside
from boxwright.geometry import Array
from boxwright.ops import formulas
from boxwright.ops.cpu.boxes import load_box
from boxwright.ops.cpu.compiling import kernel

# Whether yaw is in degrees, is negated and is a quarter-turn off, and whether z is the bottom.
_READINGS = np.array(list(product((0, 1), repeat=4)))
_DEGREES, _SIGN, _TURN, _BOTTOM = 8, 4, 2, 1  # each one's bit in a reading's number
_LEAST_POINTS, _LEAST_BOXES = 10, 3
_FIXES = {
    "yaw-degrees": ("yaw is in degrees", "Multiply each yaw by π/180."),
    "yaw-sign": ("yaw turns clockwise", "Negate each yaw: it turns from +x towards +y."),
    "size-order": (
        "length and width are swapped",
        "Exchange them: length lies along the heading, and comes first.",
    ),
    "yaw-quarter-turn": (
        "yaw is a quarter-turn off",
        "Add or subtract π/2, after any other change, so that 0 faces +x. "
        "`boxwright view` shows which way the boxes then face.",
    ),
    "z-origin": ("z is the bottom face", "Add half of each box's height to its z."),
}


def point_counts(points: Array, boxes: Array) -> Array:
    """(boxes, 17): the points above the ground under each reading, and then all that it holds."""
    degrees, sign, turn, bottom = _READINGS.T
    read = np.repeat(boxes[:, None].astype(np.float64), len(_READINGS), 1)
    read[..., 6] = (
        read[..., 6] * np.where(degrees, np.pi / 180, 1) * (1 - 2 * sign) + turn * np.pi / 2
    )
    read[..., 2] += bottom * read[..., 5] / 2
    reach = np.hypot(boxes[:, 3], boxes[:, 4]) + 1
    around = np.column_stack([boxes[:, :3], reach, reach, 3 * boxes[:, 5], 0 * reach])
    return _counts(*np.ascontiguousarray(points[:, :3].T), *points_inside(points, around), read)


@kernel
def _counts(x: Array, y: Array, z: Array, around: Array, starts: Array, read: Array) -> Array:
    counts = np.zeros((len(read), read.shape[1] + 1), np.int64)
    near = np.empty(len(x), np.int64)
    for k, own in enumerate(read):
        box = load_box(own, 0, False)
        size = 0
        reach = np.float32(np.hypot(box[3], box[4]) / 2 + 0.5)
        for i in around[starts[k] : starts[k + 1]]:
            dx, dy = x[i] - np.float32(box[0]), y[i] - np.float32(box[1])
            if dx * dx + dy * dy < reach * reach and abs(z[i] - box[2]) < 1.5 * box[5]:
                near[size] = i
                size += 1
        if not size:
            continue
        rows = near[:size]
        counts[k, -1] = sum([formulas.contains(box, x[i], y[i], z[i]) for i in rows])
        ground = np.partition(z[rows], size // 20)[size // 20]
        rows = rows[z[rows] > ground + 0.15 * box[5]]
        for reading in range(len(own)):
            box = load_box(own, reading, False)
            for i in rows:
                counts[k, reading] += formulas.contains(box, x[i], y[i], z[i])
    return counts


def convention_findings(counts: Array, boxes: Array) -> list[Finding]:
    """Each change that the best reading makes, if it clearly beats that reading without it."""
    judged = counts[:, :-1].max(1, initial=0) >= _LEAST_POINTS
    counts, boxes = counts[judged, :-1], boxes[judged]
    if len(counts) < _LEAST_BOXES:
        return []
    fits = (counts / counts.max(1, keepdims=True)).mean(0)
    # Of readings that fit about equally, the one with the fewest changes.
    best = int((fits - 0.02 * _READINGS.sum(1)).argmax())
    findings = []
    for bit in (bit for bit in (_DEGREES, _SIGN, _TURN, _BOTTOM) if best & bit):
        # Without this change, others might do as well, so the rival is the best that lacks it.
        rival = int(np.where(np.arange(len(fits)) & bit, -1, fits).argmax())
        wins, losses = (
            _beats(counts[:, a], counts[:, b]) for a, b in ((best, rival), (rival, best))
        )
        if wins.sum() >= max(_LEAST_BOXES, 0.3 * len(counts), 4 * losses.sum()):
            # Either way the outline is the same. Things are usually longer than they are wide.
            wide = np.mean(boxes[wins, 4] > boxes[wins, 3]) > 0.5
            turned = "size-order" if wide else "yaw-quarter-turn"
            code = {_DEGREES: "yaw-degrees", _SIGN: "yaw-sign", _TURN: turned}.get(bit, "z-origin")
            evidence = (
                f"If {_FIXES[code][0]}, {wins.sum()} of {len(counts)} boxes hold clearly more "
                f"points above the ground, and {losses.sum()} hold fewer."
            )
            findings.append(Finding(code, evidence, _FIXES[code][1], ALL))
    return findings


def _beats(ours: Array, theirs: Array) -> Array:
    return ours >= 1.2 * theirs + 3


def lone_findings(
    counts: Array, boxes: Array, labels: Array, places: Sequence[str]
) -> Iterator[Finding]:
    """Single boxes whose length and width are swapped, by their points and their class."""
    shapes = np.log(boxes[:, 3] / boxes[:, 4])
    suspects = np.flatnonzero(counts[:, _TURN] >= 1.5 * counts[:, 0] + 30)
    usual = {k: np.median(shapes[labels == k]) for k in set(labels[suspects].tolist())}
    swapped = [
        k for k in suspects.tolist() if abs(shapes[k]) > 0.4 and shapes[k] * usual[labels[k]] <= 0
    ]
    if swapped:
        evidence = [
            f"{places[k]} is {boxes[k, 3]:.1f} m long and {boxes[k, 4]:.1f} m wide, and holds "
            f"{counts[k, 0]} points, against {counts[k, _TURN]} with those swapped"
            for k in swapped
        ]
        spoils = len(swapped) >= 0.1 * len(boxes)
        yield Finding("size-order", f"{some(evidence, 10)}.", _FIXES["size-order"][1], ALL * spoils)
