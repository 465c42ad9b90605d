"""Each kind of GPU that cannot be used, or not in full, on mocks of PyTorch's answers."""

import subprocess
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import SETTINGS, TINY

import boxwright as bw
from boxwright.detectors.centerpoint.objectives import PointObjective
from boxwright.detectors.recipes import load_recipe
from boxwright.detectors.trainer import train
from boxwright.doctor import system
from boxwright.engine import devices
from boxwright.engine.graphs.replay import why_no_graphs
from boxwright.engine.recipe import TrainConfig
from boxwright.ops import dispatch, probe

CUDA = torch.device("cuda", 0)


@pytest.fixture
def card(monkeypatch):
    """A working A100, until a test breaks a part of it."""
    properties = SimpleNamespace(name="A100", major=8, minor=0, total_memory=2**35)
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_arch_list": lambda: ["sm_75", "sm_80"],
        "get_device_name": lambda _: properties.name,
        "get_device_capability": lambda _: (properties.major, properties.minor),
        "get_device_properties": lambda _: properties,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(devices, "_convolves", lambda _: True)
    monkeypatch.setattr(probe, "find_spec", lambda _: True)
    monkeypatch.setattr(probe, "_iou_in_triton", lambda a, b, _: bw.ops.iou_3d(a, b, aligned=True))
    remembered = devices.gpu_problem, devices._default_device, probe._probed
    for function in remembered:
        function.cache_clear()
    yield properties
    for function in remembered:
        function.cache_clear()


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def old_card(patch, card):
    card.name, card.major, card.minor = "GTX 1080", 6, 1
    error = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    patch.setattr(devices, "_convolves", raising(error))


def old_driver(patch, card):
    def absent():
        message = "CUDA initialization: The NVIDIA driver on your system is too old (found 11040)"
        warnings.warn(message, stacklevel=1)
        return False

    patch.setattr(torch.cuda, "is_available", absent)


def cpu_wheel(patch, card):
    patch.setattr(torch.cuda, "is_available", lambda: False)
    patch.setattr(torch.version, "cuda", None)
    patch.setattr(devices.shutil, "which", lambda _: "nvidia-smi")
    patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def broken_cudnn(patch, card):
    patch.setattr(devices, "_convolves", raising(RuntimeError("CUDNN_STATUS_NOT_INITIALIZED")))


def wrong_sums(patch, card):
    patch.setattr(devices, "_convolves", lambda _: False)


def test_a_working_gpu_is_the_default_and_needs_no_note(card, capsys):
    assert devices.pick_device(None).type == "cuda" and not why_no_graphs(CUDA)
    assert devices.describe(CUDA, "auto", False) == "cuda:0 (A100) in bfloat16"
    assert not system.gpu(None).failed and system.kernels(CUDA) == ("Triton", False)
    assert not capsys.readouterr().err
    with pytest.raises(bw.InputError, match="finds 1 GPU, numbered from 0"):
        devices.pick_device("cuda:1")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (old_card, "has code for sm_75, sm_80, and the GTX 1080 is sm_61"),
        (old_driver, "the NVIDIA driver is too old"),
        (cpu_wheel, "built without CUDA"),
        (broken_cudnn, "CUDNN_STATUS_NOT_INITIALIZED"),
        (wrong_sums, "gives wrong results"),
    ],
)
def test_an_unusable_gpu_leaves_the_cpu_as_the_default_and_cannot_be_asked_for(
    fault, cause, card, monkeypatch, run, model_file, streets, tmp_path
):
    fault(monkeypatch, card)
    words = "predict", model_file, streets, "--out", tmp_path / "results"
    said = run(*words)
    assert said.count(cause) == 1 and "Predicting on the CPU" in said
    assert cause in run(*words, "--device", "cuda", status=2)
    assert system.gpu(None).failed and not system.gpu("cpu").failed


@pytest.mark.parametrize(
    ("name", "stand_in", "cause", "is_failure"),
    [
        ("find_spec", lambda _: None, "not installed", False),
        ("_iou_in_triton", raising(RuntimeError("Failed to find C compiler")), "install gcc", True),
        ("_iou_in_triton", raising(subprocess.CalledProcessError(1, "gcc")), "Python.h", True),
        ("_iou_in_triton", raising(RuntimeError("PTXAS error\nmore")), "(PTXAS error)", True),
        ("_iou_in_triton", lambda a, *_: np.zeros(len(a), "f4"), "wrong results", True),
    ],
)
def test_without_triton_the_networks_keep_the_gpu_and_graphs_are_off(
    name, stand_in, cause, is_failure, card, monkeypatch, capsys
):
    monkeypatch.setattr(probe, name, stand_in)
    assert devices.pick_device(None).type == "cuda"
    assert why_no_graphs(CUDA) == why_no_graphs(CUDA) == "the kernels run on the host"
    assert capsys.readouterr().err.count(cause) == 1
    assert system.kernels(CUDA).failed == is_failure


def test_a_card_from_before_triton_or_bfloat16(card, monkeypatch):
    card.major = 6
    monkeypatch.delattr(probe, "_iou_in_triton")
    assert probe.triton_problem(CUDA) == probe.TOO_OLD
    assert devices.describe(CUDA, "auto", False).endswith("has no bfloat16 instructions")
    with pytest.raises(bw.InputError, match="use float32"):
        devices.pick_dtype("bfloat16", CUDA)


def test_triton_can_be_switched_off(card, monkeypatch):
    monkeypatch.setenv("BOXWRIGHT_TRITON", "0")
    assert probe.triton_problem(CUDA) == probe.SWITCHED_OFF


def test_only_cuda_tensors_go_to_triton(card, monkeypatch):
    def on(kind):
        storage = SimpleNamespace(device=torch.device(kind))
        traits = {"is_cpu": False, "is_cuda": kind == "cuda", "device": storage.device}
        return SimpleNamespace(untyped_storage=lambda: storage, **traits)

    monkeypatch.setattr(dispatch, "is_tensor", lambda data: isinstance(data, SimpleNamespace))
    assert dispatch.uses_triton(on("cuda")) and not dispatch.uses_triton(on("mps"))


def test_kernels_on_the_host_train_to_the_same_weights(streets, model_file, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)  # each result must be copied back
    train(load_recipe("centerpoint-kitti-small", TINY), streets, tmp_path, device="cpu")
    assert (tmp_path / "model.safetensors").read_bytes() == model_file.read_bytes()


def test_an_onnx_file_needs_no_triton(card, run, model_file, streets, tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    run("export", model_file, "--out", tmp_path / "a.onnx")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    devices.gpu_problem.cache_clear(), devices._default_device.cache_clear()
    monkeypatch.delattr(probe, "triton_problem")
    said = run("predict", tmp_path / "a.onnx", streets, "--out", tmp_path / "results")
    assert "since only onnxruntime-gpu can use the GPU" in said


def test_running_out_of_memory_names_a_setting_that_continues_the_run(
    run, streets, tmp_path, monkeypatch
):
    whole, calls = PointObjective.__call__, []

    def losses(objective, batch):
        calls.append(len(batch[0]))
        if len(calls) > 3 and len(batch[0]) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return whole(objective, batch)

    monkeypatch.setattr(PointObjective, "__call__", losses)
    monkeypatch.setattr("boxwright.engine.training.loop._interval", lambda *_: -1)
    words = "train", "centerpoint-kitti-small", streets, "--out", tmp_path, *SETTINGS
    words += "--device", "cpu"  # a GPU's checks of its graph would add calls
    assert "Add --set train.micro_batch=1" in run(*words, status=2)
    assert "from step 3" in run(*words, "--set", "train.micro_batch=1")
    assert calls == [2] * 4 + [1] * 6


def test_a_full_dev_shm_names_the_settings_that_mend_it(run, streets, tmp_path, monkeypatch):
    error = RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space left")
    monkeypatch.setattr(torch.Tensor, "share_memory_", raising(error))
    words = "train", "centerpoint-kitti-small", streets, "--out", tmp_path, *SETTINGS
    said = run(*words, "--workers", 1, status=2)
    assert "--shm-size" in said and "--workers 0" in said


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"batch_size": 48, "micro_batch": 6}, [6] * 8),
        ({"batch_size": 5, "micro_batch": 2}, [1, 2, 2]),
        ({"batch_size": 2, "micro_batch": 8, "accumulate": 3}, [2, 2, 2]),
    ],
)
def test_passes_cover_the_batch(settings, sizes):
    config = TrainConfig(**settings)
    assert [rows.stop - rows.start for rows in config.passes(config.process_batch)] == sizes
    assert config.peak_rate(1) == TrainConfig(**settings | {"micro_batch": 0}).peak_rate(1)
