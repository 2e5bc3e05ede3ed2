"""Dreamer can learn from a dataset alone."""

from collections.abc import Sequence
from typing import Annotated, Any

from tensordict import TensorDict

from voltrl.core import AnyEnv
from voltrl.data import AUTO, Dataset, OfflineDataModule, Window
from voltrl.limits import AtLeast, Limit


class DreamerOfflineDataModule(OfflineDataModule):
    """Windows of `length` rows, which go on into the next episode. It also takes the arguments of `OfflineDataModule`.

    No state is stored with a row, so each window starts as an episode does.
    """

    refused_settings = ("data.n_step",)

    def __init__(
        self,
        dataset: Dataset | Sequence[Dataset],
        env: AnyEnv | None = AUTO,
        *,
        length: Annotated[int, AtLeast(2), Limit(65_536)] = 64,
        batch_size: int = 16,
        **settings: Any,
    ) -> None:
        super().__init__(dataset, env, batch_size=batch_size, **settings)
        self.length = length

    def window(self) -> Window:
        return Window(self.length, across_episodes=True)

    def next_batch(self) -> TensorDict:
        batch = super().next_batch()
        batch.batch_size = batch.batch_size[:1]  # as `DreamerDataModule` has it
        return batch
