"""These changes make Inductor's code for a CPU repeatable and fast. They see a graph once no operation is in place."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from voltrl.graphs import collectives, private

aten, prims = torch.ops.aten, torch.ops.prims


def rewrite(graph: Graph, *, with_onednn: bool) -> None:
    communicate_through_python(graph)
    draw_exponentials_from_uniforms(graph)
    accumulate_in_order(graph)
    compute_scalars_once(graph)
    if with_onednn:
        multiply_with_onednn(graph)


def communicate_through_python(graph: Graph) -> None:
    """torch's own collectives can deadlock in a library, as `collectives.py` explains."""
    latest = None
    for node in _calls(graph, private.SUM, private.JOIN):
        if node.target is private.SUM:
            latest = _insert(node, collectives.sum_over_ranks, node.args[0], latest)
        else:
            latest = _insert(node, collectives.join_over_ranks, *node.args[:2], latest)
        for each in (*(user for user in node.users if user.target is private.WAIT), node):
            each.replace_all_uses_with(latest)
            graph.erase_node(each)


def draw_exponentials_from_uniforms(graph: Graph) -> None:
    """A library has no direct call for `exponential`. torch draws it as −log(1 − u) in float64, so the numbers stay."""
    for node in _calls(graph, aten.exponential.default):
        value = node.meta["val"]
        if node.args[1:] in ((), (1.0,)) and not node.kwargs and value.is_contiguous():
            draw = _insert(node, aten.rand.default, list(value.shape), dtype=torch.float64, device=value.device)
            for step in (aten.neg.default, aten.log1p.default, aten.neg.default):
                draw = _insert(node, step, draw)
            node.replace_all_uses_with(_insert(node, prims.convert_element_type.default, draw, value.dtype))
            graph.erase_node(node)


def accumulate_in_order(graph: Graph) -> None:
    """Inductor's threads would add an embedding's gradients in any order. It leaves `scatter_add` to torch."""
    for node in _calls(graph, aten.index_put.default, private.UNSAFE_INDEX_PUT, private.MASKED_INDEX_ADD):
        arguments: Any = node.args
        value, add = node.meta["val"], partial(_insert, node)
        if node.target is private.MASKED_INDEX_ADD:
            base, mask, indices, values = arguments
            values = add(aten.where.self, mask, values, add(aten.full.default, [], 0, dtype=value.dtype))
            sized = zip(indices, value.shape, strict=False)
            indices = [each and add(aten.remainder.Scalar, each, size) for each, size in sized]  # masked ones may stray
        elif arguments[3:] == (True,) or node.kwargs.get("accumulate"):
            base, indices, values = arguments[:3]
        else:
            continue
        options = {"start": 0, "step": 1, "dtype": torch.int64, "device": value.device, "requires_grad": False}
        places = add(aten.reshape.default, add(prims.iota.default, value.numel(), **options), list(value.shape))
        places = add(aten.index.Tensor, places, indices)
        values = add(aten.expand.default, values, list(_shape(places)))
        base, places, values = (add(aten.reshape.default, each, [-1]) for each in (base, places, values))
        total = add(aten.scatter_add.default, base, 0, places, values)
        node.replace_all_uses_with(add(aten.reshape.default, total, list(value.shape)))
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
    """A batched product of a few large matrices, as in an ensemble, becomes one product for each."""
    for node in _calls(graph, aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default):
        arguments: Any = node.args
        (*biases, left, right), add = arguments, partial(_insert, node)
        if node.kwargs or not _suits_onednn(left.meta["val"], right.meta["val"]):
            continue
        replaced = node
        if len(_shape(node)) == 2:
            bias = biases.pop() if biases and _shape(biases[0]) == _shape(node)[1:] else None
            if not biases and [user.target for user in node.users] == [aten.relu.default]:
                (replaced,) = node.users
            product = _linear(node, left, right, bias, "none" if replaced is node else "relu")
        else:
            pairs = [[add(aten.select.int, each, 0, n) for each in (left, right)] for n in range(_shape(node)[0])]
            product = add(aten.cat.default, [add(aten.unsqueeze.default, _linear(node, a, b), 0) for a, b in pairs])
        replaced.replace_all_uses_with(add(aten.add.Tensor, product, *biases) if biases else product)
        for each in dict.fromkeys([replaced, node]):
            graph.erase_node(each)


def _suits_onednn(left: torch.Tensor, right: torch.Tensor) -> bool:
    """oneDNN costs more for each call, and needs a copy of a transposed operand, as in a weight's gradient."""
    (rows, inner), columns, batch = left.shape[-2:], right.shape[-1], left.shape[:-2].numel()
    sides = min(rows, inner, columns) >= (48 if left.stride(-1) == 1 else 192)
    return left.dtype == torch.float32 and batch <= 8 and sides and rows * inner * columns >= 2**23


def _linear(before: Node, left: Node, right: Node, bias: Node | None = None, activation: str = "none") -> Node:
    weight = _insert(before, aten.permute.default, right, [1, 0])
    return _insert(before, private.onednn_linear(), left, weight, bias, activation, [], "")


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
