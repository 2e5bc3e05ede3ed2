"""Checking a user's value against a type annotation."""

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
