"""A `CompiledUpdate` runs the whole `training_step` as one graph: losses, gradients, optimisers and target networks."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.fx.node import map_aggregate

from voltrl.graphs.function import NO_GRAPH, GraphedFunction
from voltrl.graphs.numbers import is_number
from voltrl.graphs.trial import Trial
from voltrl.system import distributed
from voltrl.system.temporary import setting
from voltrl.training.graph_optimizers import obstacle_in
from voltrl.training.metrics import mean_of


class CompiledUpdate(GraphedFunction):
    """What the step gives to `record` and `log` leaves the graph with its result, and is passed on after each run."""

    def __init__(self, model: Any, backend: str) -> None:
        name = f"{type(model).__name__}.training_step"
        super().__init__(self._step_in_trial, name, model, backend, ignored=("_trainer", "_current_fx_name"))

    def run(self, step: Callable[..., Any], batch: Any, *counters: int) -> Any:
        """Do the work of `step(batch, *counters)`. Lightning passes the batch's index to a step that asks for it."""
        self._step, self._counters, model = step, counters, self._root
        if (result := self(model.graph_inputs(batch))) is NO_GRAPH:
            return step(batch, *counters)
        output, names, means, numbers, logs, added = result
        for key, value in added.items():
            batch[key] = value
        if names:
            values = list(zip(names.split("\n"), means.tolist() if means.is_cpu else means.unbind(), strict=True))
            model.metrics.add_means(values)
            if means.is_cpu:
                model.stepper.require_finite(values)
        model.metrics.add_means(numbers)
        for method, args, kwargs in logs:
            getattr(model, method)(*args, **kwargs)
        return output

    def on_all_ranks(self, condition: bool) -> bool:
        return not distributed.maximum([not condition])[0]

    def obstacle(self) -> str:
        return obstacle_in(self._root.stepper.optimizations)

    def settings(self) -> Iterator[dict[Any, Any]]:
        for each in self._root.stepper.optimizations.values():
            yield from (each.optimizer.state, *each.optimizer.state.values(), *each.optimizer.param_groups)

    def _step_in_trial(self, batch: Any) -> tuple[Any, ...]:
        model, trial, stepper = self._root, Trial.current, self._root.stepper
        assert trial is not None
        recorded: list[tuple[str, Any]] = []
        logs: list[tuple[Any, ...]] = []

        def record(values: dict[str, Any]) -> None:
            recorded.extend((name, _kept(mean_of(x) if isinstance(x, Tensor) else x)) for name, x in values.items())

        def log(method: str, /, *args: Any, **kwargs: Any) -> None:
            logs.append((method, *map_aggregate((args, kwargs), _kept)))

        counters = [trial.follow(index, lambda: self._counters[0], is_coarse=False) for index in self._counters]
        before, steps = _entries(batch), {name: getattr(stepper, name, None) for name in ("optimize", "clip", "run")}
        with setting(
            model,
            log=partial(log, "log"),
            log_dict=partial(log, "log_dict"),
            _trainer=_StandIn(model, "trainer", {}),
            metrics=_StandIn(model, "metrics", {"add": record}),
            stepper=_StandIn(model, "stepper", steps),
        ):
            output = self._step(batch, *counters)
        tensors = [(name, value.to(model.device)) for name, value in recorded if isinstance(value, Tensor)]
        means = torch.stack([value for _, value in tensors]) if tensors else None
        plain = [(name, value + 0.0) for name, value in recorded if not isinstance(value, Tensor)]
        added = {key: value for key, value in _entries(batch).items() if value is not before.get(key)}
        return output, "\n".join(name for name, _ in tensors), means, plain, logs, added


def _kept(value: Any) -> Any:
    """The step may go on to change a buffer that it has logged."""
    return value.clone() if isinstance(value, Tensor) else value


def _entries(batch: Any) -> dict[Any, Any]:
    """A step may add to its batch, and callbacks then see that."""
    if isinstance(batch, TensorDict):
        return {key: value for key, value in batch.items(True, True) if isinstance(value, Tensor)}
    return dict(batch) if isinstance(batch, dict) else {}


class _StandIn:
    """Takes the place of something that changes with each update. A graph can follow its numbers, and nothing else."""

    def __init__(self, owner: Any, name: str, allowed: dict[str, Any], path: str = "self") -> None:
        vars(self).update(allowed, _real=getattr(owner, name), _path=f"{path}.{name}")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        value, trial = getattr(self._real, name), Trial.current
        if trial is None:
            return value
        if is_number(value) or isinstance(value, bool | str | torch.device | None):
            is_coarse = name not in ("global_step", "env_steps")
            return trial.follow(value, partial(attrgetter(name), self._real), is_coarse=is_coarse)
        if name in ("datamodule", "strategy", "state"):
            return _StandIn(self._real, name, {}, self._path)
        trial.refuse(f"uses {self._path}.{name}")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if Trial.current is not None:
            Trial.current.refuse(f"sets {self._path}.{name}")
        setattr(self._real, name, value)
