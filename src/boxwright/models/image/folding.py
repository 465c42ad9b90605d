"""Rewriting an image backbone so that it takes fewer passes over its maps."""

import operator
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from torch import Tensor, fx, nn
from torch.nn import functional

from boxwright.models.norms import GroupNorm, normed
from boxwright.ops import dispatch
from boxwright.ops.norms import biased_relu_

_FUSED: WeakKeyDictionary[nn.Module, fx.GraphModule] = WeakKeyDictionary()


class ConvRelu(nn.Module):
    """ReLU(conv(x) + skip). On a GPU, PyTorch would take a pass each for the bias, sum and ReLU."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        conv = self.conv
        if not dispatch.uses_triton(x):
            return (conv(x) if skip is None else conv(x) + skip).relu_()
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
    for chain, skips in _chains(traced):
        _merge_into_convolution(traced, chain, skips)
    traced.recompile()
    return traced


def with_fused_norms(network: nn.Module) -> fx.GraphModule:
    """The same layers, with each norm and any sum and ReLU after it as one call of `normed`."""
    if network not in _FUSED:
        traced = fx.GraphModule(network, _BlockTracer().trace(network))
        for chain, skips in _chains(traced):
            if _is_norm(traced, chain[-1]):
                _call_normed(traced.graph, chain, *skips, relu=True)
        for node in list(traced.graph.nodes):
            if _is_norm(traced, node):
                _call_normed(traced.graph, [node], relu=False)
        traced.recompile()
        _FUSED[network] = traced
    return _FUSED[network]


class _BlockTracer(fx.Tracer):
    """Traces how layers are wired and not their insides, which may depend on training."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        is_layer = type(module) is GroupNorm or type(module).__module__.startswith("timm.layers")
        return is_layer or super().is_leaf_module(module, name)


def _chains(traced: fx.GraphModule) -> Iterator[tuple[list[fx.Node], list[fx.Node]]]:
    """Each ReLU with any sum and then the node that feed only it; and the sum's other term.

    Identities are taken out first.
    """
    for node in list(traced.graph.nodes):
        if type(_module(traced, node)) is nn.Identity:
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
    for relu in list(traced.graph.nodes):
        if type(_module(traced, relu)) is not nn.ReLU:
            continue
        chain, skips = [relu, *relu.all_input_nodes], []
        if chain[-1].target is operator.add and len(chain[-1].all_input_nodes) == 2:
            first, *skips = chain[-1].all_input_nodes
            chain.append(first)
        # The last node moves to the ReLU's place, so nothing may change its input meanwhile.
        readers = [user for source in chain[-1].all_input_nodes for user in source.users]
        overwritten = any(getattr(_module(traced, user), "inplace", False) for user in readers)
        if not overwritten and all(len(node.users) == 1 for node in chain[1:]):
            yield chain, skips


def _merge_into_convolution(
    traced: fx.GraphModule, chain: list[fx.Node], skips: list[fx.Node]
) -> None:
    source = chain[-1]
    conv = _module(traced, source)
    if type(conv) is not nn.Conv2d or conv.bias is None or conv.padding_mode != "zeros":
        return
    if len(traced.graph.find_nodes(op="call_module", target=source.target)) > 1:
        return
    traced.set_submodule(str(source.target), ConvRelu(conv))
    with traced.graph.inserting_before(chain[0]):
        _replace(chain, traced.graph.call_module(str(source.target), (*source.args, *skips)))


def _call_normed(graph: fx.Graph, chain: list[fx.Node], *skips: fx.Node, relu: bool) -> None:
    with graph.inserting_before(chain[0]):
        norm = graph.get_attr(str(chain[-1].target))
        _replace(
            chain, graph.call_function(normed, (norm, *chain[-1].args, *skips), {"relu": relu})
        )


def _replace(chain: list[fx.Node], merged: fx.Node) -> None:
    chain[0].replace_all_uses_with(merged)
    for node in chain:
        merged.graph.erase_node(node)


def _is_norm(traced: fx.GraphModule, node: fx.Node) -> bool:
    return type(_module(traced, node)) in (nn.BatchNorm2d, GroupNorm)


def _module(traced: fx.GraphModule, node: fx.Node) -> nn.Module | None:
    return traced.get_submodule(str(node.target)) if node.op == "call_module" else None
