"""Reading a recipe: a built-in one or a TOML file, with changes."""

import json
import os
import tomllib
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from boxwright.detectors.kinds import settings_type
from boxwright.engine.recipe import Recipe
from boxwright.errors import InputError, require
from boxwright.files import files_in, read_text
from boxwright.settings import explained_key

_BUILT_IN = Path(__file__).with_name("builtin")


def built_in_recipes() -> dict[str, Path]:
    return dict(sorted((path.stem, path) for path in files_in(_BUILT_IN, ".toml")))


def load_recipe(source: str | Path, changes: Sequence[str] = ()) -> Recipe[Any]:
    """A built-in recipe or a TOML file, with `changes` such as `train.epochs=5` applied."""
    return _checked(source, written_tree(source), changes)


def changed_recipe(recipe: Recipe[Any], changes: Sequence[str], source: object) -> Recipe[Any]:
    return _checked(source, msgspec.json.decode(msgspec.json.encode(recipe)), changes)


def written_tree(source: str | Path) -> dict[str, Any]:
    """What the recipe's file says, as nested sections."""
    built_in = built_in_recipes()
    path = built_in.get(str(source), Path(source))
    require(
        path.is_file(), f"{source}: neither a file nor a built-in recipe ({', '.join(built_in)})"
    )
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{source}: not valid TOML: {error}") from None


def _checked(source: object, tree: dict[str, Any], changes: Sequence[str]) -> Recipe[Any]:
    for change in changes:
        _apply(tree, change)
    try:
        recipe = recipe_from(tree)
        recipe.require_used_keys()
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    return recipe


def recipe_from(tree: dict[str, Any]) -> Recipe[Any]:
    model = tree.get("model")
    kind = model.get("kind", "centerpoint") if isinstance(model, dict) else "centerpoint"
    require(isinstance(kind, str), "model.kind is a detector's name")
    settings = settings_type(kind)
    try:
        return msgspec.convert(tree, Recipe[settings])  # type: ignore[valid-type]
    except msgspec.ValidationError as error:
        raise InputError(explained_key(error)) from None


def as_changes(values: Mapping[str, Any]) -> list[str]:
    """Keys and their values, as `--set` takes them."""
    return [f"{key}={_toml(value)}" for key, value in values.items()]


def _toml(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_toml(str(k))} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_toml, value)) + "]"
    require(isinstance(value, str | int | float | PathLike), f"a recipe cannot hold {value!r}")
    return json.dumps(value, ensure_ascii=False, default=os.fspath)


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
