"""What a model file says about its weights."""

from typing import Any

import msgspec

from boxwright.engine.recipe import Recipe

FORMAT = 3  # each adds recipe keys, whose defaults do what the format before did
_SAME_IN_A_RUN = "classes", "point_fields", "seed", "frames", "first_stage", "starting_model"


class Header(msgspec.Struct, frozen=True):
    format: int
    recipe: Recipe[Any]
    classes: tuple[str, ...]
    point_fields: tuple[str, ...]
    seed: int
    frames: str  # a digest of the training frames' ids and labels
    first_stage: str = ""  # a digest of the model file that a second stage was trained on
    intensity_scale: float = 0.0  # the brightest return's value in training; 0 if not known
    total_batch: int = 0  # the frames in a step, over all processes; 0 for the recipe's batch size
    scans: str = ""  # a digest of the training frames' sensor files, and of how they were read
    trained_on: tuple[str, ...] | None = None  # those frames' fingerprints; None if not known
    held_out: dict[str, str] = {}
    packages: tuple[str, ...] = ()  # others whose parts it needs, with their versions
    starting_model: str = ""  # a digest of the model file that it was fine-tuned from
    ground: tuple[float, ...] = ()  # in its scans, as a `Ground`

    def differences(self, other: "Header") -> str:
        """In words, what makes these two runs and not one."""
        own, others = (
            {
                "recipe": as_continued(header.recipe),
                **{name: getattr(header, name) for name in _SAME_IN_A_RUN},
                "total_batch": header.total_batch or header.recipe.train.batch_size,
                "scans_or_images": header.scans if self.scans and other.scans else "",
            }
            for header in (self, other)
        )
        return " and ".join(name for name in own if own[name] != others[name]).replace("_", " ")


def as_continued(recipe: Recipe[Any]) -> Recipe[Any]:
    """A run that ran out of memory goes on in smaller passes. Its point fields may be named."""
    train = msgspec.structs.replace(recipe.train, micro_batch=0)
    data = msgspec.structs.replace(recipe.data, point_fields=())
    return msgspec.structs.replace(recipe, train=train, data=data)
