"""Scans and boxes, seen from above."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from boxwright.data import Frame
from boxwright.geometry import Boxes, corners

_LABEL, _FOUND = "#009e73", "#d55e00"
_REACH = 52.0  # metres ahead


def save_top_views(
    path: Path, frames: Sequence[Frame], found: Sequence[Boxes], min_score: float
) -> None:
    """One panel for each frame, with its labels and the boxes found in it."""
    figure = Figure(figsize=(6 * len(frames), 7.2), layout="constrained")
    panels = figure.subplots(1, len(frames), squeeze=False)[0]
    for axes, frame, boxes in zip(panels, frames, found, strict=True):
        x, y, z = frame.points[:, :3].T
        axes.scatter(y, x, s=0.8, c=z, cmap="Greys", vmin=-3, vmax=0, linewidths=0)
        if frame.boxes is not None:
            _outline(axes, frame.boxes, _LABEL, 2.5)
        assert boxes.scores is not None
        shown = boxes.scores >= min_score
        _outline(axes, boxes[shown], _FOUND, 1.0)
        for i in np.flatnonzero(shown):
            text, (ahead, left) = f"{boxes.names[i]} {boxes.scores[i]:.2f}", boxes.geometry[i, :2]
            axes.annotate(
                text, (left, ahead), (9, 0), textcoords="offset points",
                color=_FOUND, fontsize=7, parse_math=False,
            )  # fmt: skip
        axes.set(xlim=(0.45 * _REACH, -0.45 * _REACH), ylim=(0, _REACH), aspect="equal")
        axes.set(xlabel="y (m)", ylabel="x (m)")
        axes.set_title(f"Frame {frame.id}", parse_math=False)
    handles = [Line2D([], [], color=_LABEL, lw=2.5), Line2D([], [], color=_FOUND)]
    names = ["Label", f"Detection scoring {min_score} or more"]
    figure.legend(handles, names, loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=110)


def _outline(axes: Axes, boxes: Boxes, colour: str, width: float) -> None:
    """Each footprint, with a line from its centre to the middle of its front."""
    base = corners(boxes.geometry)[:, :4, 1::-1]
    nose = base[:, [0, 3]].mean(axis=1, keepdims=True)
    paths = np.concatenate([base.mean(axis=1, keepdims=True), nose, base, nose], axis=1)
    axes.add_collection(LineCollection(list(paths), colors=colour, linewidths=width))
