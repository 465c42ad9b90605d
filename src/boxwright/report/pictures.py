"""Boxes drawn on scans from above and on camera images, and precision-recall curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image, ImageDraw

from boxwright.data import Dataset, Frame
from boxwright.data.augment.images import warped
from boxwright.geometry import BOX_EDGES, Array, Boxes, Camera, corners

LABEL, FOUND = "#009e73", "#d55e00"
_MOST_POINTS, _MOST_NAMES = 150_000, 30


def shown_points(dataset: Dataset, index: int) -> Array:
    """The frame's own scan, thinned if it is very large. A frame without one has no points."""
    points = dataset[index].read_points(1) if dataset.has_scan(index) else np.empty((0, 3))
    return points[:: len(points) // _MOST_POINTS + 1]


def top_view(axes: Axes, points: Array, labels: Boxes | None, found: Boxes | None) -> None:
    """Forward is up. The view holds every box, and most of the points near them."""
    layers = [layer for layer in ((labels, LABEL, 2.0), (found, FOUND, 1.0)) if layer[0]]
    if len(points):
        x, y, z = points[:, :3].T
        low, high = np.quantile(z, [0.05, 0.95])
        size = float(np.clip(20_000 / len(points), 0.5, 6))
        axes.scatter(
            y, x, size, z, cmap="Greys", vmin=low - 0.6 * (high - low), vmax=high, linewidths=0
        )
    bulk = np.quantile(points[:, :2], [0.05, 0.95], 0) if len(points) else 9 * np.eye(2)
    outlines = [corners(np.asarray(boxes))[..., :2].reshape(-1, 2) for boxes, *_ in layers]
    places = np.concatenate(outlines or [bulk])
    middle, half = (
        (np.min(places, 0) + np.max(places, 0)) / 2,
        0.65 * np.ptp(places, 0).max() + 1e-3,
    )
    half *= 1.5 if sum(len(boxes or ()) for boxes, *_ in layers) < 4 else 0.85
    for boxes, colour, width in layers:
        assert boxes is not None
        _outline(axes, boxes, colour, width)
        named = min(len(boxes), _MOST_NAMES) if boxes is layers[-1][0] else 0
        for k in range(named):
            text = boxes.names[k] + ("" if boxes.scores is None else f" {boxes.scores[k]:.2f}")
            axes.annotate(
                text, tuple(boxes.geometry[k, 1::-1]), (9, 0), textcoords="offset points",
                color=colour, fontsize=7, parse_math=False, in_layout=False, clip_on=True,
            )  # fmt: skip
    axes.set(xlim=(middle[1] + half, middle[1] - half), ylim=(middle[0] - half, middle[0] + half))
    axes.set(xlabel="y (m)", ylabel="x (m)", aspect="equal")


def camera_picture(
    camera: Camera, labels: Boxes | None, found: Boxes | None, width: int
) -> Image.Image | None:
    """The image with the boxes drawn, if it is there. A cross marks a box's front."""
    if camera.image is None or (isinstance(camera.image, Path) and not camera.image.is_file()):
        return None
    scale = 2 * width / camera.size[0]  # drawn at twice the size, for smooth lines
    size = (2 * width, max(round(scale * camera.size[1]), 2))
    zoom = np.diag([scale, scale, 1])
    picture = Image.fromarray(warped(camera, "a camera", zoom, size))
    pen = ImageDraw.Draw(picture)
    for boxes, colour, thickness in (labels, LABEL, 4), (found, FOUND, 2):
        edges = corners(np.asarray(boxes) if boxes else np.empty((0, 7)))[
            :, [*BOX_EDGES, (0, 7), (3, 4)]
        ]
        lines = scale * camera.segments(edges).reshape(-1, 4)
        for line in lines[(abs(lines) < 1e6).all(1)]:
            pen.line(line.tolist(), colour, thickness)
    return picture.reduce(2)


def curve_figure(curves: Mapping[str, Mapping[str, Array]]) -> Figure:
    """A panel for each title, with each class's precision at evenly spaced recalls."""
    figure = Figure(figsize=(4 * len(curves) + 1.5, 3.6), layout="constrained")
    for axes, (title, named) in zip(
        figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True
    ):
        lines = [
            axes.plot(np.linspace(0, 1, len(values)), values, ("-", "--", ":")[k // 10 % 3])[0]
            for k, values in enumerate(named.values())
        ]
        axes.set(title=title, xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
        axes.grid(alpha=0.3)
    legend = figure.legend(lines, list(named), loc="outside right upper", fontsize=8)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def save_top_views(
    path: Path, frames: Sequence[Frame], found: Sequence[Boxes], min_score: float
) -> None:
    """One panel for each frame, with its labels and the boxes found in it."""
    figure = Figure(figsize=(6 * len(frames), 6.6), layout="constrained")
    panels = figure.subplots(1, len(frames), squeeze=False)[0]
    for axes, frame, boxes in zip(panels, frames, found, strict=True):
        top_view(axes, frame.points, frame.boxes, boxes[np.asarray(boxes.scores) >= min_score])
        axes.set_title(f"Frame {frame.id}", parse_math=False)
    _finish(figure, path, min_score)


def save_camera_views(path: Path, frame: Frame, found: Boxes, min_score: float) -> None:
    """The frame's images with its labels and the boxes found."""
    columns = min(len(frame.cameras), 3)
    found = found[np.asarray(found.scores) >= min_score]
    rows, (width, height) = (
        -(-len(frame.cameras) // columns),
        next(iter(frame.cameras.values())).size,
    )
    size = 16, rows * (16 / columns * height / width + 0.3) + 0.4
    figure = Figure(figsize=size, layout="constrained")
    for place, (name, camera) in enumerate(frame.cameras.items(), start=1):
        axes = figure.add_subplot(rows, columns, place)
        if picture := camera_picture(camera, frame.boxes, found, 1740 // columns):
            axes.imshow(picture)
        axes.set_axis_off()
        axes.set_title(name, parse_math=False)
    _finish(figure, path, min_score, frame.boxes is not None)


def _finish(figure: Figure, path: Path, min_score: float, labelled: bool = True) -> None:
    handles = [Line2D([], [], color=LABEL, lw=2.5), Line2D([], [], color=FOUND)]
    names = ["Label", f"Detection scoring {min_score} or more" if min_score > 0 else "Detection"]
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
