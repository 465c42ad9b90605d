"""Exported models, run by ONNX Runtime or TensorRT."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from boxwright.engine.devices import device_name, pick_device
from boxwright.engine.inference.network import Exported
from boxwright.errors import InputError, optional, require

ENGINE_SUFFIXES = ".engine", ".plan"
MAX_ENGINE_POINTS = 2**20


def onnx_network(graph: bytes, name: object, device: torch.device) -> tuple[str, Exported]:
    """The graph's Boxwright header, which may be empty, and the graph ready to run."""
    runtime = optional("onnxruntime", "export")
    options = runtime.SessionOptions()
    providers = ["CPUExecutionProvider"]
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    if device.type == "cuda" and "CUDAExecutionProvider" in runtime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))  # type: ignore[arg-type]
    try:
        session = runtime.InferenceSession(graph, options, providers)
    except Exception as error:  # each of its errors derives from Exception alone
        raise InputError(f"{name}: not an ONNX model, or cut off ({error!s:.200})") from None
    shapes = {given.name: given.shape for given in session.get_inputs()}

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        feed = dict(zip(shapes, (tensor.numpy() for tensor in inputs), strict=True))
        return [torch.from_numpy(values) for values in session.run(None, feed)]

    header = session.get_modelmeta().custom_metadata_map.get("boxwright", "")
    where = device_name(device)
    if device.type == "cuda" and "CUDAExecutionProvider" not in session.get_providers():
        where = f"{device_name(torch.device('cpu'))}, since only onnxruntime-gpu can use the GPU"
    cameras = shapes.get("images", (0, 0))[1]
    outputs = tuple(output.name for output in session.get_outputs())
    where += ", by ONNX Runtime in the file's precision"
    return header, Exported(run, where, outputs, cameras)


def tensorrt() -> Any:
    """The package, if it can be used here."""
    gpu = torch.cuda.is_available()
    try:
        package = import_module("tensorrt")
    except ImportError as error:
        also = "" if gpu else ". There is no NVIDIA GPU either"
        raise InputError(f"TensorRT is missing ({error}); pip install tensorrt{also}") from None
    require(gpu, "TensorRT needs an NVIDIA GPU, and PyTorch finds none")
    return package


def engine_header(engine: Path) -> Path:
    """An engine has no place for metadata, so its header is a file beside it."""
    return engine.with_name(f"{engine.name}.json")


def engine_network(plan: bytes, name: object, device: torch.device) -> Exported:
    trt = tensorrt()
    require(device.type == "cuda", f"{name}: a TensorRT engine runs only on a GPU")
    device = pick_device(device)
    with torch.cuda.device(device):
        logger = trt.Logger(trt.Logger.ERROR)
        trt.init_libnvinfer_plugins(logger, "")
        runtime = trt.Runtime(logger)
        engine = runtime.deserialize_cuda_engine(plan)
        require(engine, f"{name}: not an engine for this GPU and TensorRT version; export it again")
        context = engine.create_execution_context()
    names = [engine.get_tensor_name(k) for k in range(engine.num_io_tensors)]
    taken = [n for n in names if engine.get_tensor_mode(n) == trt.TensorIOMode.INPUT]
    kinds = {
        **{trt.float32: torch.float32, trt.float16: torch.float16, trt.bool: torch.bool},
        **{trt.int32: torch.int32, trt.int64: torch.int64, trt.uint8: torch.uint8},
    }

    def run(*inputs: Tensor, _alive: object = (logger, runtime)) -> Sequence[Tensor]:
        tensors = {n: t.to(device).contiguous() for n, t in zip(taken, inputs, strict=True)}
        for n, tensor in tensors.items():
            limit = f"; an engine takes up to {MAX_ENGINE_POINTS:,}" if n == "points" else ""
            require(
                context.set_input_shape(n, tuple(tensor.shape)),
                f"{name}: cannot take {n} of shape {tuple(tensor.shape)}{limit}",
            )
        for n in (n for n in names if n not in taken):
            shape = tuple(context.get_tensor_shape(n))
            kind = kinds[engine.get_tensor_dtype(n)]
            tensors[n] = torch.empty(shape, dtype=kind, device=device)
        for n, tensor in tensors.items():
            context.set_tensor_address(n, tensor.data_ptr())
        with torch.cuda.device(device):
            done = context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
        require(done, f"{name}: TensorRT could not run it")
        return [tensor.cpu() for tensor in list(tensors.values())[len(taken) :]]

    cameras = engine.get_tensor_shape("images")[1] if "images" in taken else 0
    where = f"{device_name(device)}, by TensorRT in the engine's precision"
    return Exported(run, where, tuple(n for n in names if n not in taken), cameras)
