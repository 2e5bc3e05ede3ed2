"""Cloning learns from all episodes of a dataset, or from the best of them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

from voltrl.core import AnyEnv, Spec
from voltrl.data import AUTO, Dataset, Episodes, OfflineDataModule, select_episodes
from voltrl.errors import require
from voltrl.limits import Above, Fraction


class BCDataModule(OfflineDataModule):
    """Single steps `[B]`. It also takes the arguments of `OfflineDataModule`.

    Args:
        best_fraction: Keeps this share of the episodes, those with the highest returns. 0.1 is the papers' "10% BC".
    """

    refused_settings = ("data.n_step",)

    def __init__(
        self,
        dataset: Dataset | Sequence[Dataset],
        env: AnyEnv | None = AUTO,
        *,
        best_fraction: Annotated[Fraction, Above(0)] = 1.0,
        **settings: Any,
    ) -> None:
        super().__init__(dataset, env, **settings)
        self.best_fraction = best_fraction

    def bootstraps(self) -> bool:
        return False

    @cached_property
    def spec(self) -> Spec:
        """The spaces are those of all the episodes, as the notes describe them."""
        return self._task[0] or self._fitted[1]

    @cached_property
    def episodes(self) -> Episodes:
        episodes = super().episodes
        if self.best_fraction == 1:
            return episodes
        require(
            self.is_held_out or episodes.returns.min() < episodes.returns.max(),
            f"All episodes of {self.dataset} have the same return, so none is the best. Leave out data.best_fraction.",
        )
        count = max(1, round(self.best_fraction * len(episodes.lengths)))
        return select_episodes(episodes, count, "best", self.seed, self.dataset)
