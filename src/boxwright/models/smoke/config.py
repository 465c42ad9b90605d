"""SMOKE's section of a recipe. The defaults are the published DLA-34 model."""

from typing import Annotated, Literal

from msgspec import Meta

from boxwright.errors import require
from boxwright.models.image.config import BackboneConfig, Side, check_strides
from boxwright.models.settings import IMAGE_KEYS, ModelSettings
from boxwright.settings import Names, NonNegative, Positive, Settings, Share, Sizes, Width


class SmokeBackboneConfig(BackboneConfig, frozen=True):
    name: str = "dla34"


class CodeConfig(Settings, frozen=True):
    size_order: Literal["whl", "lhw"] = "whl"
    size_range: Positive = 1.0
    means: Literal["plain", "log"] = "plain"
    focal_tolerance: Share = 0.0
    kitti_rows: bool = False
    sizes: dict[str, tuple[Positive, Positive, Positive]] = {}  # noqa: RUF012
    depths: dict[str, tuple[Positive, Positive]] = {}  # noqa: RUF012


class LossConfig(Settings, frozen=True):
    heading_weight: NonNegative = 1.0
    size_weight: NonNegative = 1.0
    position_weight: NonNegative = 1.0
    divisor: Positive = 37.5
    peak_overlap: Annotated[float, Meta(gt=0, lt=1)] = 0.7
    box_radius: Annotated[float, Meta(ge=0, le=3)] = 0.0
    moved_boxes: bool = False


class DecodeConfig(Settings, frozen=True):
    keep: Annotated[int, Meta(ge=1, le=4096)] = 50
    min_score: Share = 0.25


class SmokeConfig(ModelSettings, frozen=True, kw_only=True, tag="smoke"):
    sensors = ("camera",)
    recipe_keys = (
        *IMAGE_KEYS,
        *("augment.images.shift", "augment.images.chance"),
        *("data.balance_classes", "train.backbone_rate"),
    )

    classes: Names
    camera: str = "image_2"
    image_size: tuple[Side, Side] = (1280, 384)
    horizon: Share = 0.46
    strides: Sizes = (4, 8, 16, 32)
    norm: Literal["group", "batch"] = "group"
    neck: Literal["deformable", "plain", "light"] = "deformable"
    light_channels: Width = 64
    head_channels: Width = 256
    backbone: SmokeBackboneConfig = SmokeBackboneConfig()
    code: CodeConfig = CodeConfig()
    loss: LossConfig = LossConfig()
    decode: DecodeConfig = DecodeConfig()

    @property
    def map_shape(self) -> tuple[int, int]:
        """Rows and columns."""
        return self.image_size[1] // self.strides[0], self.image_size[0] // self.strides[0]

    def __post_init__(self) -> None:
        names = {name.casefold() for name in self.classes}
        first = self.strides[0]
        require(len(names) == len(self.classes), "model.classes names a class twice")
        for name in *self.code.sizes, *self.code.depths:
            require(
                name in self.classes, f"model.code names {name!r}, which is not in model.classes"
            )
        check_strides(self.strides, self.image_size)
        require(
            all(stride == first << k for k, stride in enumerate(self.strides)),
            "each of model.strides must be twice the one before",
        )
