"""Sensor files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from boxwright import limits
from boxwright.errors import InputError, require
from boxwright.geometry import Array

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".PNG", ".JPG", ".JPEG")


def require_scan(path: Path, fields: Sequence[str]) -> str:
    """Check that the file is there and holds whole rows, and return their description."""
    require(path.is_file(), f"{path}: no such scan")
    size, columns = path.stat().st_size, len(fields)
    limits.require_within(path, size // (4 * columns), limits.POINTS, "points")
    layout = f"rows of {columns} float32 values ({', '.join(fields)})"
    if size % (4 * columns):
        others = " or ".join(str(n) for n in range(3, 7) if size % (4 * n) == 0)
        hint = f", or it has {others} columns" if others else ""
        raise InputError(f"{path}: {size} bytes are not whole {layout}; it is cut off{hint}")
    return layout


def read_scan(path: Path, fields: Sequence[str]) -> Array:
    """A headerless file of float32 rows -> (N, len(fields)), less any row that is not finite."""
    layout = require_scan(path, fields)
    points = np.fromfile(path, "<f4").reshape(-1, len(fields))
    if not (finite := np.isfinite(points)).all():
        points = points[finite.all(axis=1)]
    # Read with the wrong number of columns, coordinates land among the intensities.
    require(
        tuple(fields[3:4]) != ("intensity",)
        or np.count_nonzero(points[:, 3] < -1) <= 0.02 * len(points),
        f"{path}: does not hold {layout}: read that way, many intensities are negative",
    )
    return points


def image_size(path: Path) -> tuple[int, int]:
    """Width and height, from the file's header."""
    with opened_image(path) as image:
        return image.size


@contextmanager
def opened_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            limits.require_within(path, image.width * image.height, limits.PIXELS, "pixels")
            yield image
    except InputError:
        raise
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: not a readable image ({error})") from None
