from typing import Annotated

from typer import Argument

from boxwright.cli.options import Changes


def recipes(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="A built-in name or a TOML file.")
    ] = None,
    changes: Changes = None,
) -> None:
    """List the built-in recipes, or print one as TOML with every key."""
    from boxwright.engine.recipe import built_in_recipes, load_recipe

    if name is not None:
        print(load_recipe(name, changes or ()).toml(), end="")
        return
    for built_in in built_in_recipes():
        print(f"{built_in:33}{load_recipe(built_in).description}")
