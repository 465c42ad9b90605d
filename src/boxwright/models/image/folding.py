"""Rewriting a frozen image backbone so that it takes fewer passes over its maps."""

import operator
from typing import Any

from torch import Tensor, fx, nn
from torch.nn import functional

from boxwright.ops import dispatch
from boxwright.ops.conv2d import conv2d
from boxwright.ops.norms import biased_relu_


class ConvRelu(nn.Module):
    """ReLU(conv(x) + skip). On a GPU, PyTorch would take a pass each for the bias, sum and ReLU."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        conv = self.conv
        if not dispatch.uses_triton(x):
            settings: Any = conv.stride, conv.padding, conv.dilation, conv.groups
            return conv2d(x, conv.weight, conv.bias, *settings, skip=skip, relu=True)
        assert conv.bias is not None
        x = functional.conv2d(
            x, conv.weight, None, conv.stride, conv.padding, conv.dilation, conv.groups
        )
        if skip is not None and skip.shape != x.shape:
            x, skip = x + skip, None
        return biased_relu_(x, conv.bias, skip)


def folded(network: nn.Module) -> fx.GraphModule:
    """With each batch norm, and then any sum and ReLU, merged into the convolution before it."""
    from torch.fx.experimental.optimization import fuse

    traced = fuse(network, inplace=True)
    assert isinstance(traced, fx.GraphModule)
    for node in list(traced.graph.nodes):
        if type(_module(traced, node)) is nn.Identity:
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
    for node in list(traced.graph.nodes):
        if type(_module(traced, node)) is nn.ReLU:
            _merge_relu(traced, node)
    traced.recompile()
    return traced


def _merge_relu(traced: fx.GraphModule, relu: fx.Node) -> None:
    chain, skips = [relu, *relu.all_input_nodes], []
    if chain[-1].target is operator.add and len(chain[-1].all_input_nodes) == 2:
        first, *skips = chain[-1].all_input_nodes
        chain.append(first)
    source = chain[-1]
    conv = _module(traced, source)
    if type(conv) is not nn.Conv2d or conv.bias is None or conv.padding_mode != "zeros":
        return
    calls = traced.graph.find_nodes(op="call_module", target=source.target)
    # The convolution moves to the ReLU's place, so nothing may change its input meanwhile.
    readers = (_module(traced, user) for user in source.all_input_nodes[0].users)
    overwritten = any(getattr(reader, "inplace", False) for reader in readers)
    if len(calls) > 1 or overwritten or any(len(node.users) > 1 for node in chain[1:]):
        return
    traced.set_submodule(str(source.target), ConvRelu(conv))
    with traced.graph.inserting_before(relu):
        merged = traced.graph.call_module(str(source.target), (*source.args, *skips))
    relu.replace_all_uses_with(merged)
    for node in chain:
        traced.graph.erase_node(node)


def _module(traced: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    return traced.get_submodule(str(node.target)) if node.op == "call_module" else None
