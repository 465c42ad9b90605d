"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxwright.errors import require

Data = Annotated[Path, Argument(metavar="DATA", help="A dataset's folder.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: the GPU if one works.")]
Devices = Annotated[
    int, Option(min=1, max=256, help="Share the work among this many GPUs or CPU processes.")
]
Force = Annotated[bool, Option("--force", help="Replace what is already there.")]
Maps = Annotated[
    list[str] | None,
    Option("--map", metavar="FROM=TO", help="Rename a class in labels and results, as in Van=Car."),
]
Model = Annotated[Path, Argument(metavar="MODEL", help="A model file, or a run's folder.")]
Partial = Annotated[
    bool, Option("--partial", help="Take only the frames of the split that have results.")
]
Seed = Annotated[int, Option(min=0, max=2**63 - 1, help="The same seed gives the same result.")]
Split = Annotated[
    str | None, Option(help="Default: val, or every frame if the dataset has no such split.")
]
Changes = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a recipe key, such as train.epochs=10."),
]


def renamings(maps: list[str] | None) -> dict[str, str]:
    """Of `--map`."""
    names: dict[str, str] = {}
    for text in (part for given in maps or () for part in re.split(r",(?=[^,]*=)", given)):
        old, _, new = (part.strip() for part in text.partition("="))
        require(old and new, f"--map {text}: expected FROM=TO, such as Van=Car")
        require(old.casefold() not in map(str.casefold, names), f"--map names {old} twice")
        names[old] = new
    return names
