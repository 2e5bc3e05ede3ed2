"""These changes make Inductor's code for a CPU repeatable and fast. They see a graph once no operation is in place."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from voltrl.graphs import collectives, private

aten, prims = torch.ops.aten, torch.ops.prims

# tanh(x) ≈ x·P(x²) / Q(x²), fitted for the least relative error on [−9, 9]. Beyond that, tanh is ±1 in float32.
_TANH_ABOVE = (1.34198e-08, 2.06612458e-05, 0.00349899502, 0.133839794, 1.0)
_TANH_BELOW = (7.80472013e-07, 0.000329103667, 0.0258902023, 0.467173009, 1.0)
_THIN_SIDE = 4


def rewrite(graph: Graph, *, with_onednn: bool) -> None:
    communicate_through_python(graph)
    draw_exponentials_from_uniforms(graph)
    accumulate_in_order(graph)
    compute_scalars_once(graph)
    approximate_tanh(graph)
    spell_out_thin_products(graph)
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
            _replace(node, _insert(node, prims.convert_element_type.default, draw, value.dtype))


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
        _replace(node, add(aten.reshape.default, total, list(value.shape)))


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


def approximate_tanh(graph: Graph) -> None:
    """torch's tanh takes longer than a small layer's product. This one is within 4e-7 of it, also near 0."""
    for node in _calls(graph, aten.tanh.default):
        if node.meta["val"].dtype != torch.float32 or _size(node) < 4096:
            continue
        add = partial(_insert, node)
        x = add(aten.clamp_max.default, add(aten.clamp_min.default, node.args[0], -9.0), 9.0)
        square = add(aten.mul.Tensor, x, x)
        above, below = (_polynomial(node, square, each) for each in (_TANH_ABOVE, _TANH_BELOW))
        ratio = add(aten.div.Tensor, add(aten.mul.Tensor, x, above), below)
        _replace(node, add(aten.clamp_max.default, add(aten.clamp_min.default, ratio, -1.0), 1.0))


def _polynomial(before: Node, x: Node, coefficients: tuple[float, ...]) -> Node:
    total, *others = (_insert(before, aten.full.default, [], each, dtype=torch.float32) for each in coefficients)
    for coefficient in others:
        total = _insert(before, prims.fma.default, x, total, coefficient)
    return total


def spell_out_thin_products(graph: Graph) -> None:
    """A product with a very short side, as in a value's last layer, becomes sums that fuse with their neighbours."""
    for node in _calls(graph, aten.mm.default, aten.addmm.default):
        arguments: Any = node.args
        (*biases, left, right), add = arguments, partial(_insert, node)
        sides = (*_shape(left), _shape(right)[1])
        if node.kwargs or node.meta["val"].dtype != torch.float32 or not 0 < min(sides) <= _THIN_SIDE:
            continue
        if sides[1] <= _THIN_SIDE:  # a stored copy lets the loop read each of its rows in order
            right = add(aten.clone.default, right, memory_format=torch.contiguous_format)
            right = add(aten.as_strided.default, right, list(sides[1:]), [sides[2], 1])
        terms = add(aten.mul.Tensor, add(aten.unsqueeze.default, left, 2), right)
        axis = 1 if sides[1] <= _THIN_SIDE else sides.index(min(sides))
        parts = [add(aten.slice.Tensor, terms, axis, n, n + 1) for n in range(sides[axis])]
        if axis == 1:
            product = add(aten.squeeze.dim, reduce(partial(add, aten.add.Tensor), parts), 1)
        else:
            product = add(aten.cat.default, [add(aten.sum.dim_IntList, each, [1]) for each in parts], axis // 2)
        _replace(node, add(aten.add.Tensor, product, *biases) if biases else product)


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
    """oneDNN costs more for each call, and may need copies of its operands."""
    (rows, inner), columns, batch = left.shape[-2:], right.shape[-1], left.shape[:-2].numel()
    is_large = min(rows, inner, columns) >= 48 and rows * inner * columns >= 2**21
    return left.dtype == torch.float32 and batch <= 8 and is_large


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


def _replace(node: Node, replacement: Node) -> None:
    node.replace_all_uses_with(replacement)
    node.graph.erase_node(node)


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
