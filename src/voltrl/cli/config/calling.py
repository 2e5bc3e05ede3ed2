"""This file calls a function with a config's values. It imports no torch, so that `voltrl report` starts quickly."""

from collections.abc import Callable
from typing import Any, TypeVar

from voltrl.cli.config.compose import Config
from voltrl.system.arguments import checked, parameters_of

T = TypeVar("T")


def call(function: Callable[..., T], values: Config, prefix: str = "", **extra: Any) -> T:
    """Call `function` with `values`, converted to the annotated types. Those of `extra` that it takes are added."""
    annotations, takes_any = parameters_of(function)
    known = dict.fromkeys(values if takes_any else (), Any) | annotations
    return function(
        **checked(values, known, function.__name__, prefix),
        **{name: value for name, value in extra.items() if name in annotations},
    )
