"""Flow Q-learning (Park, Li and Levine, 2025).

A flow clones the data's actions, with all their modes. A one-step actor stays near the flow, and climbs the critics.
"""

from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from voltrl.core import Optimization, Policy, Spec, td_errors, td_mean, td_target
from voltrl.encoders import EncoderAlgorithm, ObservationEncoder, StandardizedEncoder
from voltrl.limits import Fraction, Layers, Limit, NonNegative, NonNegativeInt, Positive, PositiveInt, Width
from voltrl.nn import Float32Linear, Target


class Network(nn.Module):
    """An MLP of its inputs, joined along their last axis."""

    def __init__(self, inputs: int, width: int, layers: int, outputs: int, *, normalized: bool = False) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for sizes in pairwise([inputs, *[width] * layers]):
            self.layers.extend([_glorot(nn.Linear(*sizes)), nn.GELU(), *[nn.LayerNorm(width)] * normalized])
        self.layers.append(_glorot(Float32Linear(width, outputs)))

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.layers(torch.cat(inputs, -1))


class Critics(nn.Module):
    def __init__(self, inputs: int, width: int, layers: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(Network(inputs, width, layers, 1, normalized=True) for _ in range(2))

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """Return both values, `[2, B, 1]`."""
        return torch.stack([member(state, action) for member in self.members])


def _glorot(layer: nn.Linear) -> nn.Linear:
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class FQLPolicy(Policy):
    """Draws its noise in evaluation too, because the action for zero noise may lie between two modes."""

    def __init__(self, spec: Spec, actor: nn.Module, encoder: ObservationEncoder) -> None:
        super().__init__(spec)
        self.actor, self.encoder = actor, encoder

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        features = self.encoder(step["observation"])
        noise = torch.randn(features.shape[0], self.spec.action.size, device=features.device)
        return TensorDict({"action": self.actor(features, noise).clamp(-1, 1)}, step.shape), state


class FQL(EncoderAlgorithm):
    """Only the critics train an image network. It also takes the arguments of `EncoderAlgorithm`.

    Args:
        width, layers: The width and the number of the hidden layers in the flow, the actor and each critic.
        lr: Adam's learning rate.
        discount: γ, the factor by which each later reward counts less.
        alpha: α, the weight that holds the actor near the flow. It is the one setting to tune for each task.
        normalize_q: Divides the actor's value term by mean |Q|, so that α does not depend on the rewards' scale.
        reward_shift: It is added to each reward. The paper uses −1 for D4RL's antmaze.
        flow_steps: The steps of Euler's method that take noise to an action.
        target_value: The target takes the `mean` of the two critics, or their `min`.
        target_rate: τ. In each update, the target networks move this share of the way to the trained ones.
        standardize: Scales the observation's vectors by the dataset's mean and deviation.
        random_shift: In an update, each image moves by up to so many pixels. None is 1/21 of its side.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        width: Width = 512,
        layers: Layers = 4,
        lr: Positive = 3e-4,
        discount: Fraction = 0.99,
        alpha: NonNegative = 10.0,
        normalize_q: bool = False,
        reward_shift: float = 0.0,
        flow_steps: Annotated[PositiveInt, Limit(1000)] = 10,
        target_value: Literal["mean", "min"] = "mean",
        target_rate: Fraction = 0.005,
        standardize: bool = False,
        random_shift: NonNegativeInt | None = None,
        **encoding: Any,
    ) -> None:
        super().__init__(spec, **encoding)
        spec.require_continuous_actions(type(self).__name__)
        self.lr, self.discount, self.alpha, self.normalize_q = lr, discount, alpha, normalize_q
        self.reward_shift, self.flow_steps, self.target_value = reward_shift, flow_steps, target_value
        options: dict[str, Any] = {"standardize": standardize, "normalized": True, "shift": random_shift}
        self.encoder = StandardizedEncoder(self.spec, self.encoding, **options)
        pair = self.encoder.size + spec.action.size
        self.flow = Network(pair + 1, width, layers, spec.action.size)
        self.actor = Network(pair, width, layers, spec.action.size)
        self.critic = Critics(pair, width, layers)
        self.target_critic = Target(self.critic, target_rate)

    def training_step(self, batch: TensorDict) -> dict[str, Tensor] | None:
        """The paper's Algorithm 1."""
        state = self.encoder(batch["observation"])
        self.optimize("critic", self.critic_loss(state, batch))
        self.optimize("flow", self.flow_loss(state.detach(), batch["action"]))
        self.optimize("actor", self.actor_loss(state.detach(), torch.randn_like(batch["action"])))
        self.target_critic.track(self.critic)
        return td_errors(batch)

    def critic_loss(self, state: Tensor, batch: TensorDict) -> Tensor:
        """mean (Q_i(s, a) − y)², with y = r + γ(1 − terminated)·Q̄(s′, μ_ω(s′, z)) and z ∼ N(0, I)."""
        with torch.no_grad():
            next_state = self.encoder(batch["next", "observation"])
            next_action = self.actor(next_state, torch.randn_like(batch["action"])).clamp(-1, 1)
            values = self.target_critic(next_state, next_action)
            next_value = values.mean(0) if self.target_value == "mean" else values.amin(0)
            target = td_target(batch, next_value, self.discount, lambda reward: reward + self.reward_shift)
        errors = self.critic(state, batch["action"]) - target
        return td_mean(batch, errors.square().mean(0), errors)

    def flow_loss(self, state: Tensor, action: Tensor) -> Tensor:
        """mean (v_θ(t, s, x_t) − (a − x₀))², on the line x_t from noise x₀ to the data's action a."""
        noise, time = torch.randn_like(action), torch.rand_like(action[:, :1])
        return (self.flow(state, noise.lerp(action, time), time) - (action - noise)).square().mean()

    def actor_loss(self, state: Tensor, noise: Tensor) -> Tensor:
        """α·mean (μ_ω(s, z) − μ_θ(s, z))² − mean Q(s, μ_ω(s, z)). No gradient goes through the flow's steps."""
        action = self.actor(state, noise)
        distillation_loss = (action - self.flow_action(state, noise)).square().mean()
        value = self.critic(state, action.clamp(-1, 1)).mean(0)
        scale = value.detach().abs().mean().clamp(min=1e-8) if self.normalize_q else 1.0
        self.record(q=value, distillation_loss=distillation_loss)
        return self.alpha * distillation_loss - value.mean() / scale

    @torch.no_grad()
    def flow_action(self, state: Tensor, noise: Tensor) -> Tensor:
        """μ_θ(s, z): follow the flow from z at t = 0 to t = 1."""
        action = noise
        for step in range(self.flow_steps):
            time = torch.full_like(noise[:, :1], step / self.flow_steps)
            action = action + self.flow(state, action, time) / self.flow_steps
        return action.clamp(-1, 1)

    def measure_dataset(self, dataset: Any) -> None:
        self.encoder.fit(dataset)

    def optimizations(self) -> dict[str, Optimization]:
        adam = partial(torch.optim.Adam, lr=self.lr, fused=True)
        return {
            "critic": Optimization(adam(self.groups([*self.critic.parameters(), *self.encoder.parameters()]))),
            "flow": Optimization(adam(self.flow.parameters())),
            "actor": Optimization(adam(self.actor.parameters())),
        }

    def policy(self) -> FQLPolicy:
        return FQLPolicy(self.spec, self.actor, self.encoder)
