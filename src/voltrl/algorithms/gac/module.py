"""Gradient Actor-Critic (Kim and Ermon, 2023): SAC on a reward r_θ that is learned from demonstrations.

The Q-gradient G(s, a) is a policy's discounted sum of ∇_θ r_θ from (s, a) on. The gradient of the demonstrations'
likelihood is the expert's G minus the learner's, at the starts of episodes.
"""

from typing import Annotated, Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from voltrl.algorithms.gac.reward import Reward, encode_pairs
from voltrl.algorithms.sac import SAC
from voltrl.core import Optimization, Spec, Tree, convert
from voltrl.errors import require
from voltrl.limits import Limit, NonNegativeInt, Positive, PositiveInt, Width
from voltrl.nn import Target, mlp


class QGradient(nn.Module):
    """G(s, a), `[B, P]`: one network for both policies, tagged (1, 0) for the learner and (0, 1) for the expert."""

    def __init__(self, state_size: int, action_size: int, width: int, layers: int, reward_size: int) -> None:
        super().__init__()
        self.trunk = mlp(state_size + action_size + 2, width, layers, reward_size)

    def forward(self, state: Tensor, action: Tensor, is_expert: Tensor | bool) -> Tensor:
        """`is_expert` is `[B, 1]`, or one flag for all."""
        tag = is_expert + torch.zeros_like(state[..., :1])
        return self.trunk(torch.cat([state, action, 1 - tag, tag], -1))


class GAC(SAC):
    """Also takes the arguments of `SAC`. G has the critics' sizes, rate and target settings.

    G has an output for each of the reward's weights, so no image network can be among those. Images therefore go
    through one frozen encoder, which the actor, the critics, the reward and G share. The reward and G read the critics'
    parts of the observation.

    Args:
        reward_width: The width of the hidden layer in the paper's reward network.
        reward_network, reward_kwargs: Your own reward network, as `my_module:MyReward`, and its arguments.
        reward_lr: Adam's learning rate for θ, the reward's weights.
        reward_every: The number of updates between two steps of the reward's weights θ.
        reward_stop: After this many updates θ and G are frozen, and SAC goes on. 0 trains on a fixed reward, and None
            never stops.
        q_gradient_steps: How many steps the Q-gradient network G takes in each update.
        head_start: Until this update only G learns. After it, the reward and SAC learn too.
    """

    refused_settings = ("model.encoder_lr", "model.random_shift")

    sees_reward = False

    def __init__(
        self,
        spec: Spec,
        *,
        reward_width: Width = 64,
        reward_network: str | None = None,
        reward_kwargs: dict[str, Any] | None = None,
        reward_lr: Positive = 1e-5,
        reward_every: PositiveInt = 20,
        reward_stop: NonNegativeInt | None = None,
        q_gradient_steps: Annotated[PositiveInt, Limit(1000)] = 1,
        head_start: NonNegativeInt = 100,
        **sac: Any,
    ) -> None:
        super().__init__(spec, **sac)
        self.reward_lr, self.reward_every, self.reward_stop = reward_lr, reward_every, reward_stop
        self.q_gradient_steps, self.head_start = q_gradient_steps, head_start
        require(reward_network or not reward_kwargs, "model.reward_kwargs are for your own model.reward_network.")
        require(
            not (sac.get("encoder_lr") or sac.get("random_shift")),
            "GAC does not train its encoder, so it takes no model.encoder_lr or model.random_shift.",
        )
        if self.actor_encoder is not None:
            self.actor_encoder.requires_grad_(False).eval()
        kwargs = reward_kwargs if reward_network else {"width": reward_width}
        self.reward = Reward(self.spec, reward_network, kwargs, self.encoder.requires_grad_(False).eval())
        self.q_gradient = self.build_q_gradient(self.encoder.size, spec.action.size, self.reward.size)
        self.target_q_gradient = Target(self.q_gradient, self.target_critic.rate)

    def build_q_gradient(self, state_size: int, action_size: int, reward_size: int) -> QGradient:
        return QGradient(state_size, action_size, self.width, self.layers, reward_size)

    def describe_observation(self) -> dict[str, str]:
        lines, is_said = super().describe_observation(), self.encoding.encoder_frozen
        images = self.encoder.images | (self.actor_encoder or self.encoder).images
        return {name: line + ", frozen" * (name in images and not is_said) for name, line in lines.items()}

    def learns_q_gradient(self, update: int) -> bool:
        return self.reward_stop is None or update <= self.reward_stop

    def learns_reward(self, update: int) -> bool:
        return self.learns_q_gradient(update) and update >= self.head_start and update % self.reward_every == 0

    def training_step(self, batch: TensorDict) -> None:
        """The batch is SAC's, without a reward. `GACDataModule` describes what else it holds."""
        update = self.global_step
        if self.learns_q_gradient(update):
            for step in range(self.q_gradient_steps):
                self.optimize("q_gradient", self.q_gradient_loss(batch["mixed", str(step)]))
                if ((update - 1) * self.q_gradient_steps + step) % self.target_every == 0:
                    self.target_q_gradient.track(self.q_gradient)
            if update < self.head_start:
                return
        if self.learns_reward(update):
            self.optimize("reward", self.reward_loss(batch["starts"]))
            self.reward.is_learned.fill_(True)
        with torch.no_grad():
            batch["next", "reward"] = self.reward(self.encoder(batch["observation"]), batch["action"])
        super().training_step(batch)

    def q_gradient_loss(self, steps: TensorDict) -> Tensor:
        """mean (G(s, a) − y)², with y = ∇_θ r(s, a) + γ(1 − terminated)·Ḡ(s′, a′).

        a′ is the demonstration's for the expert's steps, and a fresh sample of the actor for the learner's.
        """
        state, is_expert, outcome = self.encoder(steps["observation"]), steps["from_dataset"], steps["next"]
        with torch.no_grad():
            next_state = self.encoder(outcome["observation"])
            own_action = self.actor.sample(self.actor_state(outcome["observation"], next_state))[0]
            next_action = torch.where(is_expert, steps["next_action"], own_action)
            later = self.target_q_gradient(next_state, next_action, is_expert)
            target = self.reward.gradients(state, steps["action"]).addcmul_(
                self.discount * ~outcome["terminated"], later
            )
        predicted = self.q_gradient(state, steps["action"], is_expert)
        self.record(q_gradient_size=predicted.detach().abs(), q_gradient_target_size=target.abs())
        return mse_loss(predicted, target)

    def start_features(self, observation: Tree) -> Tensor:
        """The critics' features of an episode's start, and then the actor's if it has its own."""
        return torch.cat([encoder(observation) for encoder in (self.encoder, self.actor_encoder) if encoder], -1)

    def reward_loss(self, starts: TensorDict) -> Tensor:
        """g·θ, whose gradient is g = mean G(s₀, a₀ ∼ π, learner) − mean G(s₀, a₀, expert). Its value means nothing."""
        size, actor_size = self.encoder.size, (self.actor_encoder or self.encoder).size
        with torch.no_grad():
            action = self.actor.sample(starts["learner_state"][:, -actor_size:])[0]
            learner = self.q_gradient(starts["learner_state"][:, :size], action, False)
            expert = self.q_gradient(starts["expert_state"][:, :size], starts["expert_action"], True)
            gradient = learner.mean(0) - expert.mean(0)
        self.record(reward_gradient_size=gradient.abs())
        return (gradient * torch.cat([weight.flatten() for weight in self.reward.theta().values()])).sum()

    @torch.no_grad()
    def bellman_score(self, observation: Any, action: Any, samples: PositiveInt = 64) -> np.ndarray:
        """G(s, a) − E_{a′∼π} G(s, a′), `[P]` or `[B, P]`: how log π(a|s) would move with θ, times the temperature.

        NumPy in and out, in the environment's units. The expectation is over `samples` actions.
        """
        samples = convert("samples", samples, PositiveInt)
        own = encode_pairs(self.actor_encoder or self.encoder, observation, action, self.device)[0]
        state, action, is_single = encode_pairs(self.encoder, observation, action, self.device)
        expected = sum(self.q_gradient(state, self.actor.sample(own)[0], False) for _ in range(samples)) / samples
        score = self.q_gradient(state, action, False) - expected
        return (score[0] if is_single else score).cpu().numpy()

    def critic_rewards(self, episode: TensorDict) -> Tensor:
        learned = self.reward(self.encoder(episode["observation"]), episode["action"])[:, 0]
        return super().critic_rewards(episode.clone(False).set("reward", learned))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["voltrl"]["reward_class"] = self.reward.class_name

    def optimizations(self) -> dict[str, Optimization]:
        return super().optimizations() | {
            "q_gradient": Optimization(torch.optim.Adam(self.q_gradient.parameters(), self.lr, fused=True)),
            "reward": Optimization(torch.optim.Adam(self.reward.theta().values(), self.reward_lr, fused=True)),
        }
