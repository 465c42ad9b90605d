"""The GPU path: what can be proved without a GPU, and then what needs one."""

import copy
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from support import (
    SETTINGS,
    SMALL_NETWORK,
    SMALL_SMOKE,
    SMALL_SPARSEDRIVE,
    SMALL_VOXELS,
    TESTS,
    camera_batch,
    mono_batch,
    random_batch,
)
from torch.nn.utils import parameters_to_vector
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import boxwright
from benchmarks.runtimes import detector_of
from boxwright.detectors.centerpoint.batches import capacity_inputs
from boxwright.detectors.centerpoint.objectives import PointObjective, SecondStageObjective
from boxwright.detectors.smoke.method import MonoObjective
from boxwright.detectors.sparsedrive.method import MultiViewObjective
from boxwright.engine.graphs.replay import Replayed
from boxwright.engine.recipe import TrainConfig
from boxwright.engine.training.step import TrainStep
from boxwright.losses import CenterLoss
from boxwright.models.centerpoint.config import SecondStageConfig
from boxwright.models.centerpoint.flip import FlipTest
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.layers import frozen
from boxwright.models.lidar.encoder import Capacity
from boxwright.models.lidar.voxels import VoxelBackbone
from boxwright.models.smoke.model import Smoke
from boxwright.models.sparsedrive.memory import Memory, Motion
from boxwright.models.sparsedrive.model import SparseDrive, Views

pytest.importorskip("triton")

CUDA = torch.device("cuda")


@pytest.mark.parametrize("target", os.environ.get("BOXWRIGHT_TARGETS", "90 75 gfx942").split())
def test_every_kernel_compiles(target):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    script = TESTS / "compile_kernels.py"
    done = subprocess.run(
        [sys.executable, script, target], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    sources = (Path(boxwright.__file__).parent / "ops/gpu").glob("*.py")
    launched = {
        name
        for path in sources
        for name in re.findall(r"^ +(_\w+)\[.*\]\(", path.read_text(), re.M)
    }
    assert set(done.stdout.split()) == launched


class OnDeviceOnly(TorchDispatchMode):
    """Meta tensors have no values, so reading one fails by itself. This also refuses host tensors,
    whose upload would wait and could not be captured.
    """

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        tensors = [t for t in tree_leaves((arguments, options)) if isinstance(t, torch.Tensor)]
        if any(tensor.device.type != "meta" for tensor in tensors):
            raise RuntimeError(f"{function} takes a host tensor")
        return function(*arguments, **(options or {}))


class NoPythonData(TorchFunctionMode):
    """Refuses the other way to upload: a tensor or an index made from Python values."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        name = function.__name__
        index = arguments[1] if name in ("__getitem__", "__setitem__") else ()
        by_list = any(isinstance(i, list) for i in (index if type(index) is tuple else [index]))
        if by_list or name in ("tensor", "as_tensor", "new_tensor"):
            raise RuntimeError(f"{name} uploads Python values")
        return function(*arguments, **(options or {}))


@pytest.fixture
def launches(monkeypatch):
    """The real launchers run, and only the launch itself is recorded in place of being made."""
    from boxwright.ops.gpu import formulas

    names = []
    monkeypatch.setattr(
        type(formulas.lanes), "run", lambda k, *_, **__: names.append(k.fn.__name__)
    )
    return names


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_steps_never_wait_for_the_host(dtype, launches, rng):
    model, batch = CenterPoint(SMALL_NETWORK, 5), [t.to("meta") for t in random_batch(rng)]
    detect = frozen(model, dtype).to("meta")
    step = TrainStep(PointObjective(model.to("meta"), dtype, TrainConfig()), TrainConfig(), 10)
    with OnDeviceOnly(), NoPythonData():
        for training in True, False:
            model.train(training)
            step(*batch)
        found = detect(batch[0], dtype)
    assert found.boxes.shape == (2, 14, 9)
    assert {"_locate", "_pool", "_route", "_draw", "_mark", "_sweep"} <= set(launches)


TWO_STAGES = replace(SMALL_VOXELS, second_stage=SecondStageConfig(True, 8, 6))


@pytest.mark.parametrize("head", ["branches", "linear"])
def test_voxels_options_and_the_second_stage_never_wait_for_the_host(head, launches, rng):
    dtype, schedule = torch.bfloat16, TrainConfig(offset_decay=0.1)
    batch = [t.to("meta") for t in (*random_batch(rng), *capacity_inputs([2048] * 5))]
    model = CenterPoint(replace(TWO_STAGES, head=head), 5)
    second, flip = SecondStageObjective(model, dtype), FlipTest(model.coder)
    second.first.to("meta")
    first = PointObjective(copy.deepcopy(model.to("meta")), dtype, schedule)
    steps = [TrainStep(objective, schedule, 10) for objective in (first, second)]
    maps = [torch.empty(2, width, 8, 8, device="meta") for width in (3, 2, 3)]
    with OnDeviceOnly(), NoPythonData():
        for step in steps:
            step(*batch)
        found = second.first(flip.views(batch[0]), dtype, Capacity([2048] * 5), flip)
        assert found.boxes.shape == (2, 14, 9)
        CenterLoss(TWO_STAGES.point_range)(*maps, *batch[1:3])
    assert {"_link_sites", "_convolve", "_correlate"} <= set(launches)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("polar", [False, True])
def test_camera_steps_never_wait_for_the_host(dtype, polar, launches, rng):
    config = replace(SMALL_SPARSEDRIVE, head=replace(SMALL_SPARSEDRIVE.head, polar=polar))
    model, batch = SparseDrive(config), [t.to("meta") for t in camera_batch(rng)]
    detect = frozen(model, dtype).to("meta")
    detect.backbone.to(dtype)  # meta tensors have no autocast
    schedule = TrainConfig(schedule="cosine", backbone_rate=0.5)
    step = TrainStep(MultiViewObjective(model.to("meta"), torch.float32, 2), schedule, 10)
    memory = Memory(*(t.to("meta") for t in model.blank_memory(2)[0]))
    with OnDeviceOnly(), NoPythonData():
        step(*batch)
        for tracks in False, True:
            found, _, memory = detect(
                Views(batch[0], batch[2]), Motion(*batch[7:9]), memory, dtype, tracks
            )
    assert found.boxes.shape == (2, 20, 9)
    assert {"_assign", "_gather", "_spread", "_sweep"} <= set(launches)


@pytest.mark.parametrize("neck", ["deformable", "light"])
def test_monocular_steps_never_wait_for_the_host(neck, launches, rng):
    model, batch = Smoke(replace(SMALL_SMOKE, neck=neck)), [t.to("meta") for t in mono_batch(rng)]
    detect, schedule = (
        frozen(model, torch.float32).to("meta"),
        TrainConfig(schedule="drops", drops=(0.5,)),
    )
    step = TrainStep(MonoObjective(model.to("meta"), torch.float32), schedule, 10)
    with OnDeviceOnly(), NoPythonData():
        step(*batch)
        assert detect(batch[0], batch[2]).boxes.shape == (2, 50, 7)
    assert ("_unsample" in launches) == (neck == "deformable")


@pytest.mark.parametrize(
    "waits",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.cpu(),
        lambda x: x + torch.ones(3).to(x.device),
        lambda x: x[[0, 2]],
        lambda x: torch.tensor([1.0], device=x.device),
    ],
)
def test_that_proof_catches_waiting(waits):
    x = torch.empty(3, device="meta")
    with OnDeviceOnly(), NoPythonData(), pytest.raises((RuntimeError, NotImplementedError)):
        waits(x)


def without_waiting(function, *inputs):
    torch.cuda.set_sync_debug_mode("error")
    try:
        return function(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def changing_batches(rng):
    """(whether its shape has been captured by now, a new batch), in one shape and then another."""
    for number in range(8):
        yield number % 4 >= 2, [t.cuda() for t in random_batch(rng, points=512 << number // 4)]


@pytest.mark.gpu
def test_the_replayed_training_step_is_the_eager_one(rng, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = CenterPoint(SMALL_NETWORK, 5).cuda()
    eager, graphed = (
        TrainStep(
            PointObjective(copy.deepcopy(model), torch.float32, TrainConfig()), TrainConfig(), 8
        )
        for _ in "ab"
    )
    replay = graphed.replayed(CUDA)
    for warm, batch in changing_batches(rng):
        # Adam magnifies rounding in tiny gradients, so each step starts from the same weights.
        graphed.model.load_state_dict(eager.model.state_dict())
        results = [without_waiting(f, *batch) if warm else f(*batch) for f in (eager, replay)]
        assert_close(results[0][0], results[1][0], rtol=1e-3, atol=1e-4)
        assert_close(graphed.state, eager.state, rtol=1e-2, atol=1e-4)
        with torch.no_grad():  # a graph of these would tie the gradients to this stream
            weights = [parameters_to_vector(s.model.parameters()) for s in (eager, graphed)]
        assert (weights[0] - weights[1]).abs().mean() < 1e-5
    assert graphed.state["steps"] == 8 and replay.replays == 4, replay.why_eager


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_replayed_inference_step_is_the_eager_one(dtype, rng):
    eager = partial(frozen(CenterPoint(SMALL_NETWORK, 5), dtype).cuda(), dtype=dtype)
    replay = Replayed(eager, CUDA)
    for warm, (points, _, _) in changing_batches(rng):
        results = [without_waiting(f, points) if warm else f(points) for f in (replay, eager)]
        assert_close(*map(list, results), rtol=1e-3, atol=1e-3)
    assert replay.replays == 4, replay.why_eager


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_replayed_camera_training_step_learns_without_waiting(dtype, rng):
    objective = MultiViewObjective(SparseDrive(SMALL_SPARSEDRIVE).cuda(), dtype, 2)
    step = TrainStep(objective, TrainConfig(), 60)
    replay, batch = step.replayed(CUDA), [tensor.cuda() for tensor in camera_batch(rng)]
    figures = [(without_waiting(replay, *batch) if k > 1 else replay(*batch))[0] for k in range(60)]
    assert replay.replays == 58, replay.why_eager
    # The sum may rise, since a box's loss only counts once its score passes a threshold.
    ratios = dict(zip(step.figure_names, (figures[-1] / figures[0]).tolist(), strict=True))
    assert all(ratios[name] < 0.8 for name in ("class", "depth", "denoising_class")), ratios
    assert objective.state["memory.valid"].all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_replayed_voxel_training_step_learns_without_waiting(dtype, rng):
    objective = PointObjective(CenterPoint(SMALL_VOXELS, 5).cuda(), dtype, TrainConfig())
    replay = TrainStep(objective, TrainConfig(), 60).replayed(CUDA)
    batch = [tensor.cuda() for tensor in random_batch(rng)]
    batch += [t.cuda() for t in capacity_inputs(VoxelBackbone.rows_needed(batch[0], SMALL_VOXELS))]
    losses = [
        (without_waiting(replay, *batch) if k > 1 else replay(*batch))[0][0] for k in range(60)
    ]
    assert replay.replays == 58, replay.why_eager
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.gpu
def test_two_voxel_stages_on_a_gpu_give_the_cpus_scores(rng, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = CenterPoint(TWO_STAGES, 5)
    cpu, gpu = (detector_of(model, d, "float32", "xyzit", flip=True) for d in ("cpu", "cuda"))
    for count in 600, 600, 600, 9000, 0:
        points = random_batch(rng, points=count)[0][1]
        assert gpu.detect(points).scores[:1] == pytest.approx(cpu.detect(points).scores[:1], 1e-2)


@pytest.mark.gpu
def test_streaming_on_a_gpu_gives_the_cpus_scores(drives, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, dataset = SparseDrive(SMALL_SPARSEDRIVE), boxwright.open_dataset(drives)
    streams = (detector_of(model, d, "float32").detect_all(dataset) for d in ("cpu", "cuda"))
    for ours, theirs in zip(*streams, strict=True):
        assert ours.scores[0] == pytest.approx(theirs.scores[0], rel=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_replayed_monocular_training_step_learns_without_waiting(dtype, rng):
    step = TrainStep(MonoObjective(Smoke(SMALL_SMOKE).cuda(), dtype), TrainConfig(), 60)
    replay, batch = step.replayed(CUDA), [t.cuda() for t in mono_batch(rng)]
    losses = [
        (without_waiting(replay, *batch) if k > 1 else replay(*batch))[0][0] for k in range(60)
    ]
    assert replay.replays == 58, replay.why_eager
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.gpu
def test_a_capture_that_fails_leaves_the_gpu_usable(capsys):
    total = torch.zeros(1, device=CUDA)

    def waiting(x):
        total.add_(x.sum().item())
        return [total + torch.rand_like(x).floor()]

    step = Replayed(waiting, CUDA, {"total": total})
    assert [step(torch.ones(1))[0].item() for _ in range(4)] == [1, 2, 3, 4]
    assert "capturing one failed" in step.why_eager
    assert "without CUDA graphs" in "".join(capsys.readouterr())
    other = Replayed(lambda x: [x + 1], CUDA)
    assert [other(torch.ones(1))[0].item() for _ in range(3)] == [2, 2, 2] and other.replays == 1


@pytest.mark.gpu
def test_a_gpu_without_triton_trains_and_predicts(streets, tmp_path):
    def command(*words):
        program = [sys.executable, "-m", "boxwright", *words]
        environment = os.environ | {"BOXWRIGHT_TRITON": "0"}
        done = subprocess.run(program, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    said = command("train", "centerpoint-kitti-small", streets, "--out", tmp_path / "a", *SETTINGS)
    assert torch.cuda.get_device_name() in said and "the kernels run on the host" in said
    command("predict", tmp_path / "a", streets, "--out", tmp_path / "results")
    assert len(list((tmp_path / "results").glob("*.txt"))) == 3


@pytest.mark.gpu
def test_a_full_card_names_the_setting_that_mends_it(run, streets, tmp_path):
    words = "train", "centerpoint-kitti", streets, "--out", tmp_path, "--workers", 0
    words += "--set", "train.epochs=4", "--set", "train.batch_size=6"
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 1.25 * 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        assert "--set train.micro_batch=" in run(*words, status=2)
        run(*words, "--set", "train.micro_batch=1")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (tmp_path / "model.safetensors").exists()
