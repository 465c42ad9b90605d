"""Starting from a trained model."""

from pathlib import Path

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from support import (
    SETTINGS,
    SMALL_NETWORK,
    SMALL_VOXELS,
    TINY,
    TINY_CAMERA,
    TINY_MONO,
    assert_near,
    random_batch,
    saved_model,
    unsettled,
)

import boxwright as bw
from boxwright.detectors.centerpoint.inheritance import arranged
from boxwright.detectors.fine_tuning import inheriting, read_source, tuning_recipe
from boxwright.detectors.kinds import method_for
from boxwright.detectors.recipes import load_recipe
from boxwright.engine.header import FORMAT, Header
from boxwright.engine.inheritance import take_over
from boxwright.engine.method import Trained
from boxwright.engine.recipe import Recipe
from boxwright.engine.training.remembering import model_labels
from boxwright.models.centerpoint.model import CenterPoint

FIELDS = "x", "y", "z", "intensity", "age"
SHORT = "--set", "train.epochs=1"


def inherited(config, other, fields=FIELDS, scale=255, rise=0):
    """A model with random weights, and another that starts from it."""
    source = unsettled(CenterPoint(config, 5)).eval()
    header = Header(FORMAT, Recipe(model=config), config.classes, FIELDS, 0, "", "", 255)
    model = CenterPoint(other, len(fields)).eval()
    weights = arranged(Trained(Path(), header, source), model, fields, scale, rise)
    return source, model, take_over(model, weights)


@torch.no_grad()
def outputs(model, points):
    logits, codes_at, _, _ = model._heads(points, torch.float32, None)
    cells = torch.arange(logits[0, 0].numel()).expand(len(points), len(model.config.groups), -1)
    return logits, model.coder.split(codes_at(cells))


@pytest.mark.parametrize(
    "config", [SMALL_NETWORK, SMALL_VOXELS, replace(SMALL_NETWORK, head="linear")]
)
def test_known_classes_and_fields_give_what_they_gave(rng, config):
    changes = {"velocity": False, "box_gain": 0.1, "field_units": (1.0, 7.0, 0.5)}
    other = replace(config, groups=(("C", "new", "b"), ("a",), ("far",)), **changes)
    fields = "x", "y", "z", "ring", "intensity", "age"
    source, model, (share, fresh) = inherited(config, other, fields, scale=1)
    points = random_batch(rng)[0]
    given = torch.cat(
        [points[..., :3], 9 + points[..., :1], points[..., 3:] / torch.tensor([255, 1])], 2
    )
    (logits, codes), (found, found_codes) = outputs(source, points), outputs(model, given)
    assert (share, fresh) == (1, [])
    assert_near(found[:, [3, 2, 0]], logits, 1e-4)
    assert_near(
        found[:, 1], (logits[:, 1:] if config.head != "linear" else logits).mean(1) - 1, 1e-4
    )
    for name, values in found_codes.items():
        assert_near(values[:, [1, 0]], codes[name], 1e-4)


def test_a_higher_ground_gives_higher_boxes(rng):
    higher = replace(SMALL_NETWORK, point_range=(-8.0, -12.0, -1.0, 8.0, 12.0, 5.0))
    source, model, _ = inherited(SMALL_NETWORK, higher, rise=2)
    points = random_batch(rng)[0]
    (logits, codes), (found, found_codes) = (
        outputs(source, points),
        outputs(model, points + torch.eye(5)[2] * 2),
    )
    assert_near(found, logits, 1e-4)
    assert_near(found_codes["z"], codes["z"] + 2, 1e-4)


def test_new_branches_and_layers_start_afresh_and_are_named(rng):
    plain = replace(
        SMALL_NETWORK, velocity=False, neck=replace(SMALL_NETWORK.neck, depths=(1, 1, 0))
    )
    _, model, (share, fresh) = inherited(plain, SMALL_NETWORK, FIELDS[:3])
    assert 0.5 < share < 1 and fresh == ["neck.blocks", "head.boxes"]
    assert all(values.isfinite().all() for values in model.state_dict().values())


def test_smoke_keeps_its_boxes_under_other_classes_and_another_order_of_sides(streets, tmp_path):
    source = read_source(saved_model(tmp_path, "smoke-kitti", TINY_MONO), tmp_path / "run")
    source.model.coder.focal_length.fill_(25)
    changes = (
        'model.classes=["Van", "cyclist", "Car"]',
        "model.code.size_order=lhw",
        "model.backbone.pretrained=true",
    )
    method = method_for(load_recipe("smoke-kitti", [*TINY_MONO, *changes]), ())
    model = inheriting(method, source, bw.open_dataset(streets, "train"), 0)
    images, camera = (
        torch.randn(1, 32, 128, 3),
        torch.tensor([[[18.0, 0, 16, 1], [0, 18, 4, 0], [0, 0, 1, 0]]]),
    )

    def seen(own, labels):
        logits, hidden = own.eval().maps(images, torch.float32)
        codes = own.head.codes_at(hidden, torch.tensor([[5, 70]]))
        return logits[:, labels], own.coder.decode(
            torch.ones(1, 2, 2), codes, torch.tensor([labels]), camera[:, None]
        )

    torch.testing.assert_close(seen(model, [2, 1]), seen(source.model, [0, 2]))
    assert model.coder.sizes[0, 0] > 4.5  # a van's, from the labels


@pytest.mark.parametrize(
    ("recipe", "changes", "fields"),
    [
        ("sparsedrive-tiny", TINY_CAMERA, 0),
        ("smoke-kitti", TINY_MONO, 0),
        ("centerpoint-nuscenes-small", TINY, 5),
    ],
)
def test_a_model_in_place_of_a_recipe_goes_on_with_other_data(
    run, streets, tmp_path, recipe, changes, fields
):
    source = saved_model(tmp_path, recipe, changes, fields)
    printed = run("train", source, streets, "--out", tmp_path / "run", *SHORT)
    before, after = (bw.load(path).header for path in (source, tmp_path / "run"))
    assert "which gives 100% of the weights" in printed
    assert after.classes == before.classes + ("Cyclist",) * (recipe != "smoke-kitti")
    assert ("Classes new: Cyclist" in printed) == (recipe != "smoke-kitti")
    assert ("Point fields dropped: age" in printed) == bool(fields)
    assert after.recipe.train.learning_rate == pytest.approx(
        before.recipe.train.learning_rate / 3, 0.01
    )


def test_from_trains_on_and_counts_the_sources_frames_as_seen(run, model_file, streets, tmp_path):
    slowly = *SHORT, "--set", "train.learning_rate=1e-9", "--set", "data.train_split=val"
    run(
        "train",
        "centerpoint-kitti-small",
        streets,
        "--out",
        tmp_path,
        "--from",
        model_file,
        *SETTINGS,
        *slowly,
    )
    before, after = (read_source(path, Path()) for path in (model_file, tmp_path))
    for name, weights in before.model.named_parameters():
        torch.testing.assert_close(after.model.get_parameter(name), weights, atol=1e-6, rtol=1e-5)
    assert len(after.header.trained_on) == 9 and after.header.starting_model


def test_the_schedule_suits_the_data_and_yields_to_what_is_stated(model_file, streets, tmp_path):
    source = read_source(model_file, tmp_path)
    train = tuning_recipe("centerpoint-kitti", [], streets, source).train
    assert (train.epochs, train.batch_size, train.learning_rate) == (91, 2, 0.001)
    own = tmp_path / "own.toml"
    own.write_text('[model]\ngroups = [["Car"]]\n[train]\nlearning_rate = 0.02\n')
    train = tuning_recipe(str(own), ["train.epochs=3"], streets, source).train
    assert (train.epochs, train.learning_rate) == (3, 0.02)
    again = source._replace(header=replace(source.header, starting_model="0"))
    assert tuning_recipe(str(model_file), [], streets, again).train.learning_rate == 0.006
    auto = tuning_recipe("centerpoint-auto", [], streets, source).model
    assert (auto.neck, auto.head_channels) == (source.model.config.neck, 8)


def test_a_class_without_labels_is_labelled_by_the_model(streets, capsys):
    class Model:
        def detect_all(self, dataset):
            for frame in dataset:
                boxes = np.array([frame.boxes.geometry[0], *[[90.0, 0, 0, 4, 2, 2, 0]] * 3])
                yield bw.Boxes(boxes, [0, 0, 0, 1], ("Tram", "Car", "Boat"), [0.9, 0.9, 0.1, 0.9])

    dataset = bw.open_dataset(streets)
    labelled = model_labels([Model()], dataset, ["Tram", "Boat"])
    for frame in dataset:
        assert labelled[frame.id].names == [*frame.boxes.names, "Tram"]
        assert labelled[frame.id].geometry[-1, 0] == 90
    assert "model-labelled boxes: Tram 3. It finds no Boat here" in capsys.readouterr().err


def test_those_labels_reach_the_batches(run, model_file, copy, tmp_path, monkeypatch):
    for path in (copy / "training/label_2").iterdir():
        path.write_text(
            "".join(
                row
                for row in path.read_text().splitlines(True)
                if not row.startswith(("Car", "Van"))
            )
        )
    labels, losses = [], CenterPoint.losses
    monkeypatch.setattr(
        CenterPoint, "losses", lambda *given: labels.append(given[3]) or losses(*given)
    )
    car = bw.Boxes([[20.0, 30, -1, 4, 2, 1.5, 0]], [0], ("Car",), [0.9])
    monkeypatch.setattr("boxwright.detectors.centerpoint.detector.restored", lambda *_: car)
    printed = run("train", model_file, copy, "--out", tmp_path / "run", *SHORT)
    assert "Car 6" in printed and "never be found" not in printed
    assert (torch.cat(labels) == 0).sum() == 6


def test_bare_scans_with_another_name_for_a_class(run, model_file, streets, tmp_path):
    for folder in "points", "labels":
        (tmp_path / folder).mkdir()
    for frame in bw.open_dataset(streets, "all"):
        np.save(tmp_path / f"points/{frame.id}.npy", frame.points[:, :3])
        rows = (
            f"{' '.join(map(str, box))} vehicle\n"
            for box in frame.boxes.relabelled(["Car"]).geometry
        )
        (tmp_path / f"labels/{frame.id}.txt").write_text("".join(rows))
    alias = "--set", "data.aliases.vehicle=Car"
    printed = run("train", model_file, tmp_path, "--out", tmp_path / "run", *alias, *SHORT)
    assert "Point fields dropped: intensity" in printed and "model-labelled boxes" in printed
    assert "\nCar " in printed and "\nvehicle " not in printed
    source = read_source(model_file, tmp_path)
    assert tuning_recipe("centerpoint-auto", alias[1:], tmp_path, source).model.classes == ("Car",)
    fewer = tuning_recipe(str(model_file), ['model.groups=[["car"]]'], streets, source)
    assert (fewer.augment.paste, fewer.data.aliases) == ({"car": 15}, {"Van": "car"})


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["centerpoint-kitti-small", "--from", "MODEL"], "in place of the recipe"),
        (["smoke-kitti-small", "--from", "MODEL"], "is centerpoint, but the recipe"),
        (["MODEL", "--from", "MODEL"], "leave out --from"),
        (["MODEL", "--first-stage", "MODEL"], "not for fine-tuning"),
        (["model.onnx"], "cannot be trained"),
        (["absent.safetensors"], "no such model file"),
        (["MODEL", "--out", "FOLDER", "--force"], "would be replaced"),
    ],
)
def test_refusals(run, model_file, streets, tmp_path, words, message):
    first, *others = ({"MODEL": model_file, "FOLDER": model_file.parent}.get(w, w) for w in words)
    assert message in run("train", first, streets, "--out", tmp_path / "run", *others, status=2)
