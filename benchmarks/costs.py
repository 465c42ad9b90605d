"""What an operator or a kernel would cost on an H100. docs/gpu.md lists the assumptions."""

import math
from typing import NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

BANDWIDTH, TRANSPOSING, ATOMICS = 2.5e12, 0.8e12, 0.6e12  # bytes a second
HALF, TF32, FLOAT, ATTENTION, GATHERED = 400e12, 150e12, 25e12, 150e12, 120e12  # FLOPS
INSTRUCTIONS = 25e12  # a second, over all lanes
LAUNCH, WAIT = 2e-6, 10e-6  # seconds: between two kernels, and for the host to hear of the last
EAGER_OPERATOR, EAGER_KERNEL = 6e-6, 20e-6  # seconds of the host's, outside a graph

_IOU_INSTRUCTIONS = 400  # for a pair
_SWEEP_STEP, _ASSIGN_STEP = 0.6e-6, 0.8e-6  # seconds: a read from memory, then reductions
_SURVIVORS = 60  # of the benchmarks' 50 clusters
_SAMPLES_SEEN = 1.1  # cameras that see a point

# An operator's launches, and the times that it reads its first input beyond the first.
_COMPOUND = {
    "native_batch_norm": (3, 1),
    "native_batch_norm_backward": (2, 2),
    "native_layer_norm_backward": (2, 2),
    "native_group_norm": (3, 1),
    "native_group_norm_backward": (5, 2),
    "_scaled_dot_product_efficient_attention_backward": (3, 0),
    "topk": (2, 3),
    "sort": (3, 3),
    "cumsum": (2, 0),
    "nonzero": (3, 1),
}
_FILLS = "zeros", "ones", "full", "new_", "zero_", "fill_"


class Cost(NamedTuple):
    name: str
    launches: int
    bytes: float
    seconds: float  # on the GPU


def size(tensor):
    sides = (side for side, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sides) * tensor.element_size()


def channels_last(tensor):
    return tensor.ndim == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous()


def of_operator(operator, arguments, options, result, inputs, outputs):
    name, written = operator.overloadpacket.__name__, sum(map(size, outputs))
    launches, rereads = _COMPOUND.get(name, (1, 0))
    moved = written + sum(map(size, inputs)) + (rereads * size(inputs[0]) if rereads else 0)
    if name in ("index", "index_select", "gather"):
        moved = 2 * written
    elif name in ("index_add_", "index_copy_", "scatter_add_"):
        moved = 3 * size(inputs[-1])
    elif name == "copy_":
        moved -= written
    elif name.startswith(_FILLS):
        moved = written
    if name == "convolution" and arguments[2] is not None:  # cuDNN's, and then the bias
        launches, moved = 2, moved + 2 * written
    if name == "convolution_backward":
        launches = sum(arguments[10])
    if name == "topk" and inputs[0].shape[-1] > 4096:  # long rows are selected in several rounds
        launches = 12

    seconds = moved / BANDWIDTH
    if name in ("clone", "copy_", "_to_copy") and inputs[-1].ndim == 4:
        turned = channels_last(inputs[-1]) != channels_last(outputs[0])
        seconds = moved / TRANSPOSING if turned else seconds
    if formula := flop_registry.get(operator.overloadpacket):
        flops = formula(*arguments, **options, out_val=result)
        flops /= arguments[9] if name == "convolution_backward" else 1  # it ignores the groups
        wide = TF32 if "convolution" in name else FLOAT
        rate = ATTENTION if "attention" in name else HALF if inputs[0].element_size() == 2 else wide
        seconds = max(seconds, flops / rate)
    return Cost(name, launches, moved, seconds + launches * LAUNCH)


def of_kernel(name, given, filled):
    """`given` are its arguments by name. Padded rows count as real ones.

    `filled` is the share of a neighbour table that has entries, by the table's rows. One that it
    lacks counts as full.
    """
    moved = sum(size(value) for value in given.values() if isinstance(value, torch.Tensor))
    seconds = 0
    if "pairs" in given:
        share = filled.get(len(given["upstream"]) if "upstream" in given else given["rows"], 1)
        moved -= (1 - share) * size(given["pairs"])
    if name == "_correlate":
        pairs = share * given["pairs"].numel() / 2
        seconds = 2 * pairs * max(16, given["C"]) * given["K"] / GATHERED
    elif name == "_convolve":
        seconds = 2 * given["rows"] * given["TAPS"] * max(16, given["C"]) * given["K"] / GATHERED
    elif name == "_dense":
        seconds = 2 * given["rows"] * given["C"] * given["K"] / FLOAT  # too few rows to fill it
    elif name == "_unsample":
        seconds = moved / BANDWIDTH + given["upstream"].numel() * 4 / ATOMICS
    elif name in ("_gather", "_spread"):  # four corners at each level, of each point that is seen
        reads = given["uv"][..., 0, 0].numel() * _SAMPLES_SEEN * given["LEVELS"] * 4
        values = reads * given["values"].shape[3]
        moved += values * given["values"].element_size() / 2 - size(given["values"])  # half in L2
        seconds = moved / BANDWIDTH + (values / ATOMICS if name == "_spread" else 0)
    elif name == "_iou_pairwise":
        seconds = given["n"] * given["m"] * _IOU_INSTRUCTIONS / INSTRUCTIONS
    elif name == "_mark":
        seconds = len(given["boxes"]) * given["n"] ** 2 / 2 * _IOU_INSTRUCTIONS / INSTRUCTIONS
    elif name == "_sweep":
        seconds = min(given["keep"], given["n"] if given["keep"] < given["n"] else _SURVIVORS)
        seconds *= _SWEEP_STEP
    elif name == "_assign":  # each label's row is read twice, and half of them displace another
        seconds = 2.5 * given["labels"] * _ASSIGN_STEP
    return Cost(name, 1, moved, max(seconds, moved / BANDWIDTH) + LAUNCH)
