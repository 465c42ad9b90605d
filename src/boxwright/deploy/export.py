"""A model file to ONNX or a TensorRT engine. Nothing is written unless it passes its trial."""

from pathlib import Path
from typing import Literal

import msgspec
import onnx
import torch

from boxwright.console import note
from boxwright.deploy.graphs import to_onnx
from boxwright.deploy.int8 import compared, quantised
from boxwright.deploy.tensorrt import build_engine, require_parsable
from boxwright.deploy.trials import require_same, trials
from boxwright.detectors.kinds import method_for
from boxwright.detectors.model_file import model_path, read_model
from boxwright.engine.devices import describe
from boxwright.engine.graphs.graph import Step
from boxwright.engine.header import FORMAT
from boxwright.engine.inference.network import Exported, Network
from boxwright.engine.inference.runtimes import (
    engine_header,
    engine_network,
    onnx_network,
    tensorrt,
)
from boxwright.engine.training.splits import training_split
from boxwright.errors import InputError, require
from boxwright.files import replacing

_CPU = torch.device("cpu")


def export(
    source: Path,
    out: Path,
    target: Literal["onnx", "tensorrt"] = "onnx",
    int8: Path | None = None,
    cameras: int = 6,
) -> str:
    """Returns a report. For TensorRT, an `out` that ends in .onnx gets the engine's graph."""
    header, model, _ = read_model(model_path(source))
    header = msgspec.structs.replace(header, format=FORMAT)
    method = method_for(header.recipe, header.point_fields)
    reference = method.network(model, torch.float32)
    require(not reference.why_not_exported, f"{source}: {reference.why_not_exported}")
    builds = out.suffix != ".onnx"
    if builds:
        _require_tensorrt("An --out that ends in .onnx gets the checked graph, to build elsewhere.")
    samples = training_split(int8, header.recipe) if int8 else None

    for_gpu = target == "tensorrt"
    note(f"Checking the export against PyTorch on {describe(_CPU, 'float32', chosen=True)}.")
    graph = exact = _traced(reference, cameras, for_gpu)
    _try(reference, cameras, _runnable(exact).run, loose=False)
    if samples:
        graph = quantised(exact, header, samples, for_gpu)
    elif for_gpu:
        graph = _traced(method.network(model, torch.float16), cameras, for_gpu)
    if for_gpu:
        require_parsable(graph)
    onnx.helper.set_model_props(graph, {"boxwright": msgspec.json.encode(header).decode()})
    content = build_engine(graph) if builds else graph.SerializeToString()
    network = engine_network(content, out, torch.device("cuda")) if builds else _runnable(graph)
    if for_gpu and not samples:
        _try(reference, cameras, network.run, loose=True)

    report = f"Wrote {out}, {len(content) / 1e6:.2f} MB"
    if int8:
        sizes = exact.ByteSize(), len(content)
        report += f"\n{compared(header, int8, (_runnable(exact), network), sizes)}"
    with replacing(out) as scratch:
        scratch.write_bytes(content)
    if builds:
        engine_header(out).write_bytes(msgspec.json.encode(header))
    elif for_gpu:
        note("No engine was built. For one, give an --out that ends in .engine, or use trtexec.")
    return report


def _require_tensorrt(hint: str) -> None:
    try:
        tensorrt()
    except InputError as error:
        raise InputError(f"{error}. {hint}") from None


def _traced(network: Network, cameras: int, fixed_shapes: bool) -> onnx.ModelProto:
    note(f"Tracing the network in {str(network.dtype).removeprefix('torch.')}.")
    example = network.example_inputs(0, cameras)
    names = network.inputs, network.outputs
    return to_onnx(network, example, *names, fixed_shapes, network.dynamic_axes)


def _runnable(graph: onnx.ModelProto) -> Exported:
    return onnx_network(graph.SerializeToString(), "the exported graph", _CPU)[1]


@torch.no_grad()
def _try(reference: Network, cameras: int, run: Step, loose: bool) -> None:
    for inputs, expected in trials(reference, cameras):
        require_same(expected, run(*inputs), reference, loose)
