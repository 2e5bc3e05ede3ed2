"""A `CompiledUpdate` runs the whole `training_step` as one graph: losses, gradients, optimisers and target networks."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.graphs.function import NO_GRAPH, GraphedFunction
from voltrl.graphs.numbers import Numbers, Varying, is_number
from voltrl.graphs.recording import Recording
from voltrl.graphs.tape import UnrecordableError
from voltrl.system.temporary import setting
from voltrl.training.metrics import mean_of

_NOT_WATCHED = ("_trainer", "_current_fx_name", "log", "log_dict", "forward", "training_step", "is_held")
_ALWAYS_CHANGING = ("global_step", "env_steps")


class CompiledUpdate:
    """What the step gives to `record` and `log` leaves the graph with its result, and is passed on after each run."""

    def __init__(self, model: Any, backend: str) -> None:
        self._model = model
        name = f"{type(model).__name__}.training_step"
        self.function = GraphedFunction(self._recorded_step, name, model, backend, ignored=_NOT_WATCHED)

    def run(self, step: Callable[..., Any], batch: Any, *counters: int) -> Any:
        """Do the work of `step(batch, *counters)`. Lightning passes the batch's index to a step that asks for it."""
        self._step, self._counters, model = step, counters, self._model
        if (result := self.function(model.graph_inputs(batch))) is NO_GRAPH:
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

    def _recorded_step(self, batch: Any) -> tuple[Any, ...]:
        assert Recording.current is not None
        model, numbers = self._model, Recording.current.numbers
        recorded: list[tuple[str, Any]] = []
        logs: list[tuple[Any, ...]] = []

        def record(values: dict[str, Any]) -> None:
            recorded.extend((name, mean_of(x) if isinstance(x, Tensor) else x) for name, x in values.items())

        def log(method: str, *args: Any, **kwargs: Any) -> None:
            logs.append((method, args, kwargs))

        counters = [Varying(numbers, n, lambda i=i: self._counters[i]) for i, n in enumerate(self._counters)]  # type: ignore[misc]
        before = _entries(batch)
        stand_ins = {name: partial(log, name) for name in ("log", "log_dict")}
        trainer = _StandIn(model, "trainer", model.trainer, numbers)
        with setting(model, _trainer=trainer, **stand_ins), setting(model.metrics, add=record):
            output = self._step(batch, *counters)
        tensors = [(name, value.to(model.device)) for name, value in recorded if isinstance(value, Tensor)]
        means = torch.stack([value for _, value in tensors]) if tensors else None
        plain = [(name, value + 0.0) for name, value in recorded if not isinstance(value, Tensor)]
        added = {key: value for key, value in _entries(batch).items() if value is not before.get(key)}
        return output, "\n".join(name for name, _ in tensors), means, plain, logs, added


def _entries(batch: Any) -> dict[Any, Any]:
    """A step may add to its batch, and callbacks then see that."""
    if isinstance(batch, TensorDict):
        return {key: value for key, value in batch.items(True, True) if isinstance(value, Tensor)}
    return dict(batch) if isinstance(batch, dict) else {}


class _StandIn:
    """Takes the Trainer's place in a recording, so that no number read through it is frozen into the graph."""

    def __init__(self, model: Any, path: str, real: Any, numbers: Numbers) -> None:
        vars(self).update(_model=model, _path=path, _numbers=numbers, _real=real)

    def __getattr__(self, name: str) -> Any:
        value, path = getattr(self._real, name), f"{self._path}.{name}"
        read = partial(attrgetter(path), self._model)
        if is_number(value):
            return Varying(self._numbers, value, read, is_coarse=name not in _ALWAYS_CHANGING)
        if isinstance(value, bool | str | torch.device | None):
            return self._numbers.fix(read, value)
        if name not in ("datamodule", "strategy", "state"):
            raise UnrecordableError(f"uses self.{path}")
        return _StandIn(self._model, path, value, self._numbers)

    def __setattr__(self, name: str, value: Any) -> None:
        raise UnrecordableError(f"sets self.{self._path}.{name}")
