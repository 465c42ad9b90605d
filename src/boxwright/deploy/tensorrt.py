"""TensorRT: the limits of its ONNX parser, and building an engine."""

from collections.abc import Iterator

import onnx
from onnx import TensorProto, numpy_helper

from boxwright.engine.inference.runtimes import MAX_ENGINE_POINTS, tensorrt
from boxwright.errors import require

_MAX_TOP = 3839
# Those of TensorRT 10.1's operators that these networks and timm's backbones can lead to.
_PARSED = frozenset(
    """Abs Add And ArgMax ArgMin Atan AveragePool BatchNormalization Cast CastLike Ceil Clip Concat
    Constant ConstantOfShape Conv ConvTranspose Cos CumSum DepthToSpace DequantizeLinear Div Einsum
    Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements GatherND Gemm GlobalAveragePool
    GlobalMaxPool Greater GreaterOrEqual GridSample HardSigmoid HardSwish Identity
    InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax
    Loop MatMul Max MaxPool Min Mish Mod Mul Neg Not Or Pad Pow PRelu QuantizeLinear Range
    Reciprocal ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    Relu Reshape Resize Round ScatterElements ScatterND Shape Sigmoid Sign Sin Slice Softmax
    Softplus SpaceToDepth Split Sqrt Squeeze Sub Sum Tanh Tile TopK Transpose Unsqueeze Where
    Xor""".split()  # noqa: SIM905
)


def require_parsable(model: onnx.ModelProto) -> None:
    faults = sorted(set(_faults(model)))
    require(not faults, f"TensorRT cannot take this graph: {'; '.join(faults)}")


def _faults(model: onnx.ModelProto) -> Iterator[str]:
    if not 9 <= model.opset_import[0].version <= 19:
        yield f"it has opset {model.opset_import[0].version}"
    graph = onnx.shape_inference.infer_shapes(model).graph
    values = {v.name: v.type.tensor_type for v in (*graph.input, *graph.value_info, *graph.output)}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    kinds = {n: v.elem_type for n, v in values.items()} | {
        n: t.data_type for n, t in stored.items()
    }
    if TensorProto.DOUBLE in kinds.values():
        yield "it has float64 values"
    inner = (n for node in graph.node for attribute in node.attribute for n in attribute.g.node)
    for node in *graph.node, *inner:
        name = node.op_type
        options = {a.name: a for a in node.attribute}
        if name not in _PARSED or node.domain:
            yield f"it has no operator {name}"
        elif name != "Cast" and any(kinds.get(n) == TensorProto.UINT8 for n in node.input):
            yield f"{name} takes uint8"
        elif name == "ScatterND" and "reduction" in options:
            yield "ScatterND has a reduction"
        elif name == "GridSample" and len(values[node.input[0]].shape.dim) != 4:
            yield "GridSample is not 4D"
        elif name == "TopK" and numpy_helper.to_array(stored[node.input[1]]).item() > _MAX_TOP:
            yield f"TopK takes over {_MAX_TOP:,} values; lower the recipe's model.decode counts"
        elif name in ("QuantizeLinear", "DequantizeLinear"):
            zero = stored[node.input[2]]
            if zero.data_type != TensorProto.INT8 or numpy_helper.to_array(zero).any():
                yield f"{name} is not symmetric int8"
            if zero.dims and "axis" not in options:
                yield f"{name} has no axis"


def build_engine(model: onnx.ModelProto) -> bytes:
    """Each layer keeps the type that the graph gives it, so positions never pass through FP16."""
    trt = tensorrt()
    logger = trt.Logger(trt.Logger.WARNING)
    trt.init_libnvinfer_plugins(logger, "")
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    parsed = parser.parse(model.SerializeToString())
    errors = "; ".join(str(parser.get_error(k)) for k in range(parser.num_errors))
    require(parsed, f"TensorRT {trt.__version__} could not parse the graph: {errors}")
    config = builder.create_builder_config()
    inputs = map(network.get_input, range(network.num_inputs))
    if dynamic := [given for given in inputs if -1 in tuple(given.shape)]:
        profile = builder.create_optimization_profile()
        for given in dynamic:
            counts = 1, 2**17, MAX_ENGINE_POINTS
            shapes = ([count if side < 0 else side for side in given.shape] for count in counts)
            profile.set_shape(given.name, *shapes)
        config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    require(plan is not None, f"TensorRT {trt.__version__} could not build the engine; see its log")
    return bytes(plan)
