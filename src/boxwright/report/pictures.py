"""Boxes drawn on scans from above, and on camera images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from boxwright.data import Frame
from boxwright.geometry import BOX_EDGES, Boxes, corners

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
    _finish(figure, path, min_score)


def save_camera_views(path: Path, frame: Frame, found: Boxes, min_score: float) -> None:
    """The frame's images with its labels and the boxes found. A cross marks a box's front."""
    cameras = {name: c for name, c in frame.cameras.items() if isinstance(c.image, Path)}
    columns = min(len(cameras), 3)
    rows, (width, height) = -(-len(cameras) // columns), next(iter(cameras.values())).size
    size = 16, rows * (16 / columns * height / width + 0.3) + 0.4
    figure = Figure(figsize=size, layout="constrained")
    assert found.scores is not None
    layers = (frame.boxes, _LABEL, 1.8), (found[found.scores >= min_score], _FOUND, 0.9)
    for place, (name, camera) in enumerate(cameras.items(), start=1):
        axes = figure.add_subplot(rows, columns, place)
        with Image.open(str(camera.image)) as image:
            axes.imshow(image.convert("RGB"))
        for boxes, colour, thickness in (layer for layer in layers if layer[0]):
            edges = corners(np.asarray(boxes))[:, [*BOX_EDGES, (0, 7), (3, 4)]]
            lines = list(camera.segments(edges).reshape(-1, 2, 2))
            axes.add_collection(LineCollection(lines, colors=colour, linewidths=thickness), False)
        axes.set_axis_off()
        axes.set_title(name, parse_math=False)
    _finish(figure, path, min_score, frame.boxes is not None)


def _finish(figure: Figure, path: Path, min_score: float, labelled: bool = True) -> None:
    handles = [Line2D([], [], color=_LABEL, lw=2.5), Line2D([], [], color=_FOUND)]
    names = ["Label", "Detection" + f" scoring {min_score} or more" * (min_score > 0)]
    figure.legend(
        handles[not labelled :], names[not labelled :], loc="outside lower center", ncols=2
    )
    figure.savefig(path, dpi=110)


def _outline(axes: Axes, boxes: Boxes, colour: str, width: float) -> None:
    """Each footprint, with a line from its centre to the middle of its front."""
    base = corners(boxes.geometry)[:, :4, 1::-1]
    nose = base[:, [0, 3]].mean(axis=1, keepdims=True)
    paths = np.concatenate([base.mean(axis=1, keepdims=True), nose, base, nose], axis=1)
    axes.add_collection(LineCollection(list(paths), colors=colour, linewidths=width))
