from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxwright.cli.options import Changes


def recipes(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="A built-in name or a TOML file.")
    ] = None,
    changes: Changes = None,
    data: Annotated[Path | None, Option(help="The dataset that centerpoint-auto is for.")] = None,
) -> None:
    """List the built-in recipes, or print one as TOML with every key."""
    from boxwright.detectors.centerpoint.auto import chosen_recipe
    from boxwright.detectors.recipes import built_in_recipes, load_recipe
    from boxwright.omissions import accounted

    if name is not None:
        with accounted(strict=False):
            print(chosen_recipe(name, changes or (), data).toml(), end="")
        return
    for built_in in built_in_recipes():
        print(f"{built_in:33}{load_recipe(built_in).description}")
