"""Exported models against the ones that they came from."""

import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from support import (
    TESTS,
    TINY,
    TINY_CAMERA,
    TINY_MONO,
    assert_same_rows,
    random_boxes,
    saved_model,
    tensor,
)

import boxwright as bw
from boxwright.deploy import graphs
from boxwright.deploy.export import export
from boxwright.deploy.tensorrt import require_parsable
from boxwright.engine.inference.runtimes import onnx_network
from boxwright.ops import portable
from boxwright.ops.nms import suppress

EVERYTHING = [
    *TINY,
    *("model.encoder_channels=[8, 8]", "model.max_points=3", "model.empty_slots=true"),
    *("model.loss.direction_weight=1", "model.loss.iou_score_weight=1", "model.decode.keep=20"),
    *("model.second_stage={enabled=true, channels=8}", "model.decode.candidates=100"),
]
CAMERA = [*TINY_CAMERA, "model.head.layers=2"]


def assert_same_boxes(ours, theirs):
    def rows(boxes):
        others = boxes.scores, boxes.labels, boxes.velocities, boxes.quality
        return np.column_stack([boxes.geometry, *(v for v in others if v is not None)])

    assert len(ours) == len(theirs)
    assert_same_rows(rows(ours), rows(theirs), 2e-3)


def both(source, **options):
    export(source, graph := source.with_suffix(".onnx"), **options)
    return bw.load(source, "cpu", "float32"), bw.load(graph, "cpu")


def test_centerpoint_with_every_option(drives, tmp_path):
    own, exported = both(saved_model(tmp_path, "centerpoint-nuscenes-small", EVERYTHING, 5))
    for frame in bw.open_dataset(drives).subset([0, 7]):
        assert len(own.detect(frame)) > 20
        assert_same_boxes(exported.detect(frame), own.detect(frame))
    for empty in np.empty((0, 5)), np.full((3, 5), 1e9):
        assert len(exported.detect(empty)) == 0


def test_smoke_with_deformable_convolutions(streets, tmp_path):
    own, exported = both(saved_model(tmp_path, "smoke-kitti", TINY_MONO))
    for frame in bw.open_dataset(streets):
        assert len(own.detect(frame))
        assert_same_boxes(exported.detect(frame), own.detect(frame))


def test_sparsedrive_streams_with_its_memory_and_any_cameras_up_to_its_own(drives, tmp_path):
    own, exported = both(saved_model(tmp_path, "sparsedrive-nuscenes", CAMERA), cameras=7)
    dataset = bw.open_dataset(drives).subset(range(3, 8))
    for tracks in False, True:
        streams = (detector.detect_all(dataset, tracks) for detector in (exported, own))
        for ours, theirs in zip(*streams, strict=True):
            assert_same_boxes(ours, theirs)
            assert len(ours) and (not tracks or set(ours.track_ids) == set(theirs.track_ids))
    cameras = dict.fromkeys("abcdefgh", dataset[0].cameras["CAM_FRONT"])
    with pytest.raises(bw.InputError, match="--cameras 8"):
        exported.detect(replace(dataset[0], points=None, cameras=cameras))


@pytest.mark.parametrize(("circle", "fixed"), [(False, False), (False, True), (True, True)])
def test_exported_suppression_is_the_greedy_sweep(circle, fixed, rng):
    class Suppress(torch.nn.Module):
        def forward(self, boxes, valid, limits):
            return suppress(boxes, valid, limits, 70, circle)

    boxes = random_boxes(rng, 3 * 60, 8).reshape(3, 60, 7)
    boxes[0] = [[1.5 * k, 0, 0, 4, 2, 1, 0] for k in range(60)]  # each clashes with the next
    valid = torch.tensor(rng.random((3, 60)) < [[1], [0.8], [0]])
    inputs = tensor(boxes, "cpu"), valid, torch.tensor([2.0 if circle else 0.2] * 3)
    graph = graphs.to_onnx(Suppress(), inputs, ["a", "b", "c"], ["kept"], fixed)
    _, network = onnx_network(graph.SerializeToString(), "", torch.device("cpu"))
    assert network.run(*inputs)[0].tolist() == Suppress()(*inputs).tolist()


def test_the_commands_export_predict_and_score(model_file, streets, run, tmp_path):
    command = "export", model_file, "--out", (graph_file := tmp_path / "model.onnx")
    run(*command)
    assert "--force" in run(*command, status=2)
    graph = onnx.load(graph_file)
    onnx.checker.check_model(graph, full_check=True)
    assert [(o.domain, o.version) for o in graph.opset_import] == [("", 18)] and not graph.functions
    assert b"site-packages" not in graph_file.read_bytes()
    run("predict", graph_file, streets, "--out", tmp_path / "results")
    assert "Car" in run("eval", streets, tmp_path / "results")
    assert "flip" in run("predict", graph_file, streets, "--flip", "--out", tmp_path, status=2)

    graph.ClearField("metadata_props")
    for content, message in (
        (graph.SerializeToString(), "not a Boxwright"),
        (b"\x08" * 99, "cut off"),
    ):
        graph_file.write_bytes(content)
        with pytest.raises(bw.InputError, match=message):
            bw.load(graph_file)


def test_a_trained_smoke_with_few_peaks_is_exported(tmp_path):
    export(TESTS / "released/format-2-smoke.safetensors", tmp_path / "model.onnx")
    assert bw.load(tmp_path / "model.onnx").classes == ("car",)


def test_a_graph_that_differs_is_not_written(tmp_path, monkeypatch):
    right, source = portable.pool_max, saved_model(tmp_path, "centerpoint-kitti-small", TINY, 4)

    def pool_max(*arguments):
        return 1.2 * right(*arguments)

    monkeypatch.setattr(portable, "pool_max", pool_max)
    with pytest.raises(bw.InputError, match="in a trial"):
        export(source, tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == [source]


def test_a_voxel_model_is_refused(tmp_path):
    with pytest.raises(bw.InputError, match="voxel model cannot be exported"):
        export(saved_model(tmp_path, "centerpoint-kitti-voxel", [], 4), tmp_path / "model.onnx")


@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
def test_int8_has_its_targets_form_and_stays_close(target, streets, tmp_path):
    source = saved_model(tmp_path, "centerpoint-kitti-small", TINY, 4)
    report = export(source, tmp_path / "model.onnx", target, streets)
    assert all(word in report for word in ("Size", "Median ms", "Car/bev"))
    graph = onnx.load(tmp_path / "model.onnx").graph
    stored, makers = {t.name: t for t in graph.initializer}, {n.output[0]: n for n in graph.node}
    layers = [n for n in graph.node if n.op_type == "Conv" and n.input[1] in makers]
    assert len(layers) >= 5
    for layer in layers:
        taken, weight = (makers[name] for name in layer.input[:2])
        kind = onnx.TensorProto.UINT8 if target == "onnx" else onnx.TensorProto.INT8
        assert taken.op_type == "DequantizeLinear" and stored[taken.input[2]].data_type == kind
        assert (weight.input[0] in stored) == (target == "onnx")
        assert all((bias in stored) == (target == "tensorrt") for bias in layer.input[2:])
    frame = bw.open_dataset(streets)[0]
    own, rounded = (
        bw.load(p, "cpu", "float32").detect(frame) for p in (source, tmp_path / "model.onnx")
    )
    assert rounded.scores[:5] == pytest.approx(own.scores[:5], rel=0.1)
    best = own[:20]
    overlaps = bw.ops.iou_3d(best, rounded) * (best.labels[:, None] == rounded.labels)
    assert len(best) == 20 and (overlaps.max(1) > 0.7).mean() >= 0.75


@pytest.mark.parametrize(
    ("recipe", "changes", "fields"),
    [
        ("centerpoint-nuscenes-small", TINY, 5),
        ("smoke-kitti", TINY_MONO, 0),
        ("sparsedrive-nuscenes", CAMERA, 0),
    ],
)
def test_graphs_for_tensorrt_have_half_convolutions_and_float_boxes(
    recipe, changes, fields, tmp_path
):
    export(saved_model(tmp_path, recipe, changes, fields), tmp_path / "model.onnx", "tensorrt")
    graph = onnx.load(tmp_path / "model.onnx").graph
    kernels = {t.data_type for t in graph.initializer if len(t.dims) == 4 and t.dims[2:] == [3, 3]}
    assert kernels == {onnx.TensorProto.FLOAT16}
    assert graph.output[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT


@pytest.mark.parametrize(
    ("opset", "body", "message"),
    [
        (20, "y = Relu(x)", "opset 20"),
        (18, "y = Unique(x)", "no operator Unique"),
        (18, "y, i = TopK(x, k)", "TopK takes over"),
        (18, 'y = ScatterND <reduction = "none"> (x, k, x)', "has a reduction"),
        (18, "y = GridSample(x, x)", "not 4D"),
        (18, "y = QuantizeLinear(x, s, z)", "not symmetric int8"),
    ],
)
def test_tensorrts_limits_are_named(opset, body, message):
    constants = "int64[1] k = {4096}, float s = {1.0}, int8 z = {3}"
    text = f'<opset_import: ["": {opset}]> g (float[9000] x) => (y) <{constants}> {{{body}}}'
    with pytest.raises(bw.InputError, match=message):
        require_parsable(onnx.parser.parse_model(text))


def test_without_tensorrt_it_says_what_is_missing(model_file, run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    command = "export", model_file, "--target", "tensorrt", "--out", tmp_path / "model.engine"
    assert "pip install tensorrt" in run(*command, status=2)
    monkeypatch.setitem(sys.modules, "tensorrt", sys)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "needs an NVIDIA GPU" in run(*command, status=2)


@pytest.mark.gpu
@pytest.mark.parametrize("int8", [False, True])
def test_an_engine_finds_the_models_boxes(int8, streets, tmp_path):
    pytest.importorskip("tensorrt")
    source, frame = (
        saved_model(tmp_path, "centerpoint-kitti-small", TINY, 4),
        bw.open_dataset(streets)[0],
    )
    export(source, tmp_path / "model.engine", "tensorrt", streets if int8 else None)
    own, built = (bw.load(path).detect(frame) for path in (source, tmp_path / "model.engine"))
    assert built.scores[:5] == pytest.approx(own.scores[:5], rel=0.1)
