"""Detectors, encoders and layouts that other packages offer, through their entry points.

Only installed packages are ever imported: a name in a file is looked up among those, and no more.
"""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from boxwright.errors import InputError, require

type Part = Literal["detector", "encoder", "layout"]


@cache
def _offers() -> list[EntryPoint]:
    return [offer for offer in entry_points() if offer.group.startswith("boxwright.")]


def installed(part: Part) -> list[str]:
    return sorted({offer.name for offer in _offers() if offer.group == f"boxwright.{part}s"})


def package_of(part: Part, name: str) -> str:
    """The name and version of the package that offers this, or "" if none does."""
    owners = [offer.dist for offer in _named(part, name)]
    return " and ".join(f"{owner.name} {owner.version}" for owner in owners if owner)


def load_plugin(part: Part, name: str, built_in: tuple[str, ...] = ()) -> Any:
    offers = _named(part, name)
    known = ", ".join([*built_in, *installed(part)])
    require(offers, f"no {part} named {name!r} is installed; there are: {known}")
    require(len(offers) == 1, f"the {part} {name!r} is in both {package_of(part, name)}")
    try:
        return offers[0].load()
    except Exception as error:  # it is another package's code
        raise InputError(
            f"the {part} {name!r} of {package_of(part, name)} cannot be loaded ({error!r}). "
            "Mend or uninstall that package."
        ) from error


def _named(part: Part, name: str) -> list[EntryPoint]:
    return [own for own in _offers() if (own.group, own.name) == (f"boxwright.{part}s", name)]
