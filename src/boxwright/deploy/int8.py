"""Calibrated INT8, as pairs of QuantizeLinear and DequantizeLinear, and what it costs."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from torch import Tensor

from boxwright.console import progress
from boxwright.data import Dataset
from boxwright.data.dataset import with_sensors
from boxwright.deploy.graphs import tidied
from boxwright.detectors.model_file import detector_for
from boxwright.engine.header import Header
from boxwright.engine.inference.network import Exported
from boxwright.engine.inference.runtimes import onnx_network
from boxwright.geometry import Array, Boxes
from boxwright.layouts import open_dataset, score

_CALIBRATION_FRAMES, _SCORED_FRAMES = 64, 1000
_PRODUCTS = "Conv", "ConvTranspose", "Gemm"
_JOINS, _MOVES = ("Relu", "Concat", "Add"), ("MaxPool", "Reshape", "Resize", "Transpose")


def quantised(
    exact: onnx.ModelProto, header: Header, samples: Dataset, for_gpu: bool
) -> onnx.ModelProto:
    """Hidden layers on maps become INT8. Those that give a heat map or a box, that steer a
    deformable convolution, or that work on points or queries stay float.

    TensorRT gets symmetric int8 on each
    layer's inputs. ONNX Runtime gets uint8 on inputs and outputs, which its integer kernels need.
    """
    exact = onnx.shape_inference.infer_shapes(exact)
    chosen = _layers(exact.graph, for_gpu)
    kinds = quantization.QuantType
    options: dict[str, Any] = {}
    if for_gpu:
        options |= dict.fromkeys(
            ("ActivationSymmetric", "AddQDQPairToWeight", "DedicatedQDQPair"), True
        )
        options |= {
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": list(_PRODUCTS),
        }
    feeds = _feeds(exact, header, samples)
    logging.disable(logging.WARNING)  # its advice to optimise a graph that has been optimised
    try:
        with TemporaryDirectory() as folder:
            path = Path(folder) / "graph.onnx"
            onnx.save(exact, path)
            quantization.quantize_static(
                path,
                path,
                SimpleNamespace(get_next=partial(next, feeds, None)),
                op_types_to_quantize=sorted({node.op_type for node in chosen}),
                nodes_to_quantize=[node.name for node in chosen],
                per_channel=True,
                activation_type=kinds.QInt8 if for_gpu else kinds.QUInt8,
                weight_type=kinds.QInt8,
                extra_options=options,
            )
            return tidied(onnx.load(path))
    finally:
        logging.disable(logging.NOTSET)


def _layers(graph: onnx.GraphProto, for_gpu: bool) -> list[onnx.NodeProto]:
    users: dict[str, list[onnx.NodeProto]] = {}
    for node in graph.node:
        for name in node.input:
            users.setdefault(name, []).append(node)

    def hidden(node: onnx.NodeProto) -> bool:
        """Whether only activations, norms and further convolutions follow it."""
        return any(
            after.op_type in ("Relu", "InstanceNormalization", *_PRODUCTS)
            or (after.op_type in _JOINS + _MOVES and hidden(after))
            for after in users.get(node.output[0], ())
        )

    chosen = []
    quantised_values = set[str]()
    for node in graph.node:
        data = node.input if node.op_type in _JOINS else node.input[:1]
        joins = node.op_type in _JOINS + _MOVES and not for_gpu and set(data) <= quantised_values
        if joins or (node.op_type in _PRODUCTS and hidden(node)):
            chosen.append(node)
            quantised_values.update(node.output)
    return chosen


def _feeds(graph: onnx.ModelProto, header: Header, samples: Dataset) -> Iterator[dict[str, Array]]:
    """The graph's inputs as it works through pairs of frames from all over the dataset."""
    _, network = onnx_network(graph.SerializeToString(), "the graph", torch.device("cpu"))
    firsts = np.linspace(0, max(len(samples) - 2, 0), _CALIBRATION_FRAMES // 2).astype(int)
    samples = samples.subset(np.unique([firsts, (firsts + 1).clip(max=len(samples) - 1)]))
    names = [given.name for given in graph.graph.input]
    calls = []
    for _ in _detections(
        header, samples, network, lambda inputs, _: calls.append(inputs), "Calibrating"
    ):
        yield dict(zip(names, (tensor.numpy() for tensor in calls.pop()), strict=True))


def _detections(
    header: Header,
    dataset: Dataset,
    network: Exported,
    record: Callable[[Sequence[Tensor], float], None],
    title: str,
) -> Iterator[Boxes]:
    """`record` gets each call's inputs and seconds."""

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        start = time.perf_counter()
        outputs = network.run(*inputs)
        record(inputs, time.perf_counter() - start)
        return outputs

    detector = detector_for(network._replace(run=run), header, "cpu")
    return iter(progress(detector.detect_all(dataset), title, len(dataset)))


def compared(header: Header, data: Path, networks: Sequence[Exported], sizes: Sequence[int]) -> str:
    """A table of the float graph's size, speed and scores, and the quantised one's."""
    dataset = with_sensors(open_dataset(data).trainable(), header.recipe.sensors)
    dataset = dataset.subset(range(min(len(dataset), _SCORED_FRAMES)))

    def figures(network: Exported, size: int) -> dict[str, float]:
        seconds: list[float] = []
        found = _detections(header, dataset, network, lambda _, s: seconds.append(s), "Scoring")
        scores = score(dataset, found).headline()
        return {"Size, MB": size / 1e6, "Median ms": 1000 * median(seconds), **scores}

    before, after = map(figures, networks, sizes)
    rows = (f"{k:24}{v:10.3f}{after[k]:10.3f}{after[k] - v:+10.3f}" for k, v in before.items())
    title = f"{len(dataset)} frames of {dataset.split}"
    return "\n".join([f"{title:24}{'float32':>10}{'int8':>10}{'change':>10}", *rows])
