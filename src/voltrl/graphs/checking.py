"""These checks compare a graph with the function that it stands for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from voltrl.graphs.graph import Graph
from voltrl.graphs.trial import Journal, Trial


def agrees(
    graph: Graph, tensors: list[Tensor], function: Callable[..., Any], arguments: Any, new_trial: Callable[[], Trial]
) -> bool:
    """Run both from the same state and seed, and undo that. They may differ only as far as rounding explains.

    A third run, with other rounding errors, shows how far that is. Rounding can also flip a ReLU or a draw, so a tenth
    of a tensor may differ, and the rest by a twentieth of what the call did to it.
    """
    outcomes = []
    for way in ("compiled", "rounded", "eager"):
        trial = new_trial()
        trial.journal = Journal(rounds=way == "rounded")
        if way == "compiled":
            trial.run(graph, (tensors, trial.journal.save))
        else:
            trial.run(function, arguments, trial.journal)
        outcomes.append(trial.outcome())
        trial.undo()
    compiled, rounded, eager = outcomes
    if compiled.keys() != eager.keys():
        return False
    for key, value in eager.items():
        zero = torch.zeros_like(value)
        before = trial.journal.saved[key][1] if key in trial.journal.saved else zero
        allowed = 20 * _distance(value, rounded.get(key, value)) + _distance(value, before) / 20
        if _distance(value, compiled[key]) > allowed + 1e-6 * _distance(value, zero):
            return False
    return True


def _distance(first: Tensor, second: Tensor) -> float:
    """Return the difference that nine tenths of the elements keep within."""
    first, second = (each.cpu().flatten().double().nan_to_num(1e30, 1e30, -1e30) for each in (first, second))
    return float((first - second).abs().kthvalue(len(first) - len(first) // 10).values) if len(first) else 0
