"""The on-policy methods act through `ActorPolicy`."""

import torch
from tensordict import TensorDict

from voltrl.algorithms.ppo.memory import Past
from voltrl.algorithms.ppo.networks import ActorCritic
from voltrl.core import Policy, Spec
from voltrl.core.record import unchecked


class ActorPolicy(Policy):
    """Samples an allowed action. If it is `greedy` and not exploring, it takes the most probable one instead.

    When it explores, it also returns the `draw` and its `log_prob`, and the `value` if that comes cheaply. A recurrent
    policy's state is its memory, which it returns as it was before the step and after it.
    """

    def __init__(self, spec: Spec, network: ActorCritic, greedy: bool) -> None:
        super().__init__(spec)
        self.network, self.greedy = network, greedy

    def initial_state(self, count: int) -> TensorDict:
        if not self.network.memory_size:
            return super().initial_state(count)
        return TensorDict(memory=torch.zeros(count, self.network.memory_size, device=self.device), batch_size=[count])

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        network, observation, extras = self.network, step["observation"], {}
        if network.memory_size:
            features, value, memory = network.remembering(observation, Past(state["memory"]))
            extras = {"value": value, "memory": state["memory"].clone(), "next_memory": memory}
            state = unchecked({"memory": memory}, step.shape)
        else:
            features = network.features(observation)
            if explore and network.critic_encoder is None:
                extras = {"value": network.critic(features)}
        policy = network.actor.policy(features, self.spec.action_mask(observation))
        draw = policy.mode if self.greedy and not explore else policy.sample()
        output = {"action": network.actor.clip(draw)}
        if explore:
            output |= {"draw": draw, "log_prob": policy.log_prob(draw), **extras}
        return unchecked(output, step.shape), state
