"""SparseDrive's section of a recipe. The defaults are the published ResNet-50 model, with the
denoising of Sparse4D v3.
"""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, field

from boxwright.errors import require
from boxwright.geometry import Array
from boxwright.models.image.config import BackboneConfig, Side, check_strides
from boxwright.models.settings import IMAGE_KEYS, SCENE_KEYS, ModelSettings
from boxwright.settings import (
    Count,
    Depth,
    Names,
    NonNegative,
    Positive,
    Settings,
    Share,
    Sizes,
    Width,
)

# One for each of x, y, z, the logs of length, width and height, sine, cosine, vx and vy.
PerEntry = Annotated[tuple[NonNegative, ...], Meta(min_length=10, max_length=10)]
Queries = Annotated[int, Meta(ge=1, le=8192)]
Rate = Annotated[float, Meta(ge=0, lt=1)]

_NO_HEADING = (2.0, 2.0, 2.0, 1.0, 1.0, 1.0, 0.0, 0.0, 1.0, 1.0)


class HeadConfig(Settings, frozen=True):
    layers: Depth = 6
    heads: Depth = 8
    groups: Depth = 8
    learned_points: Depth = 6
    embedding_depth: Depth = 4
    dropout: Rate = 0.1
    sample_dropout: Rate = 0.15
    polar: bool = False


class MemoryConfig(Settings, frozen=True):
    size: Count = 600
    decay: Share = 0.6
    max_gap: Positive = 2.0
    swap_heading: bool = False


class DenoisingConfig(Settings, frozen=True):
    groups: Annotated[int, Meta(ge=0, le=64)] = 5
    temporal_groups: Count = 3
    labels: Width = 32
    noise: PerEntry = (2.0, 2.0, 2.0, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5)
    weight: NonNegative = 1.0


class LossConfig(Settings, frozen=True):
    class_weight: NonNegative = 2.0
    box_weight: NonNegative = 0.25
    match_weights: PerEntry = (2.0, 2.0, 2.0, 0.5, 0.5, 0.5, 0.0, 0.0, 0.0, 0.0)
    box_weights: PerEntry = (2.0, 2.0, 2.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0)
    by_class: dict[str, PerEntry] = field(default_factory=lambda: {"traffic_cone": _NO_HEADING})
    no_front: tuple[str, ...] = ("barrier",)
    min_probability: Share = 0.05
    detach_centerness: bool = False
    depth_weight: NonNegative = 0.2


class DecodeConfig(Settings, frozen=True):
    keep: Annotated[int, Meta(ge=1, le=4096)] = 300
    min_score: Share = 0.0
    track_probability: Share = 0.2
    nms_iou: Share = 1.0
    best_class: bool = False


class SparseDriveConfig(ModelSettings, frozen=True, kw_only=True, tag="sparsedrive"):
    sensors = ("camera",)
    recipe_keys = (
        *SCENE_KEYS,
        *IMAGE_KEYS,
        *("augment.images.roll", "augment.images.grid_mask", "data.clips", "train.backbone_rate"),
    )

    classes: Names
    image_size: tuple[Side, Side] = (704, 256)
    crop_bottom: Annotated[float, Meta(ge=0, le=0.9)] = 0.0
    pillow_resize: bool = False
    strides: Sizes = (4, 8, 16, 32)
    depth_levels: Count = 3
    channels: Annotated[int, Meta(ge=8, le=4096, multiple_of=8)] = 256
    pyramid_kernel: Literal[1, 3] = 3
    queries: Queries = 900
    anchors: Literal["kmeans", "spread"] = "kmeans"
    range: Positive = 55.0
    backbone: BackboneConfig = BackboneConfig()
    head: HeadConfig = HeadConfig()
    memory: MemoryConfig = MemoryConfig()
    denoising: DenoisingConfig = DenoisingConfig()
    loss: LossConfig = LossConfig()
    decode: DecodeConfig = DecodeConfig()

    @property
    def learns_depth(self) -> bool:
        return bool(self.depth_levels and self.loss.depth_weight)

    @property
    def range_text(self) -> str:
        return f"model.range is {self.range:g}"

    def holds(self, points: Array) -> Array:
        return np.hypot(*points[:, :2].T) < self.range

    def __post_init__(self) -> None:
        names = {name.casefold() for name in self.classes}
        strides = self.strides
        require(len(names) == len(self.classes), "model.classes names a class twice")
        known = {*self.classes, *LossConfig().by_class, *LossConfig().no_front}
        for name in *self.loss.by_class, *self.loss.no_front:
            require(name in known, f"model.loss names {name!r}, which is not in model.classes")
        check_strides(strides, self.image_size)
        require(self.depth_levels <= len(strides), "model.depth_levels exceeds model.strides")
        require(
            self.channels % self.head.groups == 0 and 2 * self.channels % self.head.heads == 0,
            "model.head.groups must divide model.channels, and model.head.heads twice that",
        )
        require(self.memory.size < self.queries, "model.memory.size must be below model.queries")
        require(
            self.denoising.temporal_groups <= self.denoising.groups or not self.denoising.groups,
            "model.denoising.temporal_groups exceeds model.denoising.groups",
        )
