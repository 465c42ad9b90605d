"""Point files of any format, as their fields by name."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from boxwright import limits
from boxwright.errors import InputError, require
from boxwright.geometry import Array

FIELDS = "x", "y", "z", "intensity", "age"  # that a frame has by default, if its scan does
SUFFIXES = ".bin", ".npy", ".pcd", ".ply", ".las", ".laz"

Fields = Mapping[str, Array]

# Of several that a scan has, the first stands in.
_OTHER_NAMES = {
    "intensity": ("i", "reflectance", "reflectivity", "remission", "scalar_intensity", "signal"),
    "age": ("time_lag",),
}
_PLY_TYPES = {
    **{"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2"},
    **{"int": "i4", "uint": "u4", "float": "f4", "double": "f8"},
    **{name: np.dtype(name).str[1:] for name in ("int8", "int16", "int32", "int64", "float32")},
    **{name: np.dtype(name).str[1:] for name in ("uint8", "uint16", "uint32", "uint64", "float64")},
}


def read_fields(path: Path, columns: Sequence[str] = ()) -> Fields:
    """By small-letter names. `columns` name those of a .bin or .npy file; a .bin needs them."""
    require(path.is_file(), f"{path}: no such scan")
    require(path.suffix.lower() in SUFFIXES, f"{path}: a scan is one of {', '.join(SUFFIXES)}")
    limits.require_within(path, path.stat().st_size, limits.SCAN_BYTES, "bytes")
    try:
        named = _READERS[path.suffix.lower()](path, columns)
    except (InputError, OSError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # each library has its own, and Rust's is no Exception
        reason = " ".join(str(error).split())
        raise InputError(f"{path}: not a readable scan, or cut off ({reason:.200})") from None
    return usual_names(named, path)


def usual_names(named: Fields, source: object) -> Fields:
    """Without padding, and with any other name for intensity or age replaced."""
    fields = {name.casefold(): values for name, values in named.items() if name[:1] != "_"}
    for usual, others in _OTHER_NAMES.items():
        found = next((name for name in (usual, *others) if name in fields), None)
        fields = {usual if name == found else name: values for name, values in fields.items()}
    require(fields.keys() >= set("xyz"), f"{source}: has no fields x, y and z")
    limits.require_within(source, len(fields["x"]), limits.POINTS, "points")
    return fields


def by_name(records: Array) -> Fields:
    """Of a structured array of any shape. A field of several values is left out."""
    kinds = records.dtype
    single = (name for name in kinds.names or () if kinds[name].kind in "fiub")
    return {name: records[name].reshape(-1) for name in single}


def as_rows(table: Array, source: object) -> Array:
    """(N, F), from that or from an organised cloud, (rows, columns, F)."""
    require(
        table.ndim in (2, 3) and table.shape[-1] >= 3 and table.dtype.kind in "fiu",
        f"{source}: has shape {table.shape} and type {table.dtype}, not numbers (N, 3 or more)",
    )
    require(
        not 3 <= len(table) <= 8 or table.shape[-1] <= 100,
        f"{source}: has shape {table.shape}; each point must be a row",
    )
    return table.reshape(-1, table.shape[-1])


def require_rows(path: Path, columns: Sequence[str]) -> None:
    """That a .bin file is there, and holds whole rows."""
    require(path.is_file(), f"{path}: no such scan")
    size = path.stat().st_size
    limits.require_within(path, size // (4 * len(columns)), limits.POINTS, "points")
    if size % (4 * len(columns)):
        others = " or ".join(str(n) for n in range(3, 7) if size % (4 * n) == 0)
        hint = f", or it has {others} columns" if others else ""
        raise InputError(
            f"{path}: {size} bytes are not whole {rows_of(columns)}; it is cut off{hint}"
        )


def rows_of(columns: Sequence[str]) -> str:
    return f"rows of {len(columns)} float32 values ({', '.join(columns)})"


def read_bin(path: Path, columns: Sequence[str]) -> Array:
    require_rows(path, columns)
    return np.fromfile(path, "<f4").reshape(-1, len(columns))


def unnamed_columns(count: int) -> tuple[str, ...]:
    """Past the fourth, a column could be anything."""
    return (*FIELDS[:4], *(f"column {k + 1}" for k in range(4, count)))[:count]


def _bin(path: Path, columns: Sequence[str]) -> Fields:
    return dict(zip(columns, read_bin(path, columns).T, strict=True))


def _npy(path: Path, columns: Sequence[str]) -> Fields:
    table = np.load(path, mmap_mode="r")
    if table.dtype.names:
        return by_name(table)
    table = as_rows(table, path)
    require(
        len(columns) in (0, table.shape[1]),
        f"{path}: has {table.shape[1]} columns, not {len(columns)} ({', '.join(columns)})",
    )
    return dict(zip(columns or unnamed_columns(table.shape[1]), table.T, strict=True))


def _pcd(path: Path, _: Sequence[str]) -> Fields:
    from pypcd4.pypcd4 import PointCloud

    head, data, body = path.read_bytes().partition(b"\nDATA ")
    header = _pcd_header(head.decode("latin-1"))
    limits.require_within(path, int(header["POINTS"][0]), limits.POINTS, "points")
    values = sum(abs(int(count)) for count in header["COUNT"])
    limits.require_within(path, values, limits.POINT_VALUES, "values for each point")
    if body.startswith(b"ascii"):  # the library splits at single spaces only
        body = b"\n".join(b" ".join(line.split()) for line in body.splitlines())
    head = "\n".join(" ".join([key, *words]) for key, words in header.items()).encode()
    with warnings.catch_warnings(action="ignore"):
        cloud = PointCloud.from_fileobj(io.BytesIO(head + data + body))  # type: ignore[arg-type]
    records = np.atleast_1d(cloud.pc_data)
    _require_all(path, len(records), cloud.metadata.points)
    return by_name(records)


def _pcd_header(text: str) -> dict[str, list[str]]:
    """Any version's, as the library wants it. Early ones have fewer lines."""
    given = {words[0]: words[1:] for line in text.splitlines() if (words := line.split())}
    names = given.get("FIELDS") or given["COLUMNS"]
    names = [f"_{k}" if name == "_" else name for k, name in enumerate(names)]
    defaults = {"SIZE": "4", "TYPE": "F", "COUNT": "1"}
    lines = {"FIELDS": names} | {k: given.get(k, [v] * len(names)) for k, v in defaults.items()}
    # PCL writes padding fields that have a count of 0.
    used = [count != "0" for count in lines["COUNT"]]
    lines = {
        key: [w for w, u in zip(words, used, strict=True) if u] for key, words in lines.items()
    }
    points = given.get("POINTS") or [str(int(given["WIDTH"][0]) * int(given["HEIGHT"][0]))]
    return lines | {"WIDTH": points, "POINTS": points}


def _ply(path: Path, _: Sequence[str]) -> Fields:
    """Only the vertices are read: mesh libraries fail on the empty faces that PCL writes."""
    head, end, body = path.read_bytes().partition(b"end_header")
    require(head.startswith(b"ply") and end, f"{path}: has no PLY header")
    form = ""
    elements = list[tuple[str, int, list[list[str]]]]()
    for word, *rest in filter(None, map(str.split, head.decode("latin-1").splitlines())):
        if word == "format":
            form = rest[0]
        elif word == "element":
            elements.append((rest[0], int(rest[1]), []))
        elif word == "property":
            elements[-1][2].append(rest)
    name, count, properties = next(own for own in elements if own[1] or own[0] == "vertex")
    require(name == "vertex", f"{path}: its vertices do not come first")
    order = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}[form]
    kinds = np.dtype([(field, order + _PLY_TYPES[kind]) for kind, field in properties])
    body = body.partition(b"\n")[2]
    limits.require_within(path, count, limits.POINTS, "points")
    if form == "ascii" and count:
        with warnings.catch_warnings(action="ignore"):
            records = np.loadtxt(io.BytesIO(body), kinds, max_rows=count, ndmin=1)
    else:
        records = np.frombuffer(body, kinds, min(count, len(body) // kinds.itemsize))
    _require_all(path, len(records), count)
    return by_name(records)


def _las(path: Path, _: Sequence[str]) -> Fields:
    import laspy

    # The parallel decoder's threads would not outlive a loader's fork.
    with laspy.open(path, read_evlrs=False, laz_backend=laspy.LazBackend.Lazrs) as file:
        header = file.header
        limits.require_within(path, header.point_count, limits.POINTS, "points")
        limits.require_within(path, header.point_format.size, limits.POINT_VALUES, "bytes a point")
        if not header.are_points_compressed:
            held = (path.stat().st_size - header.offset_to_point_data) // header.point_format.size
            _require_all(path, min(header.point_count, held), header.point_count)
        records = file.read_points(-1)
    names = *FIELDS[:4], *header.point_format.extra_dimension_names
    fields = {name: np.asarray(getattr(records, name)) for name in names}
    return {name: values for name, values in fields.items() if values.ndim == 1}


def _require_all(path: Path, found: int, stated: int) -> None:
    require(found == stated, f"{path}: holds {found} points where its header says {stated}")


_READERS: dict[str, Callable[[Path, Sequence[str]], Fields]]
_READERS = dict(zip(SUFFIXES, (_bin, _npy, _pcd, _ply, _las, _las), strict=True))
