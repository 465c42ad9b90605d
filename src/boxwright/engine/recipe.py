"""A recipe: everything that decides a model and its training, as one typed record."""

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from boxwright.data.augment.scene import AugmentConfig
from boxwright.data.selection import DataConfig
from boxwright.errors import InputError, require
from boxwright.models.settings import ModelSettings
from boxwright.settings import Count, NonNegative, Positive, Settings, Share, Size

Precision = Literal["auto", "float32", "bfloat16"]

# The keys that every detector uses. So do all those of `train` but these three.
_SHARED_KEYS = "data.train_split", "data.val_split", "data.aliases"
_OPTIONAL_KEYS = "train.backbone_rate", "train.offset_decay", "train.heat_until"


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


class Recipe[M: ModelSettings](Settings, frozen=True, kw_only=True):
    description: str = ""
    model: M
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    train: TrainConfig = TrainConfig()

    @property
    def kind(self) -> str:
        return self.model.kind

    @property
    def sensors(self) -> tuple[str, ...]:
        return self.model.sensors

    def require_used_keys(self) -> None:
        """Setting a key that the detector does not use is an error, not a silent no-op."""
        used = *_SHARED_KEYS, *self.model.recipe_keys
        for key in used:
            try:
                attrgetter(key)(self)
            except AttributeError:
                raise InputError(
                    f"the recipe_keys of {self.kind} have {key}, which is no key"
                ) from None
        for key in _changed_keys(self, Recipe(model=self.model)):
            is_optional = key.startswith(("data.", "augment.")) or key in _OPTIONAL_KEYS
            is_used = any(f"{key}.".startswith(f"{own}.") for own in used)
            require(is_used or not is_optional, f"{key} is not used by {self.kind}")
        self.model.require_used_keys()

    def __post_init__(self) -> None:
        require(hasattr(self.model, "classes"), f"the settings of {self.kind} must have classes")
        classes = self.model.classes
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


def _changed_keys(settings: Settings, usual: Settings) -> Iterator[str]:
    for name in settings.__struct_fields__:
        value, default = getattr(settings, name), getattr(usual, name)
        if isinstance(value, Settings):
            yield from (f"{name}.{key}" for key in _changed_keys(value, default))
        elif value != default:
            yield name
