"""DQN (Mnih et al., 2015), with double Q-learning (van Hasselt et al., 2016) and duelling (Wang et al., 2016)."""

from functools import partial
from typing import Annotated, Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.functional import huber_loss

from voltrl.core import Discrete, Optimization, Policy, Spec, Tree, td_errors, td_mean, td_target
from voltrl.encoders import EncoderAlgorithm, ObservationEncoder
from voltrl.errors import require
from voltrl.functional import warmup_cosine
from voltrl.limits import Fraction, Limit, NonNegativeInt, Positive, PositiveInt, Width
from voltrl.nn import Float32Linear, Target


class QNetwork(nn.Module):
    """With `duelling`, the last hidden layer has a twin for V, and Q = V + A − mean A (Wang et al., 2016)."""

    def __init__(self, encoder: ObservationEncoder, actions: int, width: int, layers: int, duelling: bool) -> None:
        super().__init__()
        self.encoder, self.trunk, size = encoder, nn.Sequential(), encoder.size
        for _ in range(layers - 1):
            self.trunk.extend([nn.Linear(size, width), nn.ReLU(True)])
            size = width
        self.advantage = _stream(size, width, actions, layers)
        self.value = _stream(size, width, 1, layers) if duelling else None

    def forward(self, observation: Tree) -> Tensor:
        features = self.trunk(self.encoder(observation))
        advantage = self.advantage(features)
        return advantage if self.value is None else self.value(features) + advantage - advantage.mean(-1, keepdim=True)


def _stream(inputs: int, width: int, outputs: int, layers: int) -> nn.Module:
    if not layers:
        return Float32Linear(inputs, outputs)
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(True), Float32Linear(width, outputs))


def best_action(values: Tensor, allowed: Tensor | None) -> Tensor:
    return (values if allowed is None else values.where(allowed, -torch.inf)).argmax(-1)


class DQNPolicy(Policy):
    """Takes a random action with probability `epsilon` when exploring, and `eval_epsilon` otherwise."""

    epsilon: Tensor

    def __init__(self, spec: Spec, network: QNetwork, epsilon: float, eval_epsilon: float) -> None:
        super().__init__(spec)
        self.network, self.eval_epsilon = network, eval_epsilon
        self.register_buffer("epsilon", torch.tensor(epsilon))

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        values = self.network(step["observation"])
        if explore or self.eval_epsilon:
            is_random = torch.rand_like(values[:, :1]) < (self.epsilon if explore else self.eval_epsilon)
            values = torch.where(is_random, torch.rand_like(values), values)
        action = best_action(values, self.spec.action_mask(step["observation"]))
        return TensorDict({"action": action}, step.shape), state


class DQN(EncoderAlgorithm):
    """It also takes the arguments of `EncoderAlgorithm`.

    Args:
        width, layers: The width and the number of the hidden layers after the encoder. There may be none. An image's
            encoder also ends in a layer of that width.
        lr: Adam's learning rate.
        discount: γ, the factor by which each later reward counts less.
        double: The online network chooses the next action, and the target network values it.
        duelling: The network has one stream for the state's value, and one for the actions' advantages.
        target_every: The target network becomes a copy of the online one, once in so many updates.
        initial_epsilon, final_epsilon, epsilon_updates: The chance of a random action falls in a line, over so many
            updates.
        eval_epsilon: The chance of a random action in evaluation.
        max_grad_norm: The gradient's norm is clipped to this.
        lr_decay: Lowers the learning rate to 0 over the run, along a half cosine.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        width: Width = 256,
        layers: Annotated[NonNegativeInt, Limit(1000)] = 2,
        lr: Positive = 1e-4,
        discount: Fraction = 0.99,
        double: bool = True,
        duelling: bool = True,
        target_every: PositiveInt = 1000,
        initial_epsilon: Fraction = 1.0,
        final_epsilon: Fraction = 0.05,
        epsilon_updates: PositiveInt = 10_000,
        eval_epsilon: Fraction = 0.0,
        max_grad_norm: Positive | None = 10.0,
        lr_decay: bool = False,
        **encoding: Any,
    ) -> None:
        super().__init__(spec, **encoding)
        require(
            isinstance(spec.action, Discrete),
            f"DQN needs an action that is one choice among several, and this task's are {spec.action}. "
            "experiment=sac takes continuous ones, and ppo any kind.",
        )
        self.lr, self.lr_decay, self.max_grad_norm = lr, lr_decay, max_grad_norm
        self.discount, self.is_double, self.target_every = discount, double, target_every
        self.initial_epsilon, self.final_epsilon, self.epsilon_updates = initial_epsilon, final_epsilon, epsilon_updates
        self.network = self.build_network(width, layers, duelling)
        self.target_network = Target(self.network, 1.0)
        self.actor = DQNPolicy(self.spec, self.network, initial_epsilon, eval_epsilon)

    def build_network(self, width: int, layers: int, duelling: bool) -> QNetwork:
        """It maps observations to the values `[B, actions]`."""
        encoder = ObservationEncoder(self.spec, self.encoding, width=width)
        return QNetwork(encoder, self.spec.action.size, width, layers, duelling)

    def training_step(self, batch: TensorDict) -> dict[str, Tensor] | None:
        self.optimize("q", self.q_loss(batch))
        if self.global_step % self.target_every == 0:
            self.target_network.track(self.network)
        progress = min(1.0, self.global_step / self.epsilon_updates)
        self.actor.epsilon.fill_(self.initial_epsilon + progress * (self.final_epsilon - self.initial_epsilon))
        self.record(epsilon=self.actor.epsilon)
        return td_errors(batch)

    def q_loss(self, batch: TensorDict) -> Tensor:
        """mean Huber(Q(s, a) − y), with y = r + γ(1 − terminated)·Q̄(s′, a′), and a′ the best allowed action."""
        with torch.no_grad():
            observation = batch["next", "observation"]
            next_values = self.target_network(observation)
            chooser = self.network(observation) if self.is_double else next_values
            next_action = best_action(chooser, self.spec.action_mask(observation))
            target = td_target(batch, next_values.gather(-1, next_action[:, None]), self.discount)
        value = self.network(batch["observation"]).gather(-1, batch["action"][:, None])
        self.record(q=value)
        return td_mean(batch, huber_loss(value, target, reduction="none"), value - target)

    def critic_value(self, step: TensorDict) -> Tensor:
        return self.network(step["observation"]).gather(-1, step["action"][:, None])[:, 0]

    def optimizations(self) -> dict[str, Optimization]:
        optimizer = torch.optim.Adam(self.groups(self.network.parameters()), self.lr, fused=True)
        decay = partial(warmup_cosine, warmup_fraction=0) if self.lr_decay else None
        return {"q": Optimization(optimizer, self.max_grad_norm, decay)}

    def policy(self) -> DQNPolicy:
        return self.actor
