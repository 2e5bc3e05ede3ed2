"""A library for the CPU reaches the other ranks through these two operations, which go back into Python.

A library holds the GIL while it runs. Gloo's threads take the GIL to free a finished collective, and meanwhile hold the
lock of their queue, so a library that joined the queue itself could deadlock. `torch.distributed` releases the GIL.

`after` is the result of the collective before. It keeps the compiler from changing their order, which all ranks share.
"""

import torch
import torch.distributed as dist
from torch import Tensor

_library = torch.library.Library("voltrl", "FRAGMENT")
_library.define("sum_over_ranks(Tensor values, Tensor? after) -> Tensor")
_library.define("join_over_ranks(Tensor values, int ranks, Tensor? after) -> Tensor")
sum_over_ranks = torch.fx.node.has_side_effect(torch.ops.voltrl.sum_over_ranks.default)
join_over_ranks = torch.fx.node.has_side_effect(torch.ops.voltrl.join_over_ranks.default)


@torch.library.impl(_library, "sum_over_ranks", "CPU")
def _sum(values: Tensor, after: Tensor | None) -> Tensor:
    total = _blank_sum(values, after).copy_(values)
    dist.all_reduce(total)
    return total


@torch.library.impl(_library, "join_over_ranks", "CPU")
def _join(values: Tensor, ranks: int, after: Tensor | None) -> Tensor:
    joined = _blank_join(values, ranks, after)
    dist.all_gather(list(joined.chunk(ranks)), values.contiguous())
    return joined


@torch.library.impl(_library, "sum_over_ranks", "Meta")
def _blank_sum(values: Tensor, after: Tensor | None) -> Tensor:
    return values.new_empty(values.shape)


@torch.library.impl(_library, "join_over_ranks", "Meta")
def _blank_join(values: Tensor, ranks: int, after: Tensor | None) -> Tensor:
    return values.new_empty((ranks * len(values), *values.shape[1:]))
