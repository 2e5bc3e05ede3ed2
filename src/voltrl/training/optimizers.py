"""An algorithm states its optimisers, and a user's settings may then replace any part of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from voltrl.errors import UserError, did_you_mean, require
from voltrl.functional.schedules import warmup_constant, warmup_cosine, warmup_linear
from voltrl.limits import Fraction, Positive
from voltrl.nn import LaProp
from voltrl.system.arguments import checked, convert, parameters_of
from voltrl.system.imports import load_class

_SCHEDULES = {"constant": warmup_constant, "cosine": warmup_cosine, "linear": warmup_linear}
_OWN_KEYS: dict[str, Any] = {
    "kind": str,
    "lr": Positive,
    "schedule": Literal["constant", "cosine", "linear"],
    "warmup_fraction": Fraction,
    "max_grad_norm": Positive | None,
    "max_grad_value": Positive | None,
}


@dataclass(frozen=True)
class Optimization:
    """An optimiser, with its clipping and its schedule.

    Args:
        max_grad_norm: Clips the norm of all its gradients together.
        schedule: Maps the number of updates done and the number in the whole run to a factor on the learning rate.
        max_grad_value: Clips each element of its gradients.
    """

    optimizer: Optimizer
    max_grad_norm: float | None = None
    schedule: Callable[[int, int], float] | None = None
    max_grad_value: float | None = None

    @property
    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def __str__(self) -> str:
        rate = self.optimizer.param_groups[0]["lr"]
        clipping = {"norm": self.max_grad_norm, "value": self.max_grad_value}
        parts = [type(self.optimizer).__name__, f"lr {rate:g}{' with a schedule' if self.schedule else ''}"]
        return ", ".join([*parts, *(f"gradient {by} up to {limit:g}" for by, limit in clipping.items() if limit)])


def with_settings(own: dict[str, Optimization], settings: Mapping[str, Any]) -> dict[str, Optimization]:
    """Apply `settings`, such as `{"all": {"kind": "AdamW"}, "actor": {"lr": 1e-4}}`, to an algorithm's optimisers."""
    for name, values in settings.items():
        choices = ["all", *own]
        require(name in choices, f"There is no optimizers.{name}. This algorithm has {', '.join(choices)}.")
        convert(f"optimizers.{name}", values, dict[str, Any])
    merged = {name: {**settings.get("all", {}), **settings.get(name, {})} for name in own}
    return {
        name: _changed(own[name], merged[name], f"optimizers.{name}") if merged[name] else own[name] for name in own
    }


def with_frozen_weights(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Fit an optimiser's saved state to one that also has frozen weights, which the saved one may have left out."""
    groups, own = optimizer.param_groups, optimizer.state_dict()["param_groups"]
    places = [
        [place for place, weight in zip(numbered["params"], group["params"], strict=True) if weight.requires_grad]
        for numbered, group in zip(own, groups, strict=True)
    ]
    if [len(each) for each in places if each] != [len(group["params"]) for group in saved["param_groups"]]:
        return saved
    state: dict[int, Any] = {}
    settings = iter(saved["param_groups"])
    for group, trained in zip(own, places, strict=True):
        if trained:
            stored = next(settings)
            pairs = zip(stored["params"], trained, strict=True)
            state |= {place: saved["state"][old] for old, place in pairs if old in saved["state"]}
            group.update(stored, params=group["params"])
    return {"state": state, "param_groups": own}


def _changed(own: Optimization, settings: dict[str, Any], key: str) -> Optimization:
    ours = {
        name: convert(f"{key}.{name}", settings[name], kind) for name, kind in _OWN_KEYS.items() if name in settings
    }
    options = {name: value for name, value in settings.items() if name not in ours}
    optimizer = _optimizer(own.optimizer, ours.pop("kind", None), ours.pop("lr", None), options, key)
    if "schedule" in ours:
        warmup = ours.pop("warmup_fraction", 0.0)
        is_constant = ours["schedule"] == "constant" and not warmup  # and so it needs no length of the run
        ours["schedule"] = None if is_constant else partial(_SCHEDULES[ours["schedule"]], warmup_fraction=warmup)
    require("warmup_fraction" not in ours, f"{key}.warmup_fraction needs {key}.schedule: {', '.join(_SCHEDULES)}.")
    return replace(own, optimizer=optimizer, **ours)


def _optimizer(own: Optimizer, name: str | None, lr: float | None, options: dict[str, Any], key: str) -> Optimizer:
    """Groups of weights keep the ratios of their rates. Another class starts from its own defaults."""
    kind = type(own) if name is None else _optimizer_class(name, key)
    known, takes_any = parameters_of(kind)
    options = options if takes_any else checked(options, _OWN_KEYS | known, kind.__name__, f"{key}.")
    rates = [group["lr"] if lr is None else lr * (group["lr"] / own.defaults["lr"]) for group in own.param_groups]
    groups = [{"params": group["params"], "lr": rate} for group, rate in zip(own.param_groups, rates, strict=True)]
    try:
        new = kind(groups, **{"lr": rates[0], **options})  # this also checks the options
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        raise UserError(f"{kind.__name__} does not take the settings under {key}: {error}") from None
    if kind is not type(own):
        return new
    for group, rate in zip(own.param_groups, rates, strict=True):
        require(options.keys() <= group.keys(), f"{kind.__name__} does not keep {', '.join(options)} with its groups.")
        group.update(options, lr=rate)
    return own


def _optimizer_class(name: str, key: str) -> Any:
    if ":" in name or "." in name:
        return load_class(name, Optimizer, f"Check {key}.kind.")
    classes = {each.__name__: each for each in (*vars(torch.optim).values(), LaProp) if isinstance(each, type)}
    unusable = ("Optimizer", "LBFGS", "SparseAdam")  # they need a closure or sparse gradients
    usable = {each.lower(): kind for each, kind in classes.items() if each not in unusable}
    require(
        name.lower() in usable,
        f"{key}.kind={name} is not an optimiser that works here.{did_you_mean(name.lower(), usable)} "
        "Name one of torch's, such as AdamW or SGD, or your own as my_module:MyOptimizer.",
    )
    return usable[name.lower()]
