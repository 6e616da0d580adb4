"""Rewrites a convolutional network so that each layer makes one pass over memory."""

import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_eval


def is_convolutional(network: nn.Module) -> bool:
    """Whether the network has batch norm, which folding and quantisation rely on."""
    return any(type(module) is nn.BatchNorm2d for module in network.modules())


def _module_type(graph: fx.GraphModule, node: fx.Node | None) -> type | None:
    return type(graph.get_submodule(str(node.target))) if node and node.op == "call_module" else None


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _bypass(graph: fx.GraphModule, node: Any) -> None:
    node.replace_all_uses_with(node.args[0])
    graph.graph.erase_node(node)


def _tidied(graph: fx.GraphModule) -> fx.GraphModule:
    graph.delete_all_unused_submodules()
    graph.recompile()
    return graph


def fold_batch_norm(network: nn.Module) -> fx.GraphModule:
    """Return a traced copy, without batch norm after convolutions and without layers that do nothing."""
    graph: Any = fx.symbolic_trace(copy.deepcopy(network))
    for node in list(graph.graph.nodes):
        if _module_type(graph, node) is nn.Identity:
            _bypass(graph, node)
        elif (node.op, node.target) == ("call_method", "view"):  # which fails on channels-last maps
            node.target = "reshape"
    for node in list(graph.graph.nodes):
        norm: Any = _only_user(node)
        if (_module_type(graph, node), _module_type(graph, norm)) == (nn.Conv2d, nn.BatchNorm2d):
            folded = fuse_conv_bn_eval(graph.get_submodule(node.target), graph.get_submodule(norm.target))
            node.target = f"folded_{node.name}"  # a convolution may be used twice, before different norms
            graph.add_submodule(node.target, folded)
            _bypass(graph, norm)
    return _tidied(graph)


def values_of(graph: fx.GraphModule, images: Tensor, summary: Callable[[Tensor], Any]) -> dict[fx.Node, Any]:
    """A summary of each node's tensor, taken before a later node can change it in place."""
    found = {}

    class Recorder(fx.Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            if isinstance(value := super().run_node(node), Tensor):
                found[node] = summary(value)
            return value

    Recorder(graph).run(images)
    return found


class Chain(NamedTuple):
    """A convolution with the residual sum and the ReLU that follow it, where they do."""

    convolution: nn.Conv2d
    nodes: list[fx.Node]
    inputs: list[fx.Node]  # the images, and then any residual
    has_relu: bool


def chains(graph: fx.GraphModule, shapes: dict[fx.Node, Any]) -> Iterator[Chain]:
    """In the graph's order. No node is in two."""
    taken: set[fx.Node] = set()
    for node in graph.graph.nodes:
        if _module_type(graph, node) is not nn.Conv2d:
            continue
        convolution: Any = graph.get_submodule(node.target)
        if convolution.padding_mode != "zeros" or isinstance(convolution.padding, str):
            continue
        nodes, inputs, add = [node], [node.args[0]], _only_user(node)
        if add and add not in taken and add.target is operator.add and len(add.all_input_nodes) == 2:
            (residual,) = set(add.all_input_nodes) - {node}
            if shapes.get(residual) == shapes[node]:
                nodes, inputs = [node, add], [*inputs, residual]
        if has_relu := _module_type(graph, _only_user(nodes[-1])) is nn.ReLU:
            nodes.append(_only_user(nodes[-1]))
        taken.update(nodes)
        yield Chain(convolution, nodes, inputs, has_relu)


def replace_chains(graph: fx.GraphModule, replacements: list[tuple[Chain, nn.Module]]) -> fx.GraphModule:
    """Put a module in each chain's place. It is called with the chain's inputs."""
    calls = []
    for chain, module in replacements:
        graph.add_submodule(name := f"fused_{chain.nodes[0].name}", module)
        with graph.graph.inserting_after(chain.nodes[-1]):
            calls.append(graph.graph.call_module(name, tuple(chain.inputs)))
    for (chain, _), call in zip(replacements, calls, strict=True):
        chain.nodes[-1].replace_all_uses_with(call)
        for node in reversed(chain.nodes):
            graph.graph.erase_node(node)
    return _tidied(graph)
