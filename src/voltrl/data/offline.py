"""The DataModule of offline learning."""

import os
from functools import cached_property
from typing import Any

import numpy as np
from tensordict import TensorDict

from voltrl.core import DataModule, EnvConfig, Spec
from voltrl.core.console import say
from voltrl.data.catalog import dataset_env, dataset_file, is_generated
from voltrl.data.episodes import Episodes
from voltrl.data.fitting import fit_to_spec, infer_spec
from voltrl.data.formats import d4rl
from voltrl.data.replay import Replay
from voltrl.data.sampler import Window
from voltrl.envs.vector import VectorEnv, env_spec
from voltrl.errors import require, require_positive

AUTO = EnvConfig("auto")


class OfflineDataModule(DataModule):
    """Samples a fixed dataset uniformly, with replacement. Each rank draws its own samples from all of it.

    Args:
        dataset: A name or a path.
        env: Gives the spaces, and is where evaluation plays. By default, the one that the dataset points to.
            With None, the spaces come from the data.
        generated_steps: The size of a `-local` dataset, if not its usual one.
    """

    def __init__(
        self,
        dataset: str | os.PathLike[str],
        env: EnvConfig | str | None = AUTO,
        *,
        generated_steps: int | None = None,
        batch_size: int = 128,
        eval_every: int = 1000,
        seed: int = 0,
    ) -> None:
        self.dataset = os.fspath(dataset)
        if env is not None and EnvConfig.of(env) == AUTO:
            env = dataset_env(self.dataset, default=AUTO)
            require(env != AUTO, f"{dataset} does not name its environment. Set env.id, or env.id=null for none.")
        super().__init__(env, batch_size=batch_size, eval_every=eval_every, seed=seed)
        require_positive(generated_steps=generated_steps)
        self.generated_steps = generated_steps

    def window(self) -> Window | None:
        """The shape of a sample. None gives single steps."""
        return None

    def bootstraps(self) -> bool:
        """Whether the loss reads next observations. If so, steps for which the file lacks one are left out."""
        return True

    def extras(self) -> dict[str, np.ndarray]:
        """Further keys for the batches, with one value for each step of `episodes`."""
        return {}

    @cached_property
    def spec(self) -> Spec:
        return infer_spec(self.episodes) if self.env is None else env_spec(self.env)

    @cached_property
    def episodes(self) -> Episodes:
        """The dataset, checked against the environment. The first use may download or generate it."""
        if self.env is None:
            episodes = d4rl.read(dataset_file(self.dataset, self.generated_steps))
            return fit_to_spec(episodes, infer_spec(episodes), self.dataset, "its own spaces")
        with VectorEnv(self.env) as envs:
            episodes = d4rl.read(dataset_file(self.dataset, self.generated_steps), envs.max_episode_steps)
        return fit_to_spec(episodes, self.spec, self.dataset, self.env.id)

    @property
    def data_return(self) -> float:
        return float(self.episodes.returns.mean())

    def summary(self) -> str:
        origin = " (generated here, not D4RL's)" if is_generated(self.dataset) else ""
        size = f"{self.episodes.steps:,} steps in {len(self.episodes.lengths):,} episodes"
        return f"{self.dataset}{origin}: {size}, mean return {self.data_return:.1f}"

    def prepare_data(self) -> None:
        for note in self.episodes.notes:
            say(f"{self.dataset}: {note}")

    def setup(self, stage: str) -> None:
        super().setup(stage)
        rows = self.episodes.to_rows(self.spec, self.extras(), bootstraps=self.bootstraps())
        self.replay = Replay(len(rows["back"]), self.window())
        self.replay.append(rows)
        self._checksum = self.episodes.checksum()

    def next_batch(self) -> TensorDict:
        return self.replay.sample(self.rank_batch_size)

    def state_dict(self) -> dict[str, Any]:
        return {"checksum": self._checksum}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require(
            state_dict["checksum"] == self._checksum,
            f"data.dataset={self.dataset} is not the data that this run was trained on: its content differs.\n"
            "Use the original file, or start a new run from these weights with init_from=.",
        )
