"""The one place that chooses a detector by its name."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from boxwright.engine.recipe import Recipe
from boxwright.errors import require
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.settings import ModelSettings
from boxwright.models.smoke.config import SmokeConfig
from boxwright.models.sparsedrive.config import SparseDriveConfig
from boxwright.plugins import load_plugin

if TYPE_CHECKING:
    from boxwright.engine.method import Method

# Each one's `Method` is in `detectors/KIND/method.py`, which is imported with PyTorch when needed.
_BUILT_IN: dict[str, type[ModelSettings]] = {
    "centerpoint": CenterPointConfig,
    "smoke": SmokeConfig,
    "sparsedrive": SparseDriveConfig,
}


def settings_type(kind: str) -> type[ModelSettings]:
    return _BUILT_IN.get(kind) or _method_type(kind).settings_type


def method_for(recipe: Recipe[Any], point_fields: tuple[str, ...] = ()) -> "Method[Any, Any]":
    return _method_type(recipe.kind)(recipe, point_fields)


def _method_type(kind: str) -> "type[Method[Any, Any]]":
    if kind in _BUILT_IN:
        return import_module(f"boxwright.detectors.{kind}.method").METHOD
    from boxwright.engine.method import Method

    offered = load_plugin("detector", kind, tuple(_BUILT_IN))
    require(
        isinstance(offered, type)
        and issubclass(offered, Method)
        and offered.settings_type.__struct_config__.tag == kind,
        f"the detector {kind!r} must be a Method whose settings have the tag {kind!r}",
    )
    return offered
