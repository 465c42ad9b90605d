"""KITTI's average precision, by the rules of the benchmark's C++ evaluator."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from boxwright.geometry import Array
from boxwright.layouts.kitti import rows as kitti
from boxwright.layouts.kitti.matching import (
    COUNTED,
    NEUTRAL,
    SKIPPED,
    SLOTS,
    dont_care_cover,
    overlapping_pairs,
    precision_curves,
)
from boxwright.layouts.kitti.rows import Rows
from boxwright.metrics.scores import Scores, Table
from boxwright.omissions import Reason, record

# Each class's least overlap, and the type that neither helps nor harms it.
CLASSES = {"Car": (0.7, "Van"), "Pedestrian": (0.5, "Person_sitting"), "Cyclist": (0.5, "")}
LOOSE = {"Car": 0.5, "Pedestrian": 0.25, "Cyclist": 0.25}
# Each level's least 2D height, and greatest occlusion and truncation.
LEVELS = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}
METRICS = ("bbox", "aos", "bev", "3d")

_FEW = 20  # rows, among which a share says little
_HARD_LABELS = Reason(
    "ignored-by-2d",
    "labels count at no level, since their 2D box is 25 pixels high or less, or they are too "
    "occluded or truncated",
    "KITTI's rules are for its own camera; --plain scores every box.",
    notable=0.5,
    fatal=1.0,
)
_SMALL_RESULTS = Reason(
    "ignored-by-2d",
    "results count at no level, since their 2D box is under 25 pixels high",
    "Write each one's outline in the image, or score with --plain.",
    notable=0.8,
    fatal=1.0,
)


@dataclass(frozen=True)
class KittiScores(Scores):
    # By class, metric, R40 or R11, and level; in percent.
    summary: dict[str, dict[str, dict[str, list[float]]]]
    counts: dict[str, list[int]]  # the labels that count, for each class and level
    notes: list[str]

    def scalars(self) -> dict[str, float]:
        """The moderate R40 figures, by names such as `Car/3d`."""
        return {
            f"{name}/{metric}": values["R40"][1]
            for name, metrics in self.summary.items()
            for metric, values in metrics.items()
        }

    def headline(self) -> dict[str, float]:
        return {name: ap for name, ap in self.scalars().items() if name.endswith(("bev", "3d"))}

    def text(self) -> str:
        """AP in percent for every class and metric, followed by the notes."""
        levels = "".join(f"{level:>10}" for level in LEVELS)
        lines = [f"{'':18}{'AP R40':^34}{'AP R11':^34}".rstrip(), f"{'':18}{levels}    {levels}"]
        for name, metrics in self.summary.items():
            for metric in (metric for metric in METRICS if metric in metrics):
                blocks = (
                    "".join(f"{v:10.2f}" for v in values) for values in metrics[metric].values()
                )
                lines.append(f"{name:12}{metric:6}{'    '.join(blocks)}")
        if self.notes:
            lines += ["", *self.notes]
        return "\n".join(lines)

    def table(self) -> Table:
        heads = [f"{points} {level}" for points in ("R40", "R11") for level in LEVELS]
        rows = {
            f"{name} {metric}": [v for values in metrics[metric].values() for v in values]
            for name, metrics in self.summary.items()
            for metric in METRICS
            if metric in metrics
        }
        return Table.of("KITTI AP, in percent", heads, rows, 2)._replace(notes=self.notes)


class _Table:
    """All frames' rows, end to end."""

    def __init__(self, frames: Sequence[Rows], columns: int) -> None:
        self.values = np.concatenate([np.empty((0, columns)), *(f.values for f in frames)])
        self.types = np.array([name for frame in frames for name in frame.types], str)
        self.starts = np.cumsum([0, *(len(frame.types) for frame in frames)])
        self.outlines = np.ascontiguousarray(self.values[:, kitti.OUTLINE])
        self.heights = self.outlines[:, 3] - self.outlines[:, 1]
        # The camera's (x, z, -y) is a z-up frame, in which the yaw is -rotation_y.
        height, width, length, x, y, z, rotation = self.values[:, 7:14].T
        self.boxes = np.column_stack([x, z, height / 2 - y, length, width, height, -rotation])


def evaluate(labels: Sequence[Rows], results: Sequence[Rows], loose: bool = False) -> KittiScores:
    """Score each frame's results against its labels.

    AOS is left out if any result has no alpha. A class that was never detected scores 0. With
    `loose`, bird's-eye and 3D boxes need only the overlaps in LOOSE.
    """
    if len(labels) != len(results):
        raise ValueError(f"{len(labels)} frames of labels but {len(results)} of results")
    truth, found = _Table(labels, kitti.SCORE), _Table(results, kitti.SCORE + 1)
    pairs, overlaps = overlapping_pairs(
        truth.outlines, truth.boxes, truth.starts, found.outlines, found.boxes, found.starts
    )
    cover = dont_care_cover(
        truth.outlines, truth.types == kitti.DONT_CARE, truth.starts, found.outlines, found.starts
    )
    alphas = truth.values[pairs[:, 0], kitti.ALPHA] - found.values[pairs[:, 1], kitti.ALPHA]
    similarity = (1 + np.cos(alphas)) / 2
    scores = found.values[:, kitti.SCORE].copy()
    if not (outlined := _have_outlines(truth)):
        truth.heights[:], found.heights[:] = np.inf, np.inf
    _count_ignored(truth, found)
    has_alpha = not (found.values[:, kitti.ALPHA] == kitti.NO_ANGLE).any()

    ap, counts = {}, {}
    for name, (least, neighbour) in CLASSES.items():
        roles = [_roles(truth, found, name, neighbour, *level) for level in LEVELS.values()]
        counts[name] = [int((label_roles == COUNTED).sum()) for label_roles, _ in roles]
        curves = {}
        for metric, overlap in zip(("bbox", "bev", "3d"), overlaps.T, strict=True):
            near = overlap > (LOOSE[name] if loose and metric != "bbox" else least)
            excused = (cover > least) & (metric == "bbox")  # DontCare rows have no 3D box
            candidates = pairs[near], overlap[near], similarity[near], scores, excused
            both = np.array([precision_curves(*candidates, *role) for role in roles])
            curves[metric] = both[:, 0]
            if metric == "bbox" and has_alpha:
                curves["aos"] = both[:, 1]
        shown = (metric for metric in curves if outlined or metric in ("bev", "3d"))
        ap[name] = {metric: _averages(curves[metric]) for metric in shown}
    notes = _notes(counts)
    if not outlined:
        notes.insert(0, "Not the official metric: the labels have no 2D boxes to set their levels.")
    if loose:
        listed = ", ".join(f"{name} {least}" for name, least in LOOSE.items())
        notes.insert(0, f"Not the official metric: bev and 3d are at IoU {listed}.")
    return KittiScores(ap, counts, notes)


def _have_outlines(truth: _Table) -> bool:
    """Datasets with no camera, or with labels all round, fill 2D boxes with a placeholder."""
    own = np.isin(truth.types, list(CLASSES))
    outlines, places = truth.outlines[own], truth.values[own, kitti.LOCATION]
    constant = len(np.unique(places[:99], axis=0)) > 2 and not np.ptp(outlines, axis=0).any()
    blank = (outlines[:, :2] == outlines[:, 2:]).all(axis=1)
    return not constant and blank.sum() <= 0.05 * len(blank)


def _count_ignored(truth: _Table, found: _Table) -> None:
    roles = [_roles(truth, found, name, "", *LEVELS["hard"])[0] for name in CLASSES]
    labels = np.isin(truth.types, list(CLASSES)).sum()
    if labels >= _FEW:
        record(_HARD_LABELS, "the labels", labels - np.equal(roles, COUNTED).sum(), labels)
    heights = abs(found.heights[np.isin(found.types, list(CLASSES))])
    if len(heights) >= _FEW or not heights.any():
        record(_SMALL_RESULTS, "the results", (heights < LEVELS["hard"][0]).sum(), len(heights))


def _roles(
    truth: _Table,
    found: _Table,
    name: str,
    neighbour: str,
    height: float,
    occlusion: float,
    truncation: float,
) -> tuple[Array, Array]:
    """What each label and each result is to one class at one level."""
    clear = (truth.heights > height) & (truth.values[:, kitti.OCCLUSION] <= occlusion)
    clear &= truth.values[:, kitti.TRUNCATION] <= truncation
    own = truth.types == name
    return (
        np.select([own & clear, own | (truth.types == neighbour)], [COUNTED, NEUTRAL], SKIPPED),
        np.select([abs(found.heights) < height, found.types == name], [NEUTRAL, COUNTED], SKIPPED),
    )


def _averages(curves: Array) -> dict[str, list[float]]:
    """(levels, 41) precisions -> AP in percent over 40 and over 11 of the slots."""
    best = 100 * np.maximum.accumulate(curves[:, ::-1], axis=1)[:, ::-1]
    return {"R40": best[:, 1:].mean(axis=1).tolist(), "R11": best[:, ::4].mean(axis=1).tolist()}


def _notes(counts: dict[str, list[int]]) -> list[str]:
    notes = []
    for name, levels in counts.items():
        if few := {level: n for level, n in zip(LEVELS, levels, strict=True) if n < SLOTS}:
            limits = (f"{level} {max(n - 1, 0) * 2.5:g} (has {n})" for level, n in few.items())
            notes.append(
                f"{name} has too few labels to reach 100, which takes {SLOTS}. "
                f"The best possible R40: {', '.join(limits)}."
            )
    return notes
