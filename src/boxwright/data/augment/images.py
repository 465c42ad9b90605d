"""Bringing camera images to a network's size, and the random changes made to them in training."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from boxwright.data.io.sensors import opened_image
from boxwright.errors import require
from boxwright.geometry import Array, Camera
from boxwright.ops.cpu.compiling import kernel
from boxwright.settings import NonNegative, Positive, Settings, Share

_YIQ_FROM_RGB = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])

# To coordinates in which pixel (0, 0) spans 0 to 1.
EDGES_FROM_CENTRES = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])


class ImagesConfig(Settings, frozen=True):
    zoom: tuple[Positive, Positive] = (1.0, 1.0)
    shift: Share = 0.0
    chance: Share = 1.0
    mirror: Share = 0.0
    roll: NonNegative = 0.0
    brightness: NonNegative = 0.0
    contrast: Share = 0.0
    saturation: Share = 0.0
    hue: NonNegative = 0.0
    grid_mask: Share = 0.0

    def __post_init__(self) -> None:
        require(self.zoom[0] <= self.zoom[1], "augment.images.zoom is the least, then the greatest")


class Framing(NamedTuple):
    """Which part of an image the network gets. By default: as much of the bottom as fits."""

    size: tuple[int, int]  # the network's width and height
    crop_bottom: float = 0.0  # the share of the image's height that is left out first
    pillow_resize: bool = False
    zoom: float = 1.0
    column: float = 0.5  # where a narrower view lies, from 0 at the left to 1 at the right
    mirror: bool = False
    roll: float = 0.0

    def varied(self, config: ImagesConfig, rng: np.random.Generator) -> "Framing":
        zoom = rng.uniform(*config.zoom)
        mirror = rng.random() < config.mirror
        roll = rng.uniform(-config.roll, config.roll)
        return self._replace(zoom=zoom, column=rng.random(), mirror=mirror, roll=roll)

    def scale(self, camera: Camera) -> float:
        (width, height), (own_width, own_height) = self.size, camera.size
        return self.zoom * max(width / own_width, height / own_height / (1 - self.crop_bottom))

    def view_from_image(self, camera: Camera) -> Array:
        """(3, 3), between coordinates in which a pixel's centre is whole, as in calibrations."""
        width, height = self.size
        scale = self.scale(camera)
        left = self.column * (scale * camera.size[0] - width)
        top = scale * camera.size[1] * (1 - self.crop_bottom) - height
        centred = [[scale, 0, -left - width / 2], [0, scale, -top - height / 2], [0, 0, 1]]
        cos = np.cos(self.roll)
        sin = np.sin(self.roll)
        sign = -1 if self.mirror else 1
        turn = np.array([[sign * cos, sin, width / 2], [-sign * sin, cos, height / 2], [0, 0, 1]])
        return np.linalg.inv(EDGES_FROM_CENTRES) @ turn @ centred @ EDGES_FROM_CENTRES


def warped(
    camera: Camera, name: str, view_from_image: Array, size: tuple[int, int], bicubic: bool = False
) -> Array:
    """The (height, width, 3) RGB bytes of a view of the camera's image, black outside it."""
    pixels, factor = _read(camera, name, float(np.hypot(*view_from_image[0, :2])), bicubic)
    shrunk = np.diag([1 / factor, 1 / factor, 1]) @ EDGES_FROM_CENTRES
    return _warp(pixels, shrunk @ np.linalg.inv(EDGES_FROM_CENTRES @ view_from_image), *size)


def require_image(camera: Camera, name: str) -> None:
    """`name` says which camera of which frame this is."""
    require(camera.image is not None, f"{name} has no image")
    require(
        isinstance(camera.image, np.ndarray) or (camera.image and camera.image.is_file()),
        f"{camera.image!s:.300}: no such file, so {name} has no image",
    )


def _read(camera: Camera, name: str, scale: float, bicubic: bool) -> tuple[Array, float]:
    """The image, shrunk to about `scale` of its size or more, and the factor that did it."""
    require_image(camera, name)
    source = camera.image
    given = isinstance(camera.image, np.ndarray)
    if isinstance(source, np.ndarray):
        require(source.dtype == np.uint8, f"{name}: the image must be uint8, not {source.dtype}")
    with Image.fromarray(source) if given else opened_image(source) as image:  # type: ignore[arg-type]
        require(
            image.size == tuple(camera.size),
            f"{name}: the image is {image.size}, but its calibration is for {camera.size}",
        )
        require(image.mode[0] not in "IF", f"{name}: has over 8 bits a channel; save it with 8")
        wanted = round(scale * image.width) or 1, round(scale * image.height) or 1
        if bicubic:
            return np.asarray(image.convert("RGB").resize(wanted)), image.width / wanted[0]
        image.draft("RGB", wanted)
        drafted = round(camera.size[0] / image.width)  # JPEG can decode straight to less
        factor = max(int(1 / (scale * drafted)), 1)
        return np.asarray(image.convert("RGB").reduce(factor)), drafted * factor


@kernel
def _warp(pixels: Array, source_from_view: Array, width: int, height: int) -> Array:
    out = np.zeros((height, width, 3), np.uint8)
    m = source_from_view
    rows, columns = pixels.shape[:2]
    for v in range(height):
        x, y = m[0, 1] * (v + 0.5) + m[0, 2] - 0.5, m[1, 1] * (v + 0.5) + m[1, 2] - 0.5
        for u in range(width):
            sx, sy = x + m[0, 0] * (u + 0.5), y + m[1, 0] * (u + 0.5)
            if -0.5 <= sx <= columns - 0.5 and -0.5 <= sy <= rows - 0.5:
                # In 256ths of a pixel.
                fx, fy = np.uint32(max(sx, 0.0) * 256 + 0.5), np.uint32(max(sy, 0.0) * 256 + 0.5)
                left = np.uint32(fx >> 8)
                top = np.uint32(fy >> 8)
                a = fx & 255
                b = fy & 255
                right, bottom = (
                    np.uint32(min(left + 1, columns - 1)),
                    np.uint32(min(top + 1, rows - 1)),
                )
                for k in range(3):
                    upper = pixels[top, left, k] * (256 - a) + pixels[top, right, k] * a
                    lower = pixels[bottom, left, k] * (256 - a) + pixels[bottom, right, k] * a
                    out[v, u, k] = (upper * (256 - b) + lower * b + 32768) >> 16
    return out


def random_colour_jitter(config: ImagesConfig, rng: np.random.Generator) -> Array:
    """(3, 4): an affine map of RGB. Each of its four changes is made half of the time."""
    limits = config.brightness, config.contrast, config.saturation, config.hue
    brightness, contrast, saturation, hue = rng.uniform(-1, 1, 4) * limits * rng.integers(2, size=4)
    cos, sin = (1 + saturation) * np.cos(hue), (1 + saturation) * np.sin(hue)
    mixed = (
        np.linalg.inv(_YIQ_FROM_RGB) @ [[1, 0, 0], [0, cos, -sin], [0, sin, cos]] @ _YIQ_FROM_RGB
    )
    return (1 + contrast) * np.column_stack([mixed, np.full(3, brightness)])


def random_grid(
    config: ImagesConfig, size: tuple[int, int], rng: np.random.Generator
) -> list[Array]:
    """Marks for the columns and the rows. The pixels marked in both, a quarter, are blanked."""
    period = rng.integers(2, size[1])
    used = rng.random() < config.grid_mask
    return [((np.arange(n) + rng.integers(period)) % period < period // 2) & used for n in size]


@kernel
def nearest_depths(points: Array, image_from_lidar: Array, stride: int, out: Array) -> None:
    """Lower each cell of the (rows, columns) map to the depth of the nearest point in it."""
    m = image_from_lidar
    for i in range(len(points)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        depth = m[2, 0] * x + m[2, 1] * y + m[2, 2] * z + m[2, 3]
        if depth >= 0.1:
            u = (m[0, 0] * x + m[0, 1] * y + m[0, 2] * z + m[0, 3]) / (depth * stride)
            v = (m[1, 0] * x + m[1, 1] * y + m[1, 2] * z + m[1, 3]) / (depth * stride)
            if 0 <= u < out.shape[1] and 0 <= v < out.shape[0]:
                out[int(v), int(u)] = min(out[int(v), int(u)], depth)
