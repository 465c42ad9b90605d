import json
import tomllib

import pytest

import boxwright as bw
from boxwright import InputError
from boxwright.detectors.recipes import built_in_recipes, load_recipe

SMALL = "centerpoint-kitti-small"


@pytest.mark.parametrize("name", built_in_recipes())
def test_a_printed_recipe_reads_back_even_when_saved_on_windows(name, tmp_path):
    recipe = load_recipe(name, ["train.epochs=3", "train.precision = float32"])
    assert (recipe.train.epochs, recipe.train.precision) == (3, "float32")
    path = tmp_path / "recipe.toml"
    path.write_text(recipe.toml(), encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(path) == recipe


def test_the_map_follows_from_range_pillar_and_stride():
    model = load_recipe("centerpoint-kitti").model
    assert (model.pillar_grid.shape, model.map_grid.shape) == ((496, 432), (248, 216))
    assert load_recipe("centerpoint-kitti", ["model.stride=4"]).model.map_grid.shape == (124, 108)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("train.epoch=3", "unknown key train.epoch;"),
        ("trian.epochs=3", "unknown key trian;"),
        ("train.epochs=many", "train.epochs: Expected `int`"),
        ("train.epochs=0", "train.epochs: Expected `int` >= 1"),
        ("train.learning_rate=nan", "train.learning_rate"),
        ("train.epochs", "expected KEY=VALUE"),
        ("train.epochs.x=1", "epochs is a value"),
        ("model.pillar_size=0.3", "model.point_range spans 51.2 m in x, which does not divide"),
        ("model.pillar_size=0.001", "over 16,777,216 pillars"),
        ("model.point_range=[0, 0, 0, 8, 8, -1]", "minimum and then"),
        ("model.stride=3", "model.stride"),
        ("model.neck.depths=[1]", "one entry for each block"),
        ("model.decode.nms=circle", "model.decode.nms_radii"),
        ('model.groups=[["Car"], ["car"]]', "names a class twice"),
        ("augment.paste.Bus=3", "augment.paste names 'Bus'"),
    ],
)
def test_a_mistake_names_its_key(change, message):
    with pytest.raises(InputError, match=message):
        load_recipe(SMALL, [change])


def test_a_grid_that_does_not_divide_gets_the_nearest_that_do():
    changes = (
        "point_range=[0, 0, -3, 90, 8, 1]",
        "pillar_size=0.05",
        "stride=8",
        "neck.strides=[8, 2]",
    )
    with pytest.raises(InputError, match=r"89\.6 or 90\.4 m would"):
        load_recipe(SMALL, [f"model.{change}" for change in changes])


def test_bad_files_are_named(tmp_path):
    path = tmp_path / "mine.toml"
    with pytest.raises(InputError, match=f"mine.toml: neither a file nor a built-in.*{SMALL}"):
        load_recipe(path)
    path.write_text("[model]\ngroups = oops\n")
    with pytest.raises(InputError, match=r"mine\.toml: not valid TOML.*line 2"):
        load_recipe(path)
    path.write_text("[model]\n")
    with pytest.raises(InputError, match=r"missing key model\.groups"):
        load_recipe(path)


@pytest.mark.parametrize("name", built_in_recipes())
def test_setting_one_key_of_a_section_leaves_its_others(name):
    recipe = load_recipe(name)
    for part, sections in tomllib.loads(recipe.toml()).items():
        for section, keys in sections.items() if isinstance(sections, dict) else ():
            for key, value in keys.items() if isinstance(keys, dict) else ():
                if isinstance(value, dict):
                    continue
                change = f"{part}.{section}.{key}={json.dumps(value)}"
                assert load_recipe(name, [change]) == recipe, change


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("centerpoint-kitti", "train.backbone_rate=0.5"),
        ("centerpoint-kitti", "data.clips.skip=0.5"),
        ("centerpoint-kitti", "model.voxels.residual=false"),
        ("centerpoint-kitti", "model.encoder_settings.slices=3"),
        ("smoke-kitti", "data.sweeps=2"),
        ("smoke-kitti", "augment.paste_until=0.5"),
        ("smoke-kitti", "augment.images.roll=0.1"),
        ("sparsedrive-tiny", "data.drop_near=true"),
        ("sparsedrive-tiny", "augment.paste_on_ground=false"),
    ],
)
def test_a_key_that_the_detector_does_not_use_is_an_error(name, change):
    with pytest.raises(bw.InputError, match="is not used by"):
        load_recipe(name, [change])
