"""A report plots and ranks one logged column, which is the return unless the user names another."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from voltrl.errors import did_you_mean, require

RETURN = "eval/return_mean"


@dataclass(frozen=True)
class Metric:
    column: str = RETURN
    lower_is_better: bool = False

    @classmethod
    def among(cls, columns: Collection[str], name: str, lower_is_better: bool) -> "Metric":
        """The name of an evaluation's column may be short: `success` is `eval/success`."""
        spellings = (name, f"eval/{name}", f"eval/{name}_mean", f"eval/info/{name}")
        found = next((column for column in spellings if column in columns or column == RETURN), None)
        listed = ", ".join(sorted(columns))
        require(found, f"No run has logged {name}.{did_you_mean(name, columns, 0.5)} The columns are {listed}.")
        return cls(str(found), lower_is_better)

    @property
    def is_return(self) -> bool:
        return self.column == RETURN

    @property
    def name(self) -> str:
        return "return" if self.is_return else self.column.removeprefix("eval/")

    @property
    def spellings(self) -> tuple[str, ...]:
        """What a file of published curves may call it."""
        return (self.name, self.column, "reward", "return_mean") if self.is_return else (self.name, self.column)

    @property
    def sign(self) -> int:
        """A value times this is higher for the better run."""
        return -1 if self.lower_is_better else 1

    def best(self, values: list[float]) -> float:
        return float(self.sign * np.nanmax(self.sign * np.array(values)))
