"""These changes to a graph make Inductor's code for a CPU faster. They see the graph once no operation is in place."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from voltrl.graphs import private, processor

aten = torch.ops.aten
_LARGE_SIDE = 96  # for a smaller product, oneDNN's cost per call outweighs its rate


def rewrite(graph: Graph) -> None:
    draw_exponentials_from_uniforms(graph)
    compute_scalars_once(graph)
    if processor.prefers_onednn():
        multiply_with_onednn(graph)


def draw_exponentials_from_uniforms(graph: Graph) -> None:
    """A library has no direct call for `exponential`. torch draws it as −log(1 − u) in float64, so the numbers stay."""
    for node in _calls(graph, aten.exponential.default):
        value = node.meta["val"]
        if node.args[1:] in ((), (1.0,)) and not node.kwargs and value.is_contiguous():
            draw = _insert(node, aten.rand.default, list(value.shape), dtype=torch.float64, device=value.device)
            for step in (aten.neg.default, aten.log1p.default, aten.neg.default):
                draw = _insert(node, step, draw)
            node.replace_all_uses_with(_insert(node, torch.ops.prims.convert_element_type.default, draw, value.dtype))
            graph.erase_node(node)


def compute_scalars_once(graph: Graph) -> None:
    """Inductor would compute a scalar, such as Adam's bias correction, again for each element that it multiplies.

    It has to store whatever is given to `as_strided`.
    """
    for node in list(graph.nodes):
        if _is_pointwise(node) and _size(node) > 1:
            for scalar in node.all_input_nodes:
                if _size(scalar) == 1 and _is_computed(scalar):
                    shape = list(scalar.meta["val"].shape)
                    node.replace_input_with(
                        scalar, _insert(node, aten.as_strided.default, scalar, shape, [1] * len(shape))
                    )


def multiply_with_onednn(graph: Graph) -> None:
    for node in _calls(graph, aten.mm.default, aten.addmm.default):
        *biases, left, right = node.all_input_nodes if len(node.all_input_nodes) == len(node.args) else [node, node]
        is_large = min(*left.meta["val"].shape, *right.meta["val"].shape) >= _LARGE_SIDE
        is_plain = left is not node and not node.kwargs and all(_shape(b) == _shape(node)[1:] for b in biases)
        if is_large and is_plain and node.meta["val"].dtype == torch.float32:
            weight = _insert(node, aten.permute.default, right, [1, 0])
            bias = biases[0] if biases else None
            node.replace_all_uses_with(_insert(node, private.onednn_linear(), left, weight, bias, "none", [], ""))
            graph.erase_node(node)


def _calls(graph: Graph, *targets: Any) -> Iterator[Node]:
    return (node for node in list(graph.nodes) if node.target in targets)


def _insert(before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    with before.meta["val"].fake_mode:
        node.meta["val"] = target(*map_arg(args, lambda each: each.meta["val"]), **kwargs)
    return node


def _shape(node: Node) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def _size(node: Node) -> int:
    return value.numel() if isinstance(value := node.meta.get("val"), torch.Tensor) else 0


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_computed(node: Node) -> bool:
    """Return whether the node is more than a constant, an input, or a view of one."""
    while getattr(node.target, "is_view", False) and node.target is not aten.as_strided.default:
        node = node.all_input_nodes[0]
    return node.op == "call_function" and bool(node.all_input_nodes) and node.target is not aten.as_strided.default
