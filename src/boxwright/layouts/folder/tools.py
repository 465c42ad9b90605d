"""Label files as two labelling tools write them. A tilted box is set upright, and counted."""

from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import astuple

from boxwright.data.dataset import MOST_TILT, TILTED
from boxwright.data.io.rows import MAX_METRES, named_boxes
from boxwright.data.io.table import clean_name
from boxwright.errors import require
from boxwright.files import read_json, spelt
from boxwright.geometry import Array, Boxes, transform_points, wrap_angle
from boxwright.layouts.kitti import rows as kitti
from boxwright.layouts.kitti.calibration import read_calibration
from boxwright.omissions import record

_Number = Annotated[float, Meta(ge=-MAX_METRES, le=MAX_METRES)]
_Name = Annotated[str, Meta(pattern=r"\S")]


class _Vector(Struct):
    x: _Number
    y: _Number
    z: _Number


class _Placement(Struct):
    position: _Vector
    scale: _Vector
    rotation: _Vector


class _SustechBox(Struct):
    psr: _Placement
    obj_type: _Name
    obj_id: str | int | None = None


class _SustechFile(Struct):
    objs: list[_SustechBox]


def read_sustechpoints(path: Path) -> Boxes:
    content = read_json(path, list[_SustechBox] | _SustechFile)  # type: ignore[arg-type]
    boxes = content.objs if isinstance(content, _SustechFile) else content
    turns = np.reshape([astuple(box.psr.rotation) for box in boxes], (-1, 3))
    rows = [[*astuple(box.psr.position), *astuple(box.psr.scale)] for box in boxes]
    geometry = np.column_stack([np.reshape(rows, (-1, 6)), _yaws(path, turns)])
    ids = [str(box.obj_id) for box in boxes]
    return named_boxes(path, geometry, [clean_name(b.obj_type) for b in boxes], ids)


class _Sides(Struct):
    length: _Number
    width: _Number
    height: _Number


class _CloudBox(Struct):
    name: _Name
    centroid: _Vector | None = None
    dimensions: _Sides | None = None
    rotations: _Vector | None = None
    vertices: (
        Annotated[list[tuple[_Number, _Number, _Number]], Meta(min_length=8, max_length=8)] | None
    ) = None


class _CloudFile(Struct):
    objects: list[_CloudBox]


class _Project(Struct):
    format: str


def read_labelcloud(path: Path) -> Boxes:
    project = path.with_name("_classes.json")
    form = read_json(project, _Project).format if project.is_file() else ""
    if path.suffix.lower() == ".txt":
        require(
            form in ("kitti", "kitti_untransformed"),
            f"{path}: its boxes could be in the camera's frame or the scan's. The format in "
            f"{project} must say: kitti or kitti_untransformed",
        )
        return _labelcloud_rows(path, transformed=form == "kitti")
    boxes = read_json(path, _CloudFile).objects
    rows = []
    ups = []
    for box in boxes:
        centre, sides, turn = box.centroid, box.dimensions, box.rotations
        if box.vertices:
            corners = np.array(box.vertices)
            edges = corners[[3, 1, 4]] - corners[0]
            yaw = np.arctan2(edges[0, 1], edges[0, 0])
            rows.append([*corners.mean(0), *np.linalg.norm(edges, axis=1), yaw])
            ups.append(edges[2, 2] / (rows[-1][5] or 1))
            continue
        require(
            centre and sides and turn, f"{path}: a box needs a centroid, dimensions and rotations"
        )
        assert centre and sides and turn
        require(
            form in ("centroid_abs", "centroid_rel") or not (turn.x or turn.y or turn.z),
            f"{path}: its rotations could be degrees or radians. The format in {project} must say: "
            "centroid_abs or centroid_rel",
        )
        yaw = np.radians((turn.z + 180) % 360 - 180) if form == "centroid_abs" else turn.z
        rows.append([centre.x, centre.y, centre.z, sides.length, sides.width, sides.height, yaw])
        ups.append(
            np.cos((np.pi / 180 if form == "centroid_abs" else 1) * np.r_[turn.x, turn.y]).prod()
        )
    _count_tilts(path, ups)
    return named_boxes(
        path, np.reshape(rows, (-1, 7)), [clean_name(box.name) for box in boxes], None
    )


def _labelcloud_rows(path: Path, transformed: bool) -> Boxes:
    """KITTI's columns. Untransformed, they hold the centre and the yaw as they are."""
    rows = kitti.read_labels(path, clean_name)
    values = rows.values[rows.boxed]
    centres, sizes, yaws = (
        values[:, kitti.LOCATION],
        values[:, kitti.HWL],
        values[:, kitti.ROTATION],
    )
    if transformed:
        calibration = spelt(path.parents[1] / f"calib/{path.stem}.txt")
        lidar_from_cam = np.linalg.inv(read_calibration(calibration, lens=False)[1])
        centres = transform_points(lidar_from_cam, centres) + sizes[:, :1] * [0, 0, 0.5]
        yaws = wrap_angle(np.pi / 2 - yaws)  # labelCloud's own, a half-turn from KITTI's
    names = [name for name, boxed in zip(rows.types, rows.boxed, strict=True) if boxed]
    return named_boxes(path, np.column_stack([centres, sizes[:, ::-1], yaws]), names, None)


def _yaws(path: Path, turns: Array) -> Array:
    """Of (N, 3) turns about x, y and z. Half-turns about both x and y are one about z."""
    cosines = np.cos(turns[:, :2])
    _count_tilts(path, cosines.prod(axis=1).tolist())
    return np.where((cosines < 0).all(axis=1), wrap_angle(turns[:, 2] + np.pi), turns[:, 2])


def _count_tilts(path: Path, ups: list[float]) -> None:
    """`ups` are the z of each box's own upward axis."""
    record(TILTED, path, int((np.array(ups) < np.cos(MOST_TILT)).sum()), len(ups))
