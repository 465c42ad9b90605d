"""A recipe: everything that decides a model and its training, as one typed record."""

import math
import re
import tomllib
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from boxwright.data.augment.scene import AugmentConfig
from boxwright.data.selection import DataConfig
from boxwright.errors import InputError, require
from boxwright.files import files_in, read_text
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.smoke.config import SmokeConfig
from boxwright.models.sparsedrive.config import SparseDriveConfig
from boxwright.settings import Count, NonNegative, Positive, Settings, Share, Size

Precision = Literal["auto", "float32", "bfloat16"]

_BUILT_IN = Path(__file__).with_name("builtin")

# The keys that only some detectors use. Setting one for another is an error, not a silent no-op.
_USED_BY = {
    **dict.fromkeys(
        (
            "augment.paste",
            "augment.objects",
            "data.point_fields",
            "train.offset_decay",
            "train.heat_until",
        ),
        ("centerpoint",),
    ),
    **dict.fromkeys(
        (
            "augment.mirror_x",
            "augment.mirror_y",
            "augment.rotation",
            "augment.scale",
            "augment.translation",
        ),
        ("centerpoint", "sparsedrive"),
    ),
    "data.balance_classes": ("centerpoint", "smoke"),
    "augment.images": ("smoke", "sparsedrive"),
    **dict.fromkeys(("augment.images.shift", "augment.images.chance"), ("smoke",)),
    **dict.fromkeys(
        ("augment.images.roll", "augment.images.grid_mask", "data.clips"), ("sparsedrive",)
    ),
}


class TrainConfig(Settings, frozen=True):
    epochs: Size = 80
    batch_size: Annotated[int, Meta(ge=1, le=1024)] = 4
    accumulate: Annotated[int, Meta(ge=1, le=1024)] = 1
    micro_batch: Annotated[int, Meta(ge=0, le=1024)] = 0
    learning_rate: Positive = 0.003
    rate_batch: Count = 0
    schedule: Literal["one_cycle", "cosine", "drops"] = "one_cycle"
    warmup: Share = 0.4
    warmup_steps: Count = 500
    drops: tuple[Share, ...] = ()
    backbone_rate: NonNegative = 1.0
    weight_decay: NonNegative = 0.01
    offset_decay: NonNegative = 0.0
    heat_until: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    clip_norm: Positive = 10.0
    batch_norm_until: Share = 1.0
    sync_norms: bool = False
    precision: Precision = "auto"
    validate_every: Count = 0

    @property
    def process_batch(self) -> int:
        """The frames that one process takes for a step."""
        return self.batch_size * self.accumulate

    def passes(self, frames: int) -> list[slice]:
        """A process's frames in passes of forward and backward, as even as they can be."""
        each = frames // self.accumulate
        count = self.accumulate * math.ceil(each / (self.micro_batch or each))
        return [slice(k * frames // count, (k + 1) * frames // count) for k in range(count)]

    def peak_rate(self, processes: int) -> float:
        """Adam's rate goes with the square root of the batch."""
        ratio = self.process_batch * processes / (self.rate_batch or self.batch_size)
        return self.learning_rate * math.sqrt(ratio)


class Recipe(Settings, frozen=True, kw_only=True):
    description: str = ""
    model: CenterPointConfig | SmokeConfig | SparseDriveConfig
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()

    @property
    def kind(self) -> str:
        return str(self.model.__struct_config__.tag)

    @property
    def sensor(self) -> str:
        return "lidar" if isinstance(self.model, CenterPointConfig) else "camera"

    @property
    def has_second_stage(self) -> bool:
        return isinstance(self.model, CenterPointConfig) and self.model.second_stage.enabled

    def __post_init__(self) -> None:
        classes, usual = (
            self.model.classes,
            SimpleNamespace(augment=AugmentConfig(), data=DataConfig(), train=TrainConfig()),
        )
        for key, kinds in _USED_BY.items():
            is_set = attrgetter(key)(self) != attrgetter(key)(usual)
            require(self.kind in kinds or not is_set, f"{key} is only for {' and '.join(kinds)}")
        for key, names in (
            ("augment.paste", self.augment.paste),
            ("data.aliases", self.data.aliases.values()),
        ):
            for name in names:
                require(
                    name in classes,
                    f"{key} names {name!r}, not one of the model's classes ({', '.join(classes)})",
                )

    def toml(self) -> str:
        """Every setting, defaults included."""
        return msgspec.toml.encode(self).decode()


def built_in_recipes() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in files_in(_BUILT_IN, ".toml")))


def load_recipe(source: str | Path, changes: Sequence[str] = ()) -> Recipe:
    """A built-in recipe or a TOML file, with `changes` such as `train.epochs=5` applied."""
    built_in = built_in_recipes()
    path = built_in.get(str(source), Path(source))
    require(
        path.is_file(), f"{source}: neither a file nor a built-in recipe ({', '.join(built_in)})"
    )
    try:
        tree = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{source}: not valid TOML: {error}") from None
    for change in changes:
        _apply(tree, change)
    if isinstance(tree.get("model"), dict):
        tree["model"].setdefault("kind", "centerpoint")
    try:
        return msgspec.convert(tree, Recipe)
    except msgspec.ValidationError as error:
        raise InputError(f"{source}: {_explain(error)}") from None


def changed_tree(changes: Sequence[str]) -> dict[str, Any]:
    """The changes alone, as nested sections."""
    tree: dict[str, Any] = {}
    for change in changes:
        _apply(tree, change)
    return tree


def _apply(tree: dict[str, Any], change: str) -> None:
    key, equals, text = (part.strip() for part in change.partition("="))
    require(key and equals, f"--set {change}: expected KEY=VALUE, such as train.epochs=10")
    *sections, name = key.split(".")
    for section in sections:
        tree = tree.setdefault(section, {})
        require(isinstance(tree, dict), f"--set {key}: {section} is a value, not a section")
    try:
        tree[name] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        tree[name] = text  # a word without quotes


def _explain(error: msgspec.ValidationError) -> str:
    """The message, in terms of the keys that the user wrote."""
    message, _, place = str(error).partition(" - at `$.")
    if isinstance(error.__cause__, InputError):
        return message
    section = place.rstrip("`")
    if field := re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", message):
        key = f"{section}.{field[2]}".lstrip(".")
        problem = "unknown" if "unknown" in field[1] else "missing"
        return f"{problem} key {key}; `boxwright recipes NAME` prints a recipe with every key"
    return f"{section}: {message}"
