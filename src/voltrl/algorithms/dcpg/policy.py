"""Acting with the actor."""

from tensordict import TensorDict

from voltrl.algorithms.dcpg.networks import ActorCritic
from voltrl.core import Policy, Spec


class ActorPolicy(Policy):
    """Samples, unless it is `greedy` and not exploring. Exploring adds the `draw`, its `log_prob`, and the `value`."""

    def __init__(self, spec: Spec, network: ActorCritic, greedy: bool) -> None:
        super().__init__(spec)
        self.network, self.greedy = network, greedy

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        actor = self.network.actor
        if not explore:
            policy = actor.policy(self.network.features(step["observation"]))
            action = actor.clip(policy.mode if self.greedy else policy.sample())
            return TensorDict(action=action, batch_size=step.batch_size), state
        features, value = self.network(step["observation"])
        policy = actor.policy(features)
        draw = policy.sample()
        output = {"action": actor.clip(draw), "draw": draw, "log_prob": policy.log_prob(draw), "value": value}
        return TensorDict(output, step.batch_size), state
