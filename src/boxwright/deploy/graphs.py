"""From a module to a graph of standard ONNX operators."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx.inliner
import onnx.parser
import onnxscript.optimizer
import torch
from torch import Tensor, nn

from boxwright.ops.portable import SURVIVORS, exporting

OPSET = 18  # from 20 on, TensorRT reads GridSample's bilinear as nearest
_IR_VERSION = 8  # the oldest that has this opset, for older runtimes

# Keep a box unless a kept one marks it, until nothing changes. Each round settles one more box at
# the least, and the rounds needed are the longest chain of suppressions.
_SURVIVORS = f"""
<domain: "{SURVIVORS[0]}", opset_import: ["": {OPSET}]>
{SURVIVORS[1]} (marks, valid) => (kept) {{
    most = Constant <value = int64 {{4096}}> ()
    start = Constant <value = bool {{1}}> ()
    kept = Loop (most, start, valid) <body = settle (int64 round, bool going, float[a, b, c] before)
        => (bool changed, float[a, b, c] after) {{
        marked = MatMul (before, marks)
        left = Sub (valid, marked)
        after = Relu (left)
        change = Sub (after, before)
        total = ReduceL1 <keepdims = 0> (change)
        none = Constant <value = float {{0.5}}> ()
        changed = Greater (total, none)
    }}>
}}
"""


def to_onnx(
    module: nn.Module,
    example: Sequence[Tensor],
    inputs: Sequence[str],
    outputs: Sequence[str],
    fixed_shapes: bool,
    dynamic_axes: Mapping[str, int] = {},
) -> onnx.ModelProto:
    """The inputs in `dynamic_axes` may have any length there. All other sides are the example's."""
    shapes = torch.export.ShapesCollection()
    for name, axis in dynamic_axes.items():
        shapes[example[inputs.index(name)]] = {axis: torch.export.Dim.DYNAMIC}
    for library in "torch.onnx", "onnxscript":
        logging.getLogger(library).setLevel(logging.ERROR)
    with exporting(fixed_shapes), warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.export.export(module.eval(), tuple(example), dynamic_shapes=shapes)
        exported = torch.onnx.export(
            program,
            input_names=inputs,
            output_names=outputs,
            opset_version=OPSET,
            verbose=False,
            optimize=False,
        )
    assert exported is not None
    # Weights of any size are folded, so that they can be quantised, but none may grow by it.
    onnxscript.optimizer.optimize(exported.model, input_size_limit=2**30, output_size_limit=2**10)
    model = exported.model_proto
    model.functions.append(onnx.parser.parse_function(_SURVIVORS))
    model = onnx.inliner.inline_local_functions(model)
    for name, axis in dynamic_axes.items():
        model.graph.input[inputs.index(name)].type.tensor_type.shape.dim[axis].dim_param = name
    for node in model.graph.node:
        if node.op_type == "ScatterND":  # TensorRT 10.1 refuses the attribute even as "none"
            kept = [a for a in node.attribute if (a.name, a.s) != ("reduction", b"none")]
            node.ClearField("attribute")
            node.attribute.extend(kept)
    return tidied(model)


def tidied(model: onnx.ModelProto) -> onnx.ModelProto:
    """Without the exporter's notes, which hold source paths, and its long names."""
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    graph.ClearField("value_info")
    _shorten_names(graph, {value.name: value.name for value in (*graph.input, *graph.output)})
    model.ClearField("opset_import")
    model.opset_import.add(domain="", version=OPSET)
    model.ir_version, model.producer_name = _IR_VERSION, "boxwright"
    return model


def _shorten_names(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    def short(name: str) -> str:
        return name and names.setdefault(name, f"_{len(names):x}")

    for value in *graph.input, *graph.initializer, *graph.output:
        value.name = short(value.name)
    for node in graph.node:
        node.input[:], node.output[:] = [*map(short, node.input)], [*map(short, node.output)]
        node.name = f"n{node.output[0]}"
        for attribute in node.attribute:
            _shorten_names(attribute.g, names)
