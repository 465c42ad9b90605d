"""Label files as two labelling tools write them. A box's tilt is dropped."""

from pathlib import Path
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from boxwright.data.folder.rows import MAX_METRES, named_boxes
from boxwright.data.folder.table import clean_name
from boxwright.errors import require
from boxwright.files import read_json
from boxwright.geometry import Boxes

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


def read_sustechpoints(path: Path) -> Boxes:
    boxes = read_json(path, list[_SustechBox])
    rows = [
        [p.position.x, p.position.y, p.position.z, p.scale.x, p.scale.y, p.scale.z, p.rotation.z]
        for p in (box.psr for box in boxes)
    ]
    # A box with no id is a track of its own.
    ids = [f"{path} {k}" if b.obj_id in (None, "") else str(b.obj_id) for k, b in enumerate(boxes)]
    return named_boxes(np.reshape(rows, (-1, 7)), [clean_name(b.obj_type) for b in boxes], ids)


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
    boxes, project, rows = read_json(path, _CloudFile).objects, path.with_name("_classes.json"), []
    form = read_json(project, _Project).format if project.is_file() else ""
    for box in boxes:
        centre, sides, turn = box.centroid, box.dimensions, box.rotations
        if box.vertices:
            corners = np.array(box.vertices)
            edges = corners[[3, 1, 4]] - corners[0]
            yaw = np.arctan2(edges[0, 1], edges[0, 0])
            rows.append([*corners.mean(0), *np.linalg.norm(edges, axis=1), yaw])
            continue
        require(
            centre and sides and turn, f"{path}: a box needs a centroid, dimensions and rotations"
        )
        assert centre and sides and turn
        require(
            form in ("centroid_abs", "centroid_rel") or not turn.z,
            f"{path}: its rotations could be degrees or radians. The format in {project} must say: "
            "centroid_abs or centroid_rel",
        )
        yaw = np.radians((turn.z + 180) % 360 - 180) if form == "centroid_abs" else turn.z
        rows.append([centre.x, centre.y, centre.z, sides.length, sides.width, sides.height, yaw])
    return named_boxes(np.reshape(rows, (-1, 7)), [clean_name(box.name) for box in boxes], None)
