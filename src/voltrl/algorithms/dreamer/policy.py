"""Dreamer's policy acts on the state that the world model infers."""

import torch
from tensordict import TensorDict
from torch import nn

from voltrl.algorithms.dreamer.world_model import State, WorldModel
from voltrl.core import Policy, Spec


class DreamerPolicy(Policy):
    """Filters each observation, and acts from the result. Its state is h, z and the action that it last took.

    z is sampled, so the actions are random even without exploration.

    Args:
        exploration_std: The standard deviation of the Gaussian noise that exploration adds to continuous actions.
    """

    def __init__(self, spec: Spec, model: WorldModel, actor: nn.Module, exploration_std: float = 0.0) -> None:
        super().__init__(spec)
        self.encoder, self.rssm, self.actor = model.encoder, model.rssm, actor
        self.exploration_std = exploration_std

    def initial_state(self, count: int) -> TensorDict:
        state = {**self.rssm.initial(count)._asdict(), "action": torch.from_numpy(self.spec.blank_actions(count))}
        return TensorDict(state, [count], self.device)

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        embedding = self.encoder(self.encoder.inputs(step["observation"]))
        states, _ = self.rssm.observe(
            State(state["h"], state["z"]), state["action"][None], embedding[None], step["is_init"].T
        )
        now = states.map(lambda part: part[0])
        allowed = [self.spec.action_mask(step["observation"])] if self.spec.has_mask else []
        actions = self.actor(now.features, *allowed)
        action = actions.sample() if explore else actions.for_evaluation()
        if explore and self.exploration_std:
            action = action + self.exploration_std * torch.randn_like(action)
        if amounts := self.spec.action.continuous:
            action = torch.cat([action[:, :amounts].clamp(-1, 1), action[:, amounts:]], 1)
        state = TensorDict({**now._asdict(), "action": action.clone()}, step.batch_size, self.device)
        return TensorDict(action=action, batch_size=step.batch_size), state
