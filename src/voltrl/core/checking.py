"""Checking a user's value against a type annotation."""

import inspect
import typing
from collections.abc import Callable
from typing import Any

import pydantic

from voltrl.errors import UserError


def convert(key: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type, so that 1e6 can be an integer. Types that pydantic lacks are not checked."""
    try:
        return pydantic.TypeAdapter(annotation).validate_python(value)
    except pydantic.ValidationError as error:
        raise UserError(
            f"{key}={'null' if value is None else value} is not valid. {error.errors()[0]['msg']}."
        ) from None
    except pydantic.PydanticUserError:
        return value


def parameters_of(function: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """The arguments' annotations, following `**kwargs` up through base classes, and whether any other name goes."""
    chain = [function]
    if isinstance(function, type):
        chain = [vars(base)["__init__"] for base in function.__mro__[:-1] if "__init__" in vars(base)]
    annotations: dict[str, Any] = {}
    for link in chain:
        try:
            hints = typing.get_type_hints(link)
        except NameError:  # names imported only for type checkers
            hints = {}
        parameters = inspect.signature(link).parameters.values()
        named = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL) and p.name != "self"]
        annotations = {name: hints.get(name, Any) for name in named} | annotations
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            return annotations, False
    return annotations, bool(chain)
