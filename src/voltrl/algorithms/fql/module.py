"""Flow Q-learning (Park, Li and Levine, 2025).

A flow clones the data's actions, with all their modes. A one-step actor stays near the flow, and climbs the critics.
Q-chunking (Li, Zhou and Levine, 2025) does the same with H actions as one: that is QC-FQL. Its QC has no actor, and
takes the best of several draws from the flow.
"""

from collections.abc import Iterable
from functools import partial
from itertools import islice, pairwise
from typing import Annotated, Any, Literal, cast

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.nn.functional import linear, softplus

from voltrl.core import ChunkPolicy, Optimization, Spec, logged_chunk, td_errors, td_mean, td_target
from voltrl.encoders import EncoderAlgorithm, ObservationEncoder, StandardizedEncoder
from voltrl.errors import require
from voltrl.functional import flow_errors, follow_flow, warmup_cosine
from voltrl.limits import Fraction, Horizon, Layers, Limit, NonNegative, NonNegativeInt, Positive, PositiveInt, Width
from voltrl.nn import Float32Linear, Target

Candidates = Annotated[PositiveInt, Limit(4096)] | None
ALPHA = 10.0


class Network(nn.Module):
    """An MLP of a state and further `inputs`. With a `frequency` ω, it also reads sin ωs and cos ωs of the state s."""

    def __init__(
        self,
        state_size: int,
        inputs: int,
        width: int,
        layers: int,
        outputs: int,
        *,
        normalized: bool = False,
        frequency: float | None = None,
    ) -> None:
        super().__init__()
        self.layers, self.outputs, self.frequency = nn.Sequential(), outputs, frequency
        for sizes in pairwise([state_size * (3 if frequency else 1) + inputs, *[width] * layers]):
            self.layers.extend([_glorot(nn.Linear(*sizes)), nn.GELU(), *[nn.LayerNorm(width)] * normalized])
        self.layers.append(_glorot(Float32Linear(width, outputs)))

    def forward(self, state: Tensor, *inputs: Tensor) -> Tensor:
        return self.layers(torch.cat([*self.features(state), *inputs], -1))

    def features(self, state: Tensor) -> list[Tensor]:
        return [state, (self.frequency * state).sin(), (self.frequency * state).cos()] if self.frequency else [state]

    def start(self, state: Tensor) -> Tensor:
        """Return the state's part of the first layer, which all the draws at a state and all their steps share."""
        first, features = cast(nn.Linear, self.layers[0]), torch.cat(self.features(state), -1)
        return linear(features, first.weight[:, : features.shape[-1]], first.bias)

    def finish(self, started: Tensor, *inputs: Tensor) -> Tensor:
        """`finish(start(state), *inputs)` is `forward(state, *inputs)`."""
        rest = torch.cat(inputs, -1)
        hidden = started + linear(rest, cast(nn.Linear, self.layers[0]).weight[:, -rest.shape[-1] :])
        for layer in islice(self.layers, 1, None):
            hidden = layer(hidden)
        return hidden


class Critics(nn.Module):
    """If the values are `bounded`, they are the sigmoids of the networks' outputs."""

    def __init__(self, state_size: int, action_size: int, width: int, layers: int, *, bounded: bool = False) -> None:
        super().__init__()
        sizes, self.bounded = (state_size, action_size, width, layers, 1), bounded
        self.members = nn.ModuleList(Network(*sizes, normalized=True) for _ in range(2))

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """Return both values, `[2, B, 1]`."""
        return self.values(self.outputs(state, action))

    def outputs(self, state: Tensor, action: Tensor) -> Tensor:
        return torch.stack([member(state, action) for member in self.members])

    def values(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid() if self.bounded else outputs

    def of_draws(self, state: Tensor, actions: Tensor) -> Tensor:
        """Return both values of N actions at each state, `[2, B, N, 1]`."""
        members = cast(Iterable[Network], self.members)
        return self.values(torch.stack([member.finish(member.start(state)[:, None], actions) for member in members]))


def _glorot(layer: nn.Linear) -> nn.Linear:
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _combined(values: Tensor, how: str) -> Tensor:
    return values.mean(0) if how == "mean" else values.amin(0)


class BestOf(nn.Module):
    """QC's policy: argmax Q(s, a_i) over N draws a_i from the flow. Its KL from the flow is below log N."""

    def __init__(self, count: int, flow: Network, flow_steps: int, critic: Critics, value: str) -> None:
        super().__init__()
        self.count, self.flow, self.flow_steps, self.critic, self.value = count, flow, flow_steps, critic, value

    def forward(self, state: Tensor) -> Tensor:
        noise = torch.randn(state.shape[0], self.count, self.flow.outputs, device=state.device)
        actions = follow_flow(self.flow.finish, self.flow.start(state)[:, None], noise, self.flow_steps).clamp(-1, 1)
        best = _combined(self.critic.of_draws(state, actions), self.value).argmax(1, keepdim=True)
        return actions.gather(1, best.expand(-1, -1, self.flow.outputs))[:, 0]


class FQLPolicy(ChunkPolicy):
    """Draws its noise in evaluation too, because the action for zero noise may lie between two modes."""

    def __init__(self, spec: Spec, actor: Network | BestOf, encoder: ObservationEncoder, chunk: int = 1) -> None:
        super().__init__(spec, chunk)
        self.actor, self.encoder = actor, encoder

    def choose(self, step: TensorDict, state: TensorDict, *, explore: bool) -> Tensor:
        features = self.encoder(step["observation"])
        if isinstance(self.actor, BestOf):
            actions = self.actor(features)
        else:
            noise = torch.randn(features.shape[0], self.chunk * self.spec.action.size, device=features.device)
            actions = self.actor(features, noise).clamp(-1, 1)
        return actions.unflatten(1, (self.chunk, -1))


class FQL(EncoderAlgorithm):
    """Only the critics train an image network. It also takes the arguments of `EncoderAlgorithm`.

    Args:
        width, layers: The width and the number of the hidden layers in the flow, the actor and each critic.
        lr: Adam's learning rate.
        lr_decay: Lowers the rate along a half cosine, to 0 at the run's end.
        discount: γ, the factor by which each later reward counts less.
        alpha: α, the weight that holds the actor near the flow. It is the one setting to tune for each task.
        chunk: H. The policy chooses so many actions at once, and the critics value them together.
        candidates: N. With it there is no actor: the policy draws N actions from the flow, and takes the best by Q.
        target_candidates: A smaller N for the target, which is most of an update's work. None is `candidates`.
        normalize_q: Divides the actor's value term by mean |Q|, so that α does not depend on the rewards' scale.
        reward_shift: It is added to each reward. The paper uses −1 for D4RL's antmaze.
        error: The paper's is `squared`. `cross_entropy` is for a task whose only reward is at most 1, and ends the
            episode. It has the same minimum, and tells the small values far from the goal apart much sooner.
        flow_steps: The steps of Euler's method that take noise to an action.
        target_value: The target takes the `mean` of the two critics, or their `min`.
        target_rate: τ. In each update, the target networks move this share of the way to the trained ones.
        standardize: Scales the observation's vectors by the dataset's mean and deviation.
        ignored_inputs: Positions in the state's vector that no network sees. In smooth data, a flow that sees its own
            velocities only continues its motion, which leaves the critics nothing to choose.
        frequency: ω. The flow and the actor also read sin ωs and cos ωs of the state s (Tancik et al., 2020). Small
            networks then learn much sooner where to aim.
        random_shift: In an update, each image moves by up to so many pixels. None is 1/21 of its side.
    """

    _has_dataset = False

    def __init__(
        self,
        spec: Spec,
        *,
        width: Width = 512,
        layers: Layers = 4,
        lr: Positive = 3e-4,
        lr_decay: bool = False,
        discount: Fraction = 0.99,
        alpha: NonNegative = ALPHA,
        chunk: Horizon = 1,
        candidates: Candidates = None,
        target_candidates: Candidates = None,
        normalize_q: bool = False,
        reward_shift: float = 0.0,
        error: Literal["squared", "cross_entropy"] = "squared",
        flow_steps: Annotated[PositiveInt, Limit(1000)] = 10,
        target_value: Literal["mean", "min"] = "mean",
        target_rate: Fraction = 0.005,
        standardize: bool = False,
        ignored_inputs: list[NonNegativeInt] | None = None,
        frequency: Positive | None = None,
        random_shift: NonNegativeInt | None = None,
        **encoding: Any,
    ) -> None:
        super().__init__(spec, **encoding)
        spec.require_continuous_actions(type(self).__name__)
        require(candidates or not target_candidates, "model.target_candidates has no effect without model.candidates.")
        self.chunk, self.candidates, self.target_candidates = (
            chunk,
            candidates,
            candidates and min(candidates, target_candidates or candidates),
        )
        self.lr, self.discount, self.alpha, self.normalize_q = lr, discount, alpha, normalize_q
        self.reward_shift, self.flow_steps, self.target_value = reward_shift, flow_steps, target_value
        self.schedule = partial(warmup_cosine, warmup_fraction=0) if lr_decay else None
        options: dict[str, Any] = {"standardize": standardize, "ignored": ignored_inputs or ()}
        self.encoder = StandardizedEncoder(self.spec, self.encoding, normalized=True, shift=random_shift, **options)
        self.width, self.layers, self.frequency, self.error = width, layers, frequency, error
        sizes = self.encoder.size, chunk * spec.action.size
        self.flow = self.build_flow(*sizes)
        if candidates is None:
            self.actor = self.build_actor(*sizes)
        self.critic = self.build_critic(*sizes)
        self.target_critic = Target(self.critic, target_rate)

    def build_flow(self, state_size: int, action_size: int) -> Network:
        """v_θ(s, x, t). An action is a whole chunk."""
        return Network(state_size, action_size + 1, self.width, self.layers, action_size, frequency=self.frequency)

    def build_actor(self, state_size: int, action_size: int) -> Network:
        """μ_ω(s, z)."""
        return Network(state_size, action_size, self.width, self.layers, action_size, frequency=self.frequency)

    def build_critic(self, state_size: int, action_size: int) -> Critics:
        return Critics(state_size, action_size, self.width, self.layers, bounded=self.error == "cross_entropy")

    def training_step(self, batch: TensorDict) -> dict[str, Tensor] | None:
        """The paper's Algorithm 1."""
        state, (actions, mask) = self.encoder(batch["observation"]), logged_chunk(batch)
        self.optimize("critic", self.critic_loss(state, batch))
        self.optimize("flow", self.flow_loss(state.detach(), actions, mask))
        if self.candidates is None:
            self.optimize("actor", self.actor_loss(state.detach(), torch.randn_like(actions.flatten(1))))
        self.target_critic.track(self.critic)
        return td_errors(batch)

    def critic_loss(self, state: Tensor, batch: TensorDict) -> Tensor:
        """mean (Q_i(s, a) − y)², with y = r + γ(1 − terminated)·Q̄(s′, μ_ω(s′, z)) and z ∼ N(0, I).

        For a chunk, y = Σ_k γᵏ·r_k + γᴴ(1 − terminated)·Q̄ at the state after it.
        """
        action = logged_chunk(batch)[0].flatten(1)
        with torch.no_grad():
            next_state = self.encoder(batch["next", "observation"])
            if self.target_candidates is None:
                next_action = self.actor(next_state, torch.randn_like(action)).clamp(-1, 1)
            else:
                next_action = self.best_of(self.target_candidates)(next_state)
            next_value = _combined(self.target_critic(next_state, next_action), self.target_value)
            target = td_target(batch, next_value, self.discount, lambda reward: reward + self.reward_shift)
        if self.error == "squared":
            errors = self.critic(state, action) - target
            losses = errors.square()
        else:
            logits = self.critic.outputs(state, action)
            errors, losses = logits.sigmoid() - target, softplus(logits) - target * logits
        if self.candidates is not None:
            self.record(q=errors + target)
        return td_mean(batch, losses.mean(0), errors)

    def flow_loss(self, state: Tensor, actions: Tensor, mask: Tensor) -> Tensor:
        """mean (v_θ(t, s, x_t) − (a − x₀))², on the line x_t from noise x₀ to the data's actions a `[B, H, A]`."""
        return (flow_errors(self.flow, state, actions.flatten(1)).view_as(actions) * mask[..., None]).mean()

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
        return follow_flow(self.flow, state, noise, self.flow_steps).clamp(-1, 1)

    def best_of(self, count: int) -> BestOf:
        return BestOf(count, self.flow, self.flow_steps, self.critic, self.target_value)

    def unused_settings(self) -> dict[str, str]:
        given = {"alpha": self.alpha != ALPHA, "normalize_q": self.normalize_q}
        unused = [name for name, is_given in given.items() if is_given and self.candidates]
        return super().unused_settings() | dict.fromkeys(unused, "model.candidates takes the actor's place")

    def critic_value(self, step: TensorDict) -> Tensor:
        return self.critic(self.encoder(step["observation"]), logged_chunk(step)[0].flatten(1)).mean(0)[:, 0]

    def critic_rewards(self, episode: TensorDict) -> Tensor:
        return episode["reward"] + self.reward_shift

    def measure_dataset(self, dataset: Any) -> None:
        self.encoder.fit(dataset)
        self._has_dataset = True
        for part in dataset.episodes.parts() if self.error == "cross_entropy" else ():
            rewards = part.rewards + self.reward_shift
            require(
                ((rewards >= 0) & (rewards <= part.flags()[0])).all(),
                "model.error=cross_entropy needs rewards that are 0, or at a termination at most 1, and those of "
                f"{dataset.dataset} are not.\nSet data.rewards so that they are, or set model.error=squared.",
            )

    def on_train_start(self) -> None:
        require(
            self.error == "squared" or self._has_dataset, "model.error=cross_entropy is only for runs with a dataset."
        )

    def optimizations(self) -> dict[str, Optimization]:
        def adam(weights: Iterable[Any]) -> Optimization:
            return Optimization(torch.optim.Adam(weights, self.lr, fused=True), schedule=self.schedule)

        return {
            "critic": adam(self.groups([*self.critic.parameters(), *self.encoder.parameters()])),
            "flow": adam(self.flow.parameters()),
        } | ({} if self.candidates else {"actor": adam(self.actor.parameters())})

    def policy(self) -> FQLPolicy:
        actor = self.best_of(self.candidates) if self.candidates else self.actor
        return FQLPolicy(self.spec, actor, self.encoder, self.chunk)
