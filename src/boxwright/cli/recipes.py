from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from boxwright.cli.options import Changes

if TYPE_CHECKING:
    from boxwright.engine.recipe import Recipe


def recipes(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="A built-in name or a TOML file.")
    ] = None,
    changes: Changes = None,
    data: Annotated[Path | None, Option(help="The dataset that centerpoint-auto is for.")] = None,
) -> None:
    """List the built-in recipes, or print one as TOML with every key."""
    from boxwright.engine.recipe import built_in_recipes, load_recipe
    from boxwright.omissions import accounted

    if name is not None:
        with accounted(strict=False):
            print(chosen_recipe(name, changes or (), data).toml(), end="")
        return
    for built_in in built_in_recipes():
        print(f"{built_in:33}{load_recipe(built_in).description}")


def chosen_recipe(name: str, changes: Sequence[str], data: Path | None) -> "Recipe":
    from boxwright.console import note
    from boxwright.detectors.centerpoint.auto import AUTO, auto_recipe
    from boxwright.engine.recipe import load_recipe

    if name == AUTO and data:
        recipe, choices = auto_recipe(data, changes)
        note("\n  ".join([f"Chosen from {data}:", *choices]))
        return recipe
    if name == AUTO:
        note("This is only its base. With --data, the classes, range and sizes are filled in.")
    return load_recipe(name, changes)
