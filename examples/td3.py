"""TD3 (Fujimoto, van Hoof and Meger, 2018), as an algorithm that lives outside voltrl.

voltrl train --config-dir examples experiment=td3
"""

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from voltrl.core import Algorithm, Optimization, Policy, Spec, td_errors, td_mean, td_target
from voltrl.nn import Critics, Target, mlp

EXPLORATION_STD, TARGET_NOISE, TARGET_NOISE_CLIP = 0.1, 0.2, 0.5


class NoisyPolicy(Policy):
    def __init__(self, spec: Spec, actor: nn.Module) -> None:
        super().__init__(spec)
        self.actor = actor

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        action = self.actor(self.spec.features(step["observation"]))
        if explore:
            action = (action + EXPLORATION_STD * torch.randn_like(action)).clamp(-1, 1)
        return TensorDict(action=action, batch_size=step.batch_size), state


class TD3(Algorithm):
    """The three `td_` functions make it follow `data.n_step` and `data.prioritized`."""

    def __init__(
        self, spec: Spec, *, width: int = 256, lr: float = 3e-4, discount: float = 0.99, target_rate: float = 0.005
    ) -> None:
        super().__init__(spec)
        spec.require_continuous_actions("TD3")
        self.lr, self.discount = lr, discount
        self.actor = nn.Sequential(mlp(spec.feature_size, width, 2, spec.action.size), nn.Tanh())
        self.critic = Critics(spec.feature_size, spec.action.size, width, 2)
        self.target_actor, self.target_critic = Target(self.actor, target_rate), Target(self.critic, target_rate)

    def training_step(self, batch: TensorDict) -> dict[str, Tensor] | None:
        state = self.spec.features(batch["observation"])
        errors = self.critic(state, batch["action"]) - self.target(batch)
        self.optimize("critic", td_mean(batch, errors.square().sum(0), errors))
        if self.global_step % 2 == 0:
            self.optimize("actor", -self.critic(state, self.actor(state))[0].mean())
            self.target_actor.track(self.actor)
            self.target_critic.track(self.critic)
        return td_errors(batch)

    @torch.no_grad()
    def target(self, batch: TensorDict) -> Tensor:
        """The next state's value is that of the lower critic, for the target actor's action with a little noise."""
        state = self.spec.features(batch["next", "observation"])
        noise = (TARGET_NOISE * torch.randn_like(batch["action"])).clamp(-TARGET_NOISE_CLIP, TARGET_NOISE_CLIP)
        values = self.target_critic(state, (self.target_actor(state) + noise).clamp(-1, 1))
        return td_target(batch, values.amin(0), self.discount)

    def critic_value(self, step: TensorDict) -> Tensor:
        """Only the `ValueStatistics` callback needs this."""
        return self.critic(self.spec.features(step["observation"]), step["action"])[0, :, 0]

    def optimizations(self) -> dict[str, Optimization]:
        networks = {"critic": self.critic, "actor": self.actor}
        return {name: Optimization(torch.optim.Adam(each.parameters(), self.lr)) for name, each in networks.items()}

    def policy(self) -> NoisyPolicy:
        return NoisyPolicy(self.spec, self.actor)
