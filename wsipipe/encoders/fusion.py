"""Rewrites a convolutional network so that each layer makes one pass over memory."""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.optimization import fuse


def is_convolutional(network: nn.Module) -> bool:
    """Whether the network has batch norm, which folding and quantisation rely on."""
    return any(type(module) is nn.BatchNorm2d for module in network.modules())


def _module_type(graph: fx.GraphModule, node: fx.Node | None) -> type | None:
    return type(graph.get_submodule(str(node.target))) if node and node.op == "call_module" else None


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def fold_batch_norm(network: nn.Module) -> fx.GraphModule:
    """Return a traced copy, without batch norm after convolutions and without layers that do nothing."""
    graph: Any = fuse(network)
    for node in list(graph.graph.nodes):
        if _module_type(graph, node) is nn.Identity:
            node.replace_all_uses_with(node.args[0])
            graph.graph.erase_node(node)
    graph.recompile()
    return graph


class FusedConvolution(nn.Module):
    """Convolution, residual sum and ReLU as one oneDNN call, on weights packed once."""

    def __init__(self, convolution: nn.Conv2d, input_shape: list[int], dtype: torch.dtype, relu: bool) -> None:
        super().__init__()
        self.geometry = (convolution.padding, convolution.stride, convolution.dilation, convolution.groups)
        weight = convolution.weight.to(dtype, memory_format=torch.channels_last)
        self.packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *self.geometry, input_shape)
        self.bias = None if convolution.bias is None else convolution.bias.detach().to(dtype)
        self.dtype, self.activation = dtype, "relu" if relu else "none"

    def forward(self, images: Tensor, residual: Tensor | None = None) -> Tensor:
        """Convolve images [B, C, H, W], add `residual` if it is given, and activate."""
        convolve, images = torch.ops.mkldnn._convolution_pointwise, images.to(self.dtype)
        if residual is None:
            return convolve.default(images, self.packed, self.bias, *self.geometry, self.activation, [], "")
        operands = (images, residual.to(self.dtype), self.packed, self.bias)
        return convolve.binary(*operands, *self.geometry, "add", None, self.activation, [], "")


def fuse_for_cpu(graph: fx.GraphModule, example: Tensor, dtype: torch.dtype) -> fx.GraphModule:
    """Replace the convolutions of a folded graph, in place. `example` has the shape of every later batch."""
    shapes = _shapes(graph, example)
    for node in list(graph.graph.nodes):
        if _module_type(graph, node) is not nn.Conv2d:
            continue
        convolution: Any = graph.get_submodule(node.target)
        if convolution.padding_mode != "zeros" or isinstance(convolution.padding, str):
            continue
        chain, inputs = [node], [node.args[0]]
        add = _only_user(node)
        if add and add.target is operator.add and len(add.all_input_nodes) == 2:
            (residual,) = set(add.all_input_nodes) - {node}
            if shapes.get(residual) == shapes[node]:
                chain, inputs = [node, add], [*inputs, residual]
        relu = _module_type(graph, _only_user(chain[-1])) is nn.ReLU
        if relu:
            chain.append(_only_user(chain[-1]))
        name = f"fused_{node.name}"
        graph.add_submodule(name, FusedConvolution(convolution, shapes[inputs[0]], dtype, relu))
        with graph.graph.inserting_after(chain[-1]):
            fused = graph.graph.call_module(name, tuple(inputs))
        shapes[fused] = shapes[chain[-1]]
        chain[-1].replace_all_uses_with(fused)
        for replaced in reversed(chain):
            graph.graph.erase_node(replaced)
    graph.delete_all_unused_submodules()
    graph.recompile()
    return graph


def _shapes(graph: fx.GraphModule, example: Tensor) -> dict[fx.Node, list[int]]:
    interpreter = fx.Interpreter(graph, garbage_collect_values=False)
    interpreter.run(example[:1])
    values = interpreter.env.items()
    return {node: [len(example), *value.shape[1:]] for node, value in values if isinstance(value, Tensor)}
