"""Image files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from boxwright import limits
from boxwright.errors import InputError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".PNG", ".JPG", ".JPEG")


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
