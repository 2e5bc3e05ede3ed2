"""These functions check a user's values against type annotations."""

import inspect
import traceback
import typing
from collections.abc import Callable, Iterator, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, Union

import pydantic

from voltrl.errors import UserError, did_you_mean_setting, require
from voltrl.limits import Bound

T = typing.TypeVar("T")


def call(function: Callable[..., T], values: Mapping[str, Any], prefix: str = "", **extra: Any) -> T:
    """Call `function` with `values`, converted to the annotated types. Those of `extra` that it takes are added."""
    annotations, takes_any = parameters_of(function)
    known = dict.fromkeys(values if takes_any else (), Any) | annotations
    return function(
        **checked(values, known, function.__name__, prefix),
        **{name: value for name, value in extra.items() if name in annotations},
    )


def convert(key: str, value: Any, annotation: Any) -> Any:
    """Convert `value` to the annotated type, such as 1e6 to an integer, and check its range.

    Types unknown to pydantic are not checked.
    """
    try:
        value = pydantic.TypeAdapter(annotation).validate_python(value)
    except pydantic.ValidationError as error:
        raise UserError(
            f"{key}={'null' if value is None else value} is not valid. {error.errors()[0]['msg']}."
        ) from None
    except pydantic.PydanticUserError:
        return value
    _check_range(key, value, annotation)
    return value


def check_arguments(instance: object, prefix: str = "") -> None:
    """Refuse an argument that is outside its annotated range, in any constructor of `instance` that is now running.

    So one call in a base class serves every subclass. The values are read from the constructors' frames, as Lightning
    reads the hyperparameters. A wrapper around each constructor would hide them from Lightning.
    """
    constructors = {each.__code__: each for each in _constructors(type(instance)) if inspect.isfunction(each)}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code in constructors:
            for name, annotation in _hints(constructors[frame.f_code]).items():
                _check_range(prefix + name, frame.f_locals.get(name), annotation)


def checked(values: Mapping[str, Any], annotations: Mapping[str, Any], owner: str, prefix: str = "") -> dict[str, Any]:
    """Convert each value to its annotated type, and refuse a name that has no annotation."""
    for name in [name for name in values if name not in annotations]:
        hint = did_you_mean_setting(f"{prefix}{name}", [f"{prefix}{known}" for known in annotations])
        raise UserError(f"{owner} has no setting {prefix}{name}.{hint}")
    return {name: convert(f"{prefix}{name}", value, annotations[name]) for name, value in values.items()}


def parameters_of(function: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """Return the arguments' annotations, and whether other names are accepted. Follow `**kwargs` into base classes."""
    annotations: dict[str, Any] = {}
    takes_any = False
    for link, parameters, takes_any in _signatures(function):  # noqa: B007 (the last link decides it)
        hints = _hints(link)
        annotations = {parameter.name: hints.get(parameter.name, Any) for parameter in parameters} | annotations
    return annotations, takes_any


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the defaults of the arguments that `parameters_of` finds. A subclass's default replaces its base's."""
    links = reversed(list(_signatures(function)))
    return {p.name: p.default for _, parameters, _ in links for p in parameters if p.default is not p.empty}


def _signatures(function: Callable[..., Any]) -> Iterator[tuple[Callable[..., Any], list[inspect.Parameter], bool]]:
    """Yield the function with its named arguments, and whether it takes `**kwargs`.

    For a class, yield its constructor and then those of its bases, for as long as each one passes `**kwargs` on.
    """
    for link in _constructors(function) if isinstance(function, type) else [function]:
        parameters = inspect.signature(link).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and p.name != "self"]
        yield link, named, (passes_on := any(p.kind is p.VAR_KEYWORD for p in parameters))
        if not passes_on:
            return


def _constructors(kind: type) -> list[Callable[..., Any]]:
    return [vars(base)["__init__"] for base in kind.__mro__[:-1] if "__init__" in vars(base)]


def _hints(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function, include_extras=True)
    except NameError:  # names imported only for type checkers
        return {}


def _check_range(key: str, value: Any, annotation: Any) -> None:
    """Apply the bounds of an `Annotated` type, or the choices of a `Literal`. Either may be optional."""
    if value is None:
        return
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (Union, UnionType) and parts[1:] == (type(None),):
        _check_range(key, value, parts[0])
    elif origin is Literal:
        require(value in parts, f"{key} is {' or '.join(map(str, parts))}, not {value}.")
    elif origin is Annotated:
        for bound in parts:
            if isinstance(bound, Bound):
                bound.check(key, value)
