"""A `MixedDataModule` draws from a dataset and from a replay together."""

from functools import partial
from typing import Any

import torch
from tensordict import TensorDict

from voltrl.core.env_config import AnyEnv
from voltrl.core.record import to_device
from voltrl.data.buffers.episode_sampler import EpisodeSampler
from voltrl.data.off_policy import ReplayDataModule
from voltrl.data.offline import OfflineDataModule
from voltrl.data.replay_options import FOR_SINGLE_STEPS
from voltrl.errors import require
from voltrl.limits import Fraction
from voltrl.system.tree import Tree, map_tree


class MixedDataModule(ReplayDataModule):
    """Keeps `dataset` beside the replay and not in it, so that it is never overwritten and its share stays fixed.

    Each rank draws from all of the dataset, and from its own replay. Also takes the arguments of `ReplayDataModule`.

    Args:
        dataset_fraction: The share of a mixed batch that comes from the dataset.
    """

    prefills = False
    refused_settings = FOR_SINGLE_STEPS

    def __init__(self, env: AnyEnv, *, dataset_fraction: Fraction = 0.5, **settings: Any) -> None:
        super().__init__(env, **settings)
        self._sampling.require_single_steps(False, but="n_step")
        self.dataset_fraction = dataset_fraction

    def needs_dataset(self) -> bool:
        """If not, one that is given is left unread."""
        return True

    def dataset_sampler(self, dataset: OfflineDataModule) -> EpisodeSampler:
        """A key that only its batches or only `sample_replay`'s have is zero in the others."""
        return EpisodeSampler(dataset.episodes, self.spec, self.window(), span=self.span())

    def sample_mixed(self, count: int) -> TensorDict:
        """The replay's samples and then the dataset's, which `from_dataset` marks."""
        offline = round(count * self.dataset_fraction)
        parts = [self.sample_replay(count - offline)] if offline < count else []
        parts += [self.sampler.sample(offline)] if offline else []
        device, shape = self.replay.device, (count, *parts[0].shape[1:])
        batch = map_tree(lambda *each: torch.cat([to_device(t, device) for t in each]), *_with_same_keys(parts))
        rows = torch.arange(count, device=device)
        if self.batches_per_update > 1:  # deal the samples out, so that each of the update's batches is mixed
            rows = rows.remainder(self.batches_per_update).argsort(stable=True)
            batch = map_tree(lambda column: column[rows], batch)
        flags = (rows >= count - offline).view(-1, *[1] * len(shape))
        return TensorDict({**batch, "from_dataset": flags.expand(*shape, 1)}, shape)

    def next_batch(self) -> TensorDict:
        self.collect()
        return self.sample_mixed(self.rank_batch_size)

    def after_update(self, outputs: Any) -> None:
        """There are no priorities to update."""

    @property
    def data_return(self) -> float | None:
        """Data that was recorded without rewards has none."""
        return self.offline.data_return if self.offline and self.offline.episodes.returns.any() else None

    def summary(self) -> str:
        return super().summary() + (f"; beside it {self.offline.summary()}" if self.offline else "")

    def prepare_data(self) -> None:
        if self.offline and self.needs_dataset():
            self._open(self.offline).prepare_data()

    def setup(self, stage: str) -> None:
        super().setup(stage)
        require(self.offline or not self.needs_dataset(), "This run learns from a dataset too. Set data.dataset.")
        self.offline = self.offline if self.needs_dataset() else None
        if self.offline:
            self.sampler = self.dataset_sampler(self._open(self.offline))
            self._model.measure_dataset(self.offline)
        self._sampling.require_single_steps(self.offline is not None and self.sampler.span == self.span())

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "dataset": self.offline and self.offline.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if self.offline and state_dict["dataset"]:
            self.offline.load_state_dict(state_dict["dataset"])

    def _open(self, dataset: OfflineDataModule) -> OfflineDataModule:
        """A resumed run has passed its checks, and the checksum shows that its data is the same."""
        dataset.strict &= getattr(self.trainer, "ckpt_path", None) is None
        dataset.read_for(self.spec)
        return dataset


def _tensors(batch: TensorDict) -> Tree:
    return {key: _tensors(value) if isinstance(value, TensorDict) else value for key, value in batch.items()}


def _with_same_keys(parts: list[TensorDict]) -> list[Tree]:
    """The dataset lacks the columns that the policy added to the replay, so its samples get zeros there."""
    trees = [_tensors(part) for part in parts]
    for part, tree in zip(parts, trees, strict=True):
        lacking = {key: column for other in trees for key, column in other.items() if key not in tree}
        tree |= map_tree(partial(_zeros, len(part)), lacking)
    return trees


def _zeros(count: int, like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros(count, *like.shape[1:])
