"""CenterPoint's section of a recipe. The defaults are the published nuScenes pillar model."""

import math
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import force_setattr

from boxwright.errors import InputError, require
from boxwright.geometry import Array, Grid
from boxwright.models.settings import SCENE_KEYS, ModelSettings
from boxwright.plugins import Part, load_plugin
from boxwright.settings import (
    Names,
    NonNegative,
    Positive,
    Real,
    Settings,
    Share,
    Sizes,
    Width,
    explained_key,
)

Range = tuple[Real, Real, Real, Real, Real, Real]

MAX_PILLARS, MAX_VOXELS = 4096 * 4096, 2**30
ENCODER_STRIDES = {"pillars": 1, "voxels": 8}  # of the built-in encoders
_MIN_LAYERS = 24  # of voxels, for one to be left after the backbone's four halvings


class VoxelConfig(Settings, frozen=True):
    height: NonNegative = 0.0
    channels: tuple[Width, Width, Width, Width, Width] = (16, 32, 64, 128, 128)
    residual: bool = True


class NeckConfig(Settings, frozen=True):
    channels: Sizes = (64, 128, 256)
    strides: Sizes = (2, 2, 2)
    depths: tuple[Annotated[int, Meta(ge=0, le=64)], ...] = (3, 5, 5)
    resampled_channels: Width = 128


class LossConfig(Settings, frozen=True):
    box_weight: NonNegative = 0.25
    velocity_weight: NonNegative = 0.2
    peak_overlap: Share = 0.1
    min_radius: Annotated[int, Meta(ge=0, le=4096)] = 2
    box_radius: Annotated[float, Meta(ge=0, le=3)] = 0.0
    iou_weight: NonNegative = 0.0
    diou_weight: NonNegative = 0.0
    direction_weight: NonNegative = 0.0
    iou_score_weight: NonNegative = 0.0


class DecodeConfig(Settings, frozen=True):
    min_score: Share = 0.1
    candidates: Annotated[int, Meta(ge=1, le=4096)] = 1000
    keep: Annotated[int, Meta(ge=1, le=4096)] = 83
    nms: Literal["rotated", "circle"] = "rotated"
    nms_iou: Share = 0.2
    nms_radii: tuple[NonNegative, ...] = ()
    centre_range: Range = (-1e4, -1e4, -1e4, 1e4, 1e4, 1e4)
    iou_share: Share = 0.5


class SecondStageConfig(Settings, frozen=True):
    enabled: bool = False
    channels: Width = 256
    samples: Annotated[int, Meta(ge=2, le=4096)] = 128
    dropout: Share = 0.3


class CenterPointConfig(ModelSettings, frozen=True, kw_only=True, tag="centerpoint"):
    sensors = ("lidar",)
    recipe_keys = (
        *SCENE_KEYS,
        *("augment.paste", "augment.paste_until", "augment.paste_on_ground", "augment.objects"),
        *("data.point_fields", "data.sweeps", "data.drop_near", "data.balance_classes"),
        *("train.offset_decay", "train.heat_until"),
    )

    groups: Annotated[tuple[Names, ...], Meta(min_length=1)]
    point_range: Range = (-51.2, -51.2, -5.0, 51.2, 51.2, 3.0)
    pillar_size: Positive = 0.2
    stride: Width = 4
    max_points: Annotated[int, Meta(ge=0, le=128)] = 0
    empty_slots: bool = False
    field_units: tuple[Positive, ...] = ()
    encoder: str = "pillars"
    encoder_settings: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    encoder_channels: Sizes = (32, 64)
    voxels: VoxelConfig = VoxelConfig()
    head: Literal["branches", "linear"] = "branches"
    head_channels: Width = 64
    box_gain: Positive = 1.0
    velocity: bool = True
    double_angle: bool = False
    neck: NeckConfig = NeckConfig()
    loss: LossConfig = LossConfig()
    decode: DecodeConfig = DecodeConfig()
    second_stage: SecondStageConfig = SecondStageConfig()

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(name for group in self.groups for name in group)

    @property
    def pillar_grid(self) -> Grid:
        return Grid.spanning(self.point_range, self.pillar_size)

    @property
    def map_grid(self) -> Grid:
        return Grid.spanning(self.point_range, self.pillar_size * self.stride)

    @property
    def encoder_stride(self) -> int:
        return ENCODER_STRIDES.get(self.encoder) or self.other_encoder().stride

    def other_encoder(self) -> Any:
        """The class of an encoder that another package offers."""
        return load_plugin("encoder", self.encoder, tuple(ENCODER_STRIDES))

    @property
    def parts(self) -> dict[Part, str]:
        return {"detector": self.kind, "encoder": self.encoder}

    @property
    def voxel_layers(self) -> int:
        return round((self.point_range[5] - self.point_range[2]) / self.voxels.height)

    @property
    def range_text(self) -> str:
        return f"model.point_range is {list(self.point_range)}"

    def holds(self, points: Array) -> Array:
        """(N, 3+) -> (N,) whether each is in range."""
        places = points[:, :3]
        return np.all((places >= self.point_range[:3]) & (places < self.point_range[3:]), axis=1)

    def learns(self, boxes: Array) -> Array:
        """A box need only reach into the range's heights."""
        low, high = self.point_range[2::3]
        level = abs(boxes[:, 2] - (low + high) / 2) < (high - low + boxes[:, 5]) / 2
        places = np.column_stack([boxes[:, :2], np.full(len(boxes), (low + high) / 2)])
        return level & self.holds(places)

    def require_used_keys(self) -> None:
        is_used = self.encoder == "voxels" or self.voxels == VoxelConfig()
        require(is_used, f"model.voxels is not used by the encoder {self.encoder!r}")

    def point_units(self, fields: int) -> list[float]:
        """What the first layer divides each field by.

        In metres, x and y would drown the other inputs, and training would begin by undoing that.
        The layer can express the same functions either way.
        """
        (rows, columns), half = self.pillar_grid.shape, self.pillar_size / 2
        return [columns * half, rows * half, 1.0, *self.field_units, *[1.0] * fields][:fields]

    def __post_init__(self) -> None:
        self._check_encoder()
        names = [name.casefold() for name in self.classes]
        neck = self.neck
        require(len(set(names)) == len(names), "model.groups names a class twice")
        require(
            len(neck.channels) == len(neck.strides) == len(neck.depths),
            "model.neck.channels, strides and depths need one entry for each block",
        )
        for block in range(len(neck.strides)):
            stride = self.encoder_stride * math.prod(neck.strides[: block + 1])
            require(
                math.lcm(stride, self.stride) == max(stride, self.stride),
                f"model.stride ({self.stride}) cannot be reached from the stride of {stride} "
                "that model.neck.strides gives: one must divide the other",
            )
        require(
            self.decode.nms != "circle" or len(self.decode.nms_radii) == len(self.groups),
            f"model.decode.nms_radii needs a radius for each of the {len(self.groups)} groups",
        )
        require(
            not self.empty_slots or (self.max_points and self.encoder == "pillars"),
            "model.empty_slots is for pillars with model.max_points",
        )
        self._check_grid(math.lcm(self.encoder_stride * math.prod(neck.strides), self.stride))
        if self.encoder == "voxels":
            self._check_layers()

    def _check_encoder(self) -> None:
        if self.encoder == "pillars" and self.voxels.height:  # which says voxels as plainly
            force_setattr(self, "encoder", "voxels")
        if self.encoder in ENCODER_STRIDES:
            require(
                not self.encoder_settings,
                f"model.encoder_settings is not used by the encoder {self.encoder!r}",
            )
            require(
                self.encoder == "pillars" or self.voxels.height,
                'the encoder "voxels" needs a model.voxels.height above 0',
            )
            return
        try:
            settings = msgspec.convert(self.encoder_settings, self.other_encoder().settings_type)
        except msgspec.ValidationError as error:
            raise InputError(explained_key(error, "model.encoder_settings")) from None
        # With its defaults written out, a model does not change when they do.
        force_setattr(self, "encoder_settings", msgspec.json.decode(msgspec.json.encode(settings)))

    def _check_layers(self) -> None:
        extent, height = self.point_range[5] - self.point_range[2], self.voxels.height
        require(
            math.prod(self.pillar_grid.shape) * extent <= MAX_VOXELS * height,
            f"model.point_range, pillar_size and voxels.height give over {MAX_VOXELS:,} voxels",
        )
        require(
            self.voxel_layers >= _MIN_LAYERS
            and abs(math.remainder(extent, height)) < 1e-4 * height,
            f"model.point_range spans {extent:g} m in z, which model.voxels.height ({height:g}) "
            f"must divide into {_MIN_LAYERS} or more whole layers",
        )

    def _check_grid(self, stride: int) -> None:
        low, high, step = self.point_range[:3], self.point_range[3:], self.pillar_size * stride
        extents = [b - a for a, b in zip(low, high, strict=True)]
        require(min(extents) > 0, "model.point_range is x, y, z minimum and then x, y, z maximum")
        require(
            extents[0] * extents[1] <= MAX_PILLARS * self.pillar_size**2,
            f"model.point_range and model.pillar_size give over {MAX_PILLARS:,} pillars",
        )
        for axis, extent in zip("xy", extents, strict=False):
            fewer = max(1, math.floor(extent / step))
            require(
                round(extent / step) > 0 and abs(math.remainder(extent, step)) < 1e-4 * step,
                f"model.point_range spans {extent:g} m in {axis}, which does not divide into "
                f"cells of {step:g} m (model.pillar_size {self.pillar_size:g} at the deepest "
                f"stride, {stride}); {fewer * step:g} or {(fewer + 1) * step:g} m would",
            )
