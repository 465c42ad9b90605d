"""A finished CenterPoint as the start of a run that trains its second stage."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from boxwright.detectors.model_file import model_path, read_model
from boxwright.engine.recipe import Recipe
from boxwright.errors import require


def read_first_stage(
    source: Path | None, recipe: Recipe[Any], point_fields: tuple[str, ...]
) -> tuple[dict[str, Tensor], str]:
    """Its weights and its file's digest. Both are empty for a recipe without a second stage."""
    require(
        recipe.model.second_stage.enabled == (source is not None),
        "a second stage is trained on a finished first one: "
        "model.second_stage.enabled goes with --first-stage MODEL",
    )
    if source is None:
        return {}, ""
    path = model_path(source)
    header, model, _ = read_model(path)
    require(header.recipe.kind == recipe.kind, f"{path}: is {header.recipe.kind}, not centerpoint")
    theirs, ours = (msgspec.structs.asdict(r.model) for r in (header.recipe, recipe))
    changed = [k for k in ours if ours[k] != theirs[k] and k not in ("decode", "second_stage")]
    require(
        not changed,
        f"{path}: differs from the recipe in model.{', model.'.join(changed)}. "
        "Give the run-recipe.toml in its folder as the recipe.",
    )
    require(
        header.point_fields == point_fields,
        f"{path}: takes the point fields {', '.join(header.point_fields)}, "
        f"but the dataset has {', '.join(point_fields)}",
    )
    weights = {k: v for k, v in model.state_dict().items() if not k.startswith("second_stage.")}
    return weights, hashlib.sha256(path.read_bytes()).hexdigest()[:16]
