"""One of Boxwright's networks under each runtime that can run it."""

from zlib import crc32

import torch

from benchmarks.files import made
from benchmarks.workloads import Unavailable
from boxwright.detectors.kinds import method_for
from boxwright.engine.inference.detector import RunOptions
from boxwright.engine.inference.runtimes import onnx_network
from boxwright.engine.recipe import Recipe

OURS, ONNX, LAYERS = "Boxwright", "ONNX Runtime", "Boxwright on PyTorch's layers"


def detector_of(model, device, precision="auto", fields=(), flip=False, runtime=OURS):
    """For a model that has no file."""
    method = method_for(Recipe(model=model.config), tuple(fields))
    if runtime != OURS and device.type != "cpu":
        raise Unavailable("it is compared on a CPU")
    if runtime == ONNX:
        model = _exported(method.network(model, torch.float32), precision, device)
    detector = method.detector(model, RunOptions(device, precision, flip))
    if runtime == LAYERS:  # outside a workspace, convolutions and norms are PyTorch's
        detector.run = method.network(model, detector.dtype)
    return detector


def _exported(network, precision, device):
    from boxwright.deploy.graphs import to_onnx

    if precision == "bfloat16":
        raise Unavailable("it has no bfloat16 convolution")

    def write(path):
        names = network.inputs, network.outputs
        graph = to_onnx(network, network.example_inputs(0, 6), *names, False, network.dynamic_axes)
        path.write_bytes(graph.SerializeToString())

    name = f"{crc32(repr(network.model.config).encode())}.onnx"
    return onnx_network(made(name, write).read_bytes(), name, device)[1]
