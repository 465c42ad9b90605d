"""From another toolkit's checkpoint to a model file."""

import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from boxwright.console import note
from boxwright.data.io.clouds import FIELDS
from boxwright.deploy.checkpoints.centerpoint import MMDETECTION3D, OPENPCDET, plan_centerpoint
from boxwright.deploy.checkpoints.plan import Plan
from boxwright.deploy.checkpoints.reading import Checkpoint, read_checkpoint
from boxwright.deploy.checkpoints.smoke import plan_smoke
from boxwright.deploy.checkpoints.sparsedrive import plan_sparsedrive
from boxwright.detectors.kinds import method_for
from boxwright.detectors.recipes import load_recipe
from boxwright.engine.header import FORMAT, Header
from boxwright.engine.model_file import write_model
from boxwright.engine.recipe import Recipe
from boxwright.errors import InputError, require
from boxwright.models.centerpoint.config import CenterPointConfig

_VOXEL_RECIPES = "centerpoint-nuscenes-voxel", "centerpoint-nuscenes-voxel-10cm"


class Family(NamedTuple):
    name: str
    sign: str  # a tensor that only this family has
    plan: Callable[..., None]
    recipes: tuple[str, ...]  # those of its published models, which have the same tensors
    published: tuple[str, ...] = ()  # what those models' own settings change in them
    quirks: tuple[str, ...] = ()  # what its weights depend on, whatever the recipe


_TOP_500 = "model.decode.candidates=500"
_CAMERA_QUIRKS = "model.pillow_resize=true", "model.backbone.pretrained=false"
FAMILIES = (
    Family(
        "OpenPCDet's CenterPoint on dynamic pillars",
        "vfe.pfn_layers.0.linear.weight",
        partial(plan_centerpoint, OPENPCDET),
        ("centerpoint-nuscenes",),
        (_TOP_500,),
    ),
    Family(
        "OpenPCDet's CenterPoint on voxels",
        "backbone_3d.conv_input.0.weight",
        partial(plan_centerpoint, OPENPCDET),
        _VOXEL_RECIPES,
        (_TOP_500,),
    ),
    Family(
        "mmdetection3d's CenterPoint on pillars",
        "pts_voxel_encoder.pfn_layers.0.linear.weight",
        partial(plan_centerpoint, MMDETECTION3D),
        ("centerpoint-nuscenes",),
        (_TOP_500, "model.encoder_channels=[64]"),
        ("model.empty_slots=true",),
    ),
    Family(
        "mmdetection3d's CenterPoint on voxels",
        "pts_middle_encoder.conv_input.0.weight",
        partial(plan_centerpoint, MMDETECTION3D),
        _VOXEL_RECIPES,
        (_TOP_500,),
    ),
    Family(
        "mmdetection3d's SMOKE",
        "neck.ida_up.ups.0.weight",
        plan_smoke,
        ("smoke-kitti",),
        (
            'model.classes=["Pedestrian", "Cyclist", "Car"]',
            "model.code.sizes={Pedestrian=[0.88, 1.73, 0.67], Cyclist=[1.78, 1.70, 0.58], "
            "Car=[3.88, 1.63, 1.53]}",
            *(f"model.code.depths.{c}=[28.01, 16.32]" for c in ("Pedestrian", "Cyclist", "Car")),
            "model.decode.keep=100",
        ),
        ("model.horizon=0", "model.code.focal_tolerance=0.01", "model.code.kitti_rows=true"),
    ),
    Family(
        "SparseDrive's detector",
        "head.det_head.instance_bank.anchor",
        partial(plan_sparsedrive, "head.det_head"),
        ("sparsedrive-nuscenes",),
        ("model.decode.best_class=true",),
        _CAMERA_QUIRKS,
    ),
    Family(
        "Sparse4D v3",
        "head.instance_bank.anchor",
        partial(plan_sparsedrive, "head"),
        ("sparsedrive-nuscenes",),
        ("model.decode.best_class=true",),
        (*_CAMERA_QUIRKS, "model.memory.swap_heading=true"),
    ),
)


def import_checkpoint(source: Path, out: Path, recipe_name: str | None = None) -> str:
    """Write the model file, and return the name of the checkpoint's family."""
    checkpoint = read_checkpoint(source)
    family = next((f for f in FAMILIES if f.sign in checkpoint.tensors), None)
    if family is None:
        parts = ", ".join(sorted({name.partition(".")[0] for name in checkpoint.tensors})[:9])
        known = "; ".join(f.name for f in FAMILIES)
        raise InputError(f"{source}: its tensors ({parts}) are none of these: {known}")
    text = checkpoint.meta.get("cfg") or checkpoint.meta.get("config", "")
    try:
        recipe = _recipe(family, checkpoint, text, recipe_name)
        fields = _point_fields(family, checkpoint, recipe)
        model = method_for(recipe, fields).build()
        plan = Plan(model, checkpoint.tensors)
        family.plan(plan, model, text)
        plan.apply()
    except InputError as error:
        hint = "" if "recipe" in str(error) else ". If it is not a published model, give --recipe"
        raise InputError(f"{source}: as {family.name}: {error}{hint}") from None
    scale = {5: 255.0, 4: 1.0}.get(len(fields), 0.0)  # as in nuScenes, and in KITTI
    header = Header(FORMAT, recipe, recipe.model.classes, fields, 0, "", intensity_scale=scale)
    if fields and not recipe_name:  # the published ones had those datasets' sensors
        header = msgspec.structs.replace(header, ground=(0, 0, 1, {5: 1.84, 4: 1.73}[len(fields)]))
    write_model(out, header, model)
    if not recipe_name:
        grid = recipe.model.range_text if isinstance(recipe.model, CenterPointConfig) else ""
        note(
            f"The checkpoint is taken to have the published settings: the classes "
            f"{', '.join(header.classes)}{grid and f', and {grid}'}. For others, give --recipe."
        )
    return family.name


def _recipe(family: Family, checkpoint: Checkpoint, text: str, name: str | None) -> Recipe[Any]:
    stated = re.search(r"voxel_size\s*=\s*[\[(]\s*(\d*\.\d+)", text)
    side = float(stated[1]) if stated else None

    def fits(recipe: Recipe[Any]) -> bool:
        config = recipe.model
        return not (side and isinstance(config, CenterPointConfig)) or math.isclose(
            config.pillar_size, side
        )

    names = [n for n in ([name] if name else family.recipes) if fits(load_recipe(n))]
    require(names, f"its config has voxels of {side} m; give a --recipe that has too")
    require(
        len(names) == 1,
        f"its tensors do not tell the voxels' size; give --recipe {_VOXEL_RECIPES[0]} for 0.075 m, "
        f"or {_VOXEL_RECIPES[1]} for 0.1 m",
    )
    given, usual = load_recipe(names[0]), load_recipe(family.recipes[0])
    require(given.kind == usual.kind, f"the recipe is for {given.kind}")
    published = family.published if names[0] in family.recipes else ()
    changes = [*published, *family.quirks]
    if isinstance(config := given.model, CenterPointConfig):
        on_voxels = family.recipes == _VOXEL_RECIPES
        wanted = "voxels" if on_voxels else "pillars"
        require(config.encoder == wanted, "the recipe has the other encoder")
        require(
            not checkpoint.meta.get("mmdet3d_version", "").startswith("0."),
            "it is from before version 1.0, whose boxes had other sizes and headings, "
            "and no recipe can read it",
        )
        if family.sign.startswith("vfe"):
            # Theirs drops no point for its height. The range's middle, which is an input, stays.
            x0, y0, z0, x1, y1, z1 = config.point_range
            changes.append(f"model.point_range={[x0, y0, z0 - 100, x1, y1, z1 + 100]}")
        elif not config.max_points:
            changes.insert(0, f"model.max_points={10 if on_voxels else 20}")
    return load_recipe(names[0], changes)


def _point_fields(family: Family, checkpoint: Checkpoint, recipe: Recipe[Any]) -> tuple[str, ...]:
    if not isinstance(config := recipe.model, CenterPointConfig):
        return ()
    first = checkpoint.tensors[family.sign]
    if config.encoder == "voxels":
        count = first.numel() // (27 * config.voxels.channels[0])
    else:
        count = first.numel() // config.encoder_channels[0] - 6
    return FIELDS[: min(max(count, 3), 5)]
