"""GAC's samples: the replay, the demonstrations, and the starts of both."""

import math
from typing import Any, cast

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.algorithms.gac.module import GAC
from voltrl.core import AnyEnv, Tree, distributed, map_tree, say
from voltrl.data import FOR_SINGLE_STEPS, EpisodeSampler, MixedDataModule, OfflineDataModule, Rows
from voltrl.errors import require

_MOST_STARTS = 10_000  # for each rank. They are independent draws, so more would add little.
_TRUE_REWARD = ("next", "reward")


class GACDataModule(MixedDataModule):
    """Steps `[B]` of the replay, with no reward anywhere. `dataset` is the demonstrations. When the model is going to
    use them, a batch also has:

    ```
    mixed
        0, 1, …         for each step of G, steps of both kinds, with `from_dataset` and the expert's `next_action`
    starts              `learner_state`, `expert_state` and `expert_action` at the starts of episodes
    ```

    Args:
        allow_terminations: Accepts a task that can terminate, although a positive reward then pays for survival alone.
    """

    refused_settings = (*FOR_SINGLE_STEPS, "data.n_step")

    learns_from_rewards = False
    _starts: Tensor

    def __init__(self, env: AnyEnv, *, allow_terminations: bool = False, **settings: Any) -> None:
        super().__init__(env, **settings)
        self.allow_terminations = allow_terminations

    @property
    def model(self) -> GAC:
        return cast(GAC, self.trainer.lightning_module)

    def needs_dataset(self) -> bool:
        return self.model.learns_q_gradient(1)

    def dataset_sampler(self, dataset: OfflineDataModule) -> EpisodeSampler:
        """The last step of an episode that was cut short has no next action. Without its outcome, it is left out."""
        episodes = dataset.episodes.changed("without final observations", final_observations=None, has_final=None)
        require(
            (episodes.terminated | (episodes.lengths > 1)).any(),
            f"Every episode of {dataset.dataset} is cut short after one step, so it shows no next action.\n"
            "If those ends are the task's own, set data.terminals=terminate.",
        )
        extras = episodes.per_step(lambda part: {"next_action": np.roll(self.spec.action.encode(part.actions), -1, 0)})
        return EpisodeSampler(episodes, self.spec, extras=extras)

    def sample_replay(self, count: int) -> TensorDict:
        steps = super().sample_replay(count)
        return steps.set("next_action", torch.zeros_like(steps["action"]))

    def next_batch(self) -> TensorDict:
        self.collect()
        update, count = self.trainer.global_step + 1, self.rank_batch_size
        batch = self.replay.sample(count).del_(_TRUE_REWARD)
        for step in range(self.model.q_gradient_steps * self.model.learns_q_gradient(update)):
            batch["mixed", str(step)] = self.sample_mixed(count).del_(_TRUE_REWARD)
        if self.model.learns_reward(update):
            ours, theirs = torch.randint(len(self._starts), (count,)), torch.randint(len(self._expert_starts), (count,))
            batch["starts"] = self._expert_starts[theirs].set("learner_state", self._starts[ours])
        return batch

    def after_rows(self, rows: Rows) -> None:
        """The learner's starts are kept apart from the replay, which may overwrite every one of them."""
        if rows["step_count"][0] == 0 and len(self._starts) < _MOST_STARTS:
            self._starts = torch.cat([self._starts, self._features(rows["observation"])])
        self._require_no_termination(rows["terminated"])

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._starts = getattr(self, "_starts", torch.empty(0))
        if self.offline is None:
            return
        require(
            0 < round(self.rank_batch_size * self.dataset_fraction) < self.rank_batch_size,
            "GAC needs both its own steps and the expert's in each batch. Give both a share with "
            "data.dataset_fraction, and each device a data.batch_size of 2 or more.",
        )
        self._require_no_termination(self.offline.episodes.terminated)

    def train_dataloader(self) -> Any:
        model = self.model
        first = math.ceil(max(1, model.head_start) / model.reward_every) * model.reward_every
        if not model.learns_reward(first) and not model.reward.is_learned:
            say(
                f"Warning: model.reward_stop={model.reward_stop} fixes a reward that is still random, as its "
                f"first step would be at update {first}. Raise that, or give a reward with init_from=reward.pt."
            )
        if self.offline is not None:  # not in `setup`, because a resumed encoder has its weights only now
            episodes = self.offline.episodes
            steps = episodes.take(("observations", "actions"), episodes.first_steps)
            state = self._features(episodes.encode_observations(self.spec, steps["observations"]))
            action = torch.from_numpy(self.spec.action.encode(steps["actions"]))
            self._expert_starts = TensorDict(expert_state=state, expert_action=action, batch_size=[len(state)])
        return super().train_dataloader()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "starts": distributed.gather(self._starts)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        starts = state_dict["starts"]
        self._starts = starts[distributed.rank()] if len(starts) == distributed.world_size() else torch.cat(starts)

    def _features(self, observation: Tree) -> Tensor:
        model = self.model
        return model.start_features(
            map_tree(lambda part: torch.as_tensor(part).to(model.device, copy=True), observation)
        ).cpu()

    def _require_no_termination(self, terminated: np.ndarray) -> None:
        """Gymnasium does not say which of its tasks can terminate, so this waits for an episode that does."""
        require(
            self.allow_terminations or not terminated.any(),
            f"Episodes of {self.env.id} can terminate, so GAC's reward would pay for staying alive, whatever the "
            "demonstrations show.\nGive the task and the demonstrations a fixed horizon, as "
            "+env.kwargs.terminate_when_unhealthy=false does in MuJoCo. Or accept that bias with "
            "data.allow_terminations=true.",
        )
