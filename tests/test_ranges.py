"""An argument's annotation states its range, for the command line and for Python alike."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest

from voltrl.errors import UserError
from voltrl.limits import Above, AtLeast, Fraction, NonNegative, Positive, Width
from voltrl.system.arguments import check_arguments, convert


@pytest.mark.parametrize(
    ("kind", "allowed", "refused", "message"),
    [
        (Fraction, [0, 1], [-0.1, 1.1, math.nan], "must be between 0 and 1, not"),
        (Positive, [1e-30], [0, math.nan], "must be greater than 0, not"),
        (NonNegative | None, [0, None], [-1e-30, math.nan], "must not be negative, and is"),
        (Annotated[int, AtLeast(2)], [2], [1], "must be at least 2, not"),
        (Annotated[Fraction, Above(0)], [1], [0, 2], "must be .* not"),
        (Width | None, [1, 65_536, None], [0], "must be greater than 0, not"),
    ],
)
def test_the_ends_of_a_range(kind, allowed, refused, message):
    assert [convert("a.b", value, kind) for value in allowed] == allowed
    for value in refused:
        with pytest.raises(UserError, match=f"^a.b {message} {value}"):
            convert("a.b", value, kind)


def test_a_limit_applies_to_the_converted_value():
    with pytest.raises(UserError, match=r"^a.b=1000000 is above the limit of 65,536\. Lower it\.$"):
        convert("a.b", 1e6, Width)


def test_a_dataclass_checks_its_choices():
    @dataclass
    class Settings:
        mode: Literal["max", "min"] | None

        def __post_init__(self):
            check_arguments(self, "own.")

    assert [Settings(mode).mode for mode in ("min", None)] == ["min", None]
    with pytest.raises(UserError, match=r"^own.mode is max or min, not mean\.$"):
        Settings("mean")
