"""Point files of any format, as x, y, z and whichever of intensity and age they have."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from boxwright import limits
from boxwright.data.sensors import read_scan
from boxwright.errors import InputError, require
from boxwright.geometry import Array

FIELDS = "x", "y", "z", "intensity", "age"
SUFFIXES = ".bin", ".npy", ".pcd", ".ply", ".las"

_OTHER_NAMES = {
    **dict.fromkeys(("i", "reflectance", "reflectivity", "remission"), "intensity"),
    **{"scalar_intensity": "intensity", "time_lag": "age"},
}
_FAR = 10_000.0  # metres, where float32 has steps of a millimetre
_LEAST_VALUES = 600  # from which to tell a headerless file's columns


class Cloud(NamedTuple):
    points: Array  # (N, len(fields)) float32, all finite
    fields: tuple[str, ...]


def read_cloud(path: Path, columns: Sequence[str] = ()) -> Cloud:
    """`columns` name those of a .bin or .npy file. A .bin file needs them."""
    require(path.is_file(), f"{path}: no such scan")
    require(path.suffix.lower() in SUFFIXES, f"{path}: a scan is one of {', '.join(SUFFIXES)}")
    limits.require_within(path, path.stat().st_size, limits.SCAN_BYTES, "bytes")
    try:
        with warnings.catch_warnings(action="ignore"):
            named = _READERS[path.suffix.lower()](path, columns)
            named = {name.casefold(): values for name, values in named.items()}
            named = {_OTHER_NAMES.get(name, name): values for name, values in named.items()} | named
            require(named.keys() >= set("xyz"), f"{path}: has no fields x, y and z")
            limits.require_within(path, len(named["x"]), limits.POINTS, "points")
            fields = tuple(name for name in FIELDS if name in named)
            points = np.empty((len(named["x"]), len(fields)), np.float32)
            for column, name in zip(points.T, fields, strict=True):
                column[:] = np.ravel(named[name])
    except (InputError, OSError):
        raise
    except Exception as error:  # each library has its own
        reason = " ".join(str(error).split())
        raise InputError(f"{path}: not a readable scan, or cut off ({reason:.200})") from None
    if not (finite := np.isfinite(points)).all():
        points = points[finite.all(axis=1)]
    sample = abs(points[:: len(points) // 64 + 1, :3])
    require(
        (sample > _FAR).any(1).sum() <= len(sample) / 2,
        f"{path}: its points lie over {_FAR:,.0f} from the origin. Scans and labels must be in "
        "metres, around the sensor",
    )
    return Cloud(points, fields)


def usual_columns(count: int) -> tuple[str, ...]:
    """Past the fourth, a column could be anything, so it is not used."""
    return (*FIELDS[:4], *(f"column {k + 1}" for k in range(4, count)))[:count]


def count_columns(path: Path) -> int | None:
    """A .bin file's columns, if its values show them clearly. Its size alone never decides.

    Columns differ in their signs, magnitudes and roundness, so these repeat with the row.
    """
    values = np.fromfile(path, "<f4", 50_400)
    if len(values) < _LEAST_VALUES:
        return None
    sizes = abs(np.nan_to_num(values))
    require(
        np.mean((sizes > 1e20) | ((sizes > 0) & (sizes < 1e-20))) < 0.05,
        f"{path}: does not hold float32 numbers; save it so, or as .npy",
    )
    traits = np.stack(
        [values < 0, sizes == np.floor(sizes), *(sizes > 4.0**k for k in range(-1, 4))]
    )
    traits = traits - traits.mean(1, keepdims=True)
    explained = {
        count: np.square(
            traits[:, : len(values) // count * count].reshape(7, -1, count).mean(1)
        ).mean()
        for count in range(3, 13)
    }
    most = max(explained.values())
    fewest = next(count for count, share in explained.items() if share >= 0.9 * most)
    return fewest if most > max(0.002, 5 / len(values)) else None


def _by_column(path: Path, table: Array, columns: Sequence[str]) -> Mapping[str, Array]:
    require(
        table.ndim == 2 and table.shape[1] >= 3 and table.shape[1] == len(columns or table.T),
        f"{path}: has shape {table.shape}, not (N, {len(columns) or '3 or more'})",
    )
    require(
        columns or not 3 <= len(table) <= 8 or table.shape[1] <= 100,
        f"{path}: has shape {table.shape}; each point must be a row",
    )
    return dict(zip(columns or usual_columns(table.shape[1]), table.T, strict=True))


def _by_name(records: Array) -> Mapping[str, Array]:
    return {name: records[name] for name in records.dtype.names or ()}


def _bin(path: Path, columns: Sequence[str]) -> Mapping[str, Array]:
    return _by_column(path, read_scan(path, columns), columns)


def _npy(path: Path, columns: Sequence[str]) -> Mapping[str, Array]:
    table = np.load(path, mmap_mode="r")
    return _by_name(table) if table.dtype.names else _by_column(path, table, columns)


def _pcd(path: Path, _: Sequence[str]) -> Mapping[str, Array]:
    from pypcd4.pypcd4 import PointCloud

    head, data, body = path.read_bytes().partition(b"\nDATA ")
    lines = {words[0]: words for line in head.splitlines() if (words := line.split())}
    # PCL writes padding fields that have a count of 0, which the library refuses.
    for key in (b"FIELDS", b"SIZE", b"TYPE", b"COUNT") * (b"COUNT" in lines):
        lines[key] = [
            w for w, count in zip(lines[key], lines[b"COUNT"], strict=True) if count != b"0"
        ]
    lines.setdefault(b"COUNT", [b"COUNT", *[b"1"] * (len(lines.get(b"FIELDS", ())) - 1)])
    head = b"\n".join(b" ".join(words) for words in sorted(lines.values()))
    if body.startswith(b"ascii"):  # the library splits at single spaces only
        body = b"\n".join(b" ".join(line.split()) for line in body.splitlines())
    limits.require_within(path, int(lines[b"POINTS"][1]), limits.POINTS, "points")
    values = sum(abs(int(count)) for count in lines[b"COUNT"][1:])
    limits.require_within(path, values, limits.POINT_VALUES, "values for each point")
    cloud = PointCloud.from_fileobj(io.BytesIO(head + data + body))  # type: ignore[arg-type]
    records = np.atleast_1d(cloud.pc_data)
    _require_all(path, len(records), cloud.metadata.points)
    return _by_name(records)


def _ply(path: Path, _: Sequence[str]) -> Mapping[str, Array]:
    from trimesh.exchange.ply import load_ply

    with path.open("rb") as file:
        vertices = load_ply(file, skip_materials=True)["metadata"]["_ply_raw"]["vertex"]
    named = {name: vertices["data"][name] for name in vertices["properties"]}
    _require_all(path, min(map(len, named.values())), vertices["length"])
    return named


def _las(path: Path, _: Sequence[str]) -> Mapping[str, Array]:
    import laspy

    with laspy.open(path, read_evlrs=False) as file:
        stated, size = file.header.point_count, file.header.point_format.size
        _require_all(
            path,
            min(stated, (path.stat().st_size - file.header.offset_to_point_data) // size),
            stated,
        )
        records = file.read_points(-1)
    return {name: np.asarray(getattr(records, name)) for name in FIELDS[:4]}


def _require_all(path: Path, found: int, stated: int) -> None:
    require(found == stated, f"{path}: holds {found} points where its header says {stated}")


_READERS: dict[str, Callable[[Path, Sequence[str]], Mapping[str, Array]]]
_READERS = dict(zip(SUFFIXES, (_bin, _npy, _pcd, _ply, _las), strict=True))
