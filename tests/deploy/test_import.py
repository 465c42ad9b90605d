"""Imported weights against what the other toolkits' own networks gave; see imported/README.md."""

import collections
import io
import pickle
import tarfile
import zipfile
from pathlib import Path

import foreign
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import TESTS, assert_same_rows

import boxwright as bw
from boxwright.deploy.checkpoints.convert import import_checkpoint
from boxwright.deploy.checkpoints.reading import read_checkpoint
from boxwright.detectors.images import standardising, transform_colours
from boxwright.detectors.model_file import read_model
from boxwright.detectors.smoke.inputs import view_from_image, viewed
from boxwright.models.sparsedrive.head import Head

RECORDS = TESTS / "imported"
METAS = {
    "mmdetection3d-pillar": {"cfg": "dict(type='PillarFeatureNet', legacy=False)"},
    "mmdetection3d-pillar-legacy": {"config": "dict(type='PillarFeatureNet')"},
    "mmdetection3d-voxel": {"cfg": "voxel_size = [\n    0.1,\n    0.1,\n    0.2,\n]"},
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def recorded(name):
    return dict(np.load(RECORDS / f"{name}.npz"))


def imported(folder, weights, recipe=None, meta=None):
    torch.save({"state_dict": weights, "meta": meta or {}}, folder / "theirs.pth")
    import_checkpoint(folder / "theirs.pth", folder / "model.safetensors", recipe)
    return read_model(folder / "model.safetensors")[1].eval()


def rows(boxes):
    return np.c_[boxes.geometry, boxes.velocities, boxes.scores, boxes.labels]


@pytest.mark.parametrize("name", ["openpcdet-pillar", "openpcdet-voxel", *METAS])
def test_centerpoint_gives_their_outputs(name, real_data, tmp_path):
    frame, record = bw.open_dataset(real_data("nuscenes-frame"))[0], recorded(name)
    recipe = "centerpoint-nuscenes-voxel" if name == "openpcdet-voxel" else None
    model = imported(tmp_path, foreign.weights(record), recipe, METAS.get(name))
    logits, shared = model.head(model.features(torch.tensor(frame.points)[None], torch.float32)[0])
    cells = torch.tensor(record["cells"])
    assert_allclose(logits.flatten(2)[0][:, cells], record["heat"], atol=1e-3)
    assert_allclose(model.head.boxes(shared, cells.expand(1, 6, -1))[0], record["codes"], atol=1e-3)
    boxes = bw.load(tmp_path, "cpu", "float32").detect(frame)
    assert len(boxes) == len(record["boxes"]) > 200
    assert_same_rows(rows(boxes), record["boxes"], 1e-3)


@pytest.mark.parametrize("order", [(1, 2, 3, 4, 0), (1, 2, 3, 0, 4)])
def test_older_spconv_layouts_give_the_same_model(order, tmp_path):
    weights, recipe = foreign.weights(recorded("openpcdet-voxel")), "centerpoint-nuscenes-voxel"
    older = {k: v.permute(order).contiguous() if v.ndim == 5 else v for k, v in weights.items()}
    torch.testing.assert_close(
        *(imported(tmp_path, w, recipe).state_dict() for w in (weights, older))
    )


def test_smoke_gives_their_outputs(real_data, tmp_path):
    frames = (f for s in ("train", "val") for f in bw.open_dataset(real_data("kitti-small"), s))
    frame, record = next(f for f in frames if f.id == "000008"), recorded("mmdetection3d-smoke")
    model, camera = imported(tmp_path, foreign.weights(record)), frame.cameras["image_2"]
    image, _ = viewed(camera, "", view_from_image(camera, model.config), model.config)
    inputs = transform_colours(
        torch.tensor(image)[None], torch.tensor(standardising()).float()[None]
    )
    (logits, hidden), cells = model.maps(inputs, torch.float32), torch.tensor(record["cells"])
    assert_allclose(logits.flatten(2)[0][:, cells], record["heat"], atol=1e-3)
    codes = model.head.codes_at(hidden, cells[None])[0][:, [0, 1, 2, 5, 4, 3, 6, 7]]
    assert_allclose(codes, record["codes"], atol=1e-3)
    boxes = bw.load(tmp_path, "cpu", "float32").detect(frame)
    found = np.c_[camera.boxes_to_camera(boxes.geometry), boxes.scores, boxes.labels]
    assert_allclose(found, record["boxes"], atol=1e-3)


@pytest.mark.parametrize("name", ["sparsedrive", "sparse4d"])
def test_the_temporal_models_give_their_outputs_over_three_frames(
    name, real_data, tmp_path, monkeypatch
):
    frame, record = bw.open_dataset(real_data("nuscenes-frame"))[0], recorded(name)
    imported(tmp_path, foreign.weights(record))
    detector, memory, outputs, forward = bw.load(tmp_path, "cpu", "float32"), None, [], Head.forward
    monkeypatch.setattr(Head, "forward", lambda *a: outputs.append(forward(*a)) or outputs[-1])
    for number in range(3):
        boxes, memory = detector.step(foreign.driven(frame, number), memory)
        queries = torch.cat([outputs[-1][k][-1, 0] for k in (1, 0, 2)], -1)
        assert_same_rows(queries.numpy(), record[f"queries{number}"], 1e-3)
        assert_same_rows(rows(boxes)[:105], record[f"boxes{number}"], 1e-3)


@pytest.fixture(scope="module")
def pillars():
    return foreign.weights(recorded("openpcdet-pillar"))


class Runs:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return exec, (f"open({str(self.path)!r}, 'w')",)


class Config(dict):
    pass


@pytest.mark.parametrize("zipped", [True, False])
def test_no_pickled_function_is_called_and_metadata_is_accepted(zipped, pillars, run, tmp_path):
    source, marker = tmp_path / "theirs.pth", tmp_path / "called"
    extras = [Runs(marker), np.arange(3.0), np.float64(2), Config(a=Path("b")), {1}, b"bytes"]
    weights = collections.OrderedDict((f"module.{name}", v) for name, v in pillars.items())
    weights._metadata = {"": {"version": 1}}
    stored = {"model_state": weights, "optimizer_state": collections.defaultdict(list, a=extras)}
    torch.save(stored, source, _use_new_zipfile_serialization=zipped)
    command = "import", source, "--out", tmp_path / "model.safetensors"
    assert "OpenPCDet's CenterPoint on dynamic pillars" in run(*command)
    assert not marker.exists() and "--force" in run(*command, status=2)
    torch.load(source, weights_only=False)
    assert marker.exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_files_that_are_not_checkpoints(pillars, tmp_path):
    path = tmp_path / "theirs.pth"

    def cut(zipped):
        torch.save(pillars, whole := io.BytesIO(), _use_new_zipfile_serialization=zipped)
        path.write_bytes(whole.getvalue()[:-1000])

    def archive():
        with tarfile.open(path, "w") as tar:
            tar.add(__file__, "storages")

    def scripted():
        """Such a file is known by this record. PyTorch no longer writes them."""
        torch.save({}, path)
        with zipfile.ZipFile(path, "a") as file:
            file.writestr(f"{path.stem}/constants.pkl", pickle.dumps(()))

    for write, message in (
        (lambda: cut(True), "cut off"),
        (lambda: cut(False), "cut off"),
        (lambda: path.write_text("<html>Quota exceeded</html>"), "not a PyTorch checkpoint"),
        (lambda: path.write_bytes(b""), "not a PyTorch checkpoint"),
        (archive, "unpack it first"),
        (scripted, "TorchScript"),
        (lambda: torch.save(torch.nn.Linear(1, 1), path), "holds no weights"),
        (lambda: torch.save({"fc.weight": torch.ones(1)}, path), r"\(fc\) are none of these"),
    ):
        write()
        with pytest.raises(bw.InputError, match=rf"theirs\.pth: .*{message}"):
            import_checkpoint(path, tmp_path / "model.safetensors")
    assert read_checkpoint(path).tensors.keys() == {"fc.weight"}
    assert not (tmp_path / "model.safetensors").exists()


def test_tensors_that_do_not_fit_are_named(pillars, tmp_path):
    name = "dense_head.shared_conv.0.weight"
    fewer = {key: value for key, value in pillars.items() if key != name}
    for weights, message in (
        (fewer | {"extra.bias": torch.ones(1)}, f"missing: {name}; left over: extra.bias"),
        (pillars | {name: torch.ones(2, 3)}, rf"{name} \(2, 3\) cannot make head\.shared"),
        (pillars | {name: pillars[name] * torch.nan}, f"not finite: {name}"),
    ):
        with pytest.raises(bw.InputError, match=message):
            imported(tmp_path, weights)
    with pytest.raises(bw.InputError, match="the recipe is for smoke"):
        imported(tmp_path, pillars, "smoke-kitti")


def test_what_the_tensors_cannot_tell_is_never_guessed(tmp_path):
    weights = foreign.weights(recorded("mmdetection3d-voxel"))
    for recipe, meta, message in (
        (None, {}, "give --recipe centerpoint-nuscenes-voxel for 0.075 m"),
        ("centerpoint-nuscenes-voxel", METAS["mmdetection3d-voxel"], "voxels of 0.1 m"),
        ("centerpoint-nuscenes-voxel", {"mmdet3d_version": "0.17.0"}, "other sizes and headings"),
    ):
        with pytest.raises(bw.InputError, match=message):
            imported(tmp_path, weights, recipe, meta)
