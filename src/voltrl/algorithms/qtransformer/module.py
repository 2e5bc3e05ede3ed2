"""Q-Transformer (Chebotar et al., 2023): each dimension of an action is one step of a longer decision process.

A batch is `[B, T]` steps around the one being learned, which is at index L − 1, after its history. With a chunk of
H actions, A counts the dimensions of all of them.
"""

from collections.abc import Iterable
from functools import partial
from typing import Annotated, Any, Literal

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from voltrl.algorithms.qtransformer.film import FiLMConv, LateFiLM
from voltrl.algorithms.qtransformer.networks import QNetwork, States, ValueScale
from voltrl.algorithms.qtransformer.policy import ActionTokens, QTransformerPolicy
from voltrl.core import Optimization, Spec, Tree, logged_chunk, map_tree
from voltrl.encoders import NO_IMAGE, EncoderAlgorithm, ObservationEncoder, Shape
from voltrl.errors import require
from voltrl.functional import NEVER, n_step_return, warmup_cosine
from voltrl.limits import (
    AtLeast,
    Fraction,
    Horizon,
    Layers,
    Limit,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveInt,
    Width,
)
from voltrl.nn import Standardizer, Target

IMAGE_TOKENS = 4
IGNORED = -100  # as a label of `cross_entropy`


class QTransformerBase(EncoderAlgorithm):
    """The network, its inputs and its optimiser, which both objectives share. See also `EncoderAlgorithm`.

    Args:
        bins: K, the number of bins for each dimension of a continuous action. A choice has a bin for each option.
        history: L, the number of states that the network sees.
        chunk: H. The policy chooses so many actions at once, as one row of tokens.
        width, layers, heads: The transformer's width, its number of layers, and its number of attention heads.
        dropout: The transformer's dropout rate.
        dueling: The head has one stream for the state's value, and one for the bins' advantages.
        step_embeddings: So many of an episode's first steps have an embedding of their own. Later ones share the last.
        rotary_base: The base of the rotary position embedding.
        standardize: Standardise states with the dataset's mean and deviation.
        ignored_inputs: Positions in the state's vector that the network does not see. In smooth data, a policy that
            sees its own velocities learns to repeat them, and not to aim.
        lr, weight_decay: AdamW's peak learning rate, and its weight decay.
        warmup_fraction: The share of the run over which the rate rises, before its cosine decay.
        max_grad_norm: The gradient's norm is clipped to this.
        exploration: T. When the policy explores, it draws bins in proportion to Q^(1/T). At 0 it takes the best.
        temperature: The same T for evaluation, and the least for exploring. The best bins can hold a robot still for
            ever, and draws free it.
        image_tokens: The number of tokens that each image becomes.
        random_shift: In an update, each image moves by up to so many pixels. None is 1/21 of its side.
    """

    own_encoder = "convolutions with FiLM and TokenLearner"
    is_classifier = False
    calibrated: Tensor
    lookahead: int
    """Steps after the one being learned that the loss reads."""

    def __init__(
        self,
        spec: Spec,
        *,
        bins: Annotated[int, AtLeast(2), Limit(65_536)] = 32,
        history: Annotated[PositiveInt, Limit(4096)] = 1,
        chunk: Horizon = 1,
        width: Width = 64,
        layers: Layers = 2,
        heads: PositiveInt = 4,
        dropout: Fraction = 0.1,
        dueling: bool = False,
        step_embeddings: Annotated[PositiveInt, Limit(10**6)] = 1000,
        rotary_base: Positive = 10_000.0,
        standardize: bool = True,
        ignored_inputs: list[NonNegativeInt] | None = None,
        lr: Positive = 1e-3,
        weight_decay: Fraction = 1e-4,
        warmup_fraction: Fraction = 0.1,
        max_grad_norm: Positive | None = 1.0,
        exploration: Fraction = 0.0,
        temperature: Fraction = 0.0,
        image_tokens: Annotated[PositiveInt, Limit(1000)] = IMAGE_TOKENS,
        random_shift: NonNegativeInt | None = None,
        **encoding: Any,
    ) -> None:
        super().__init__(spec, **encoding)
        bins = bins if spec.action.continuous else max(spec.action.choices)
        require(
            width % (2 * heads) == 0,
            f"model.width={width} must be a multiple of {2 * heads}, which is twice heads={heads}.",
        )
        self.chunk, self.lookahead = chunk, chunk - 1
        self.history, self.standardize = history, standardize
        self.exploration, self.temperature = exploration, temperature
        self.lr, self.weight_decay, self.image_tokens = lr, weight_decay, image_tokens
        self.warmup_fraction, self.max_grad_norm = warmup_fraction, max_grad_norm
        self.tokens, cameras = ActionTokens(self.spec, bins, chunk), partial(self.image_network, image_tokens, width)
        self.network = self.build_network(
            ObservationEncoder(self.spec, self.encoding, shift=random_shift, image_network=cameras, conditioned=True),
            self.tokens.length,
            self.tokens.bins,
            history=history,
            width=width,
            layers=layers,
            heads=heads,
            dropout=dropout,
            dueling=dueling,
            step_embeddings=step_embeddings,
            rotary_base=rotary_base,
            marks_dimensions=chunk > 1,
            is_classifier=self.is_classifier,
        )
        self.state_scale = Standardizer(self.network.encoder.vector_size, ignored_inputs or ())
        self.register_buffer("calibrated", torch.tensor(False))

    def build_network(self, encoder: ObservationEncoder, action_size: int, bins: int, **sizes: Any) -> QNetwork:
        return QNetwork(encoder, action_size, bins, **sizes)

    def image_network(self, tokens: int, width: int, shape: Shape) -> torch.nn.Module:
        encoding, texts = self.encoding, sum(space.kind == "text" for space in self.spec.parts.values())
        text_size = texts and texts * encoding.text.size
        if encoding.encoder == "auto":
            return encoding.adopt(FiLMConv(shape, text_size, tokens, width))
        return LateFiLM(encoding.image_network(shape, tokens * width, normalized=True), tokens * width, text_size)

    def unused_settings(self) -> dict[str, str]:
        is_unused = self.image_tokens != IMAGE_TOKENS and not self.network.encoder.images
        return super().unused_settings() | ({"image_tokens": NO_IMAGE} if is_unused else {})

    def calibrate(self, states: Iterable[Tensor]) -> None:
        """Fit the state scale to a dataset's vectors, given in chunks."""
        if self.standardize and self.network.encoder.vector_size:
            self.state_scale.fit(states)
        self.calibrated.fill_(True)

    def history_at(self, batch: TensorDict, ahead: Tensor | None = None) -> tuple[States, Tensor]:
        """The states `[B, L]` and step number `[B]` at the step being learned, or `ahead` steps after it."""
        step = batch["step_count"][:, self.history - 1, 0]
        return self.network.read(
            self.observed_at(batch, ahead), self.state_scale
        ), step if ahead is None else step + ahead

    def observed_at(self, batch: TensorDict, ahead: Tensor | None) -> Tree:
        def frames(_: Any, first: Tensor, later: Tensor) -> Tensor:
            if ahead is None:
                return first[:, : self.history]
            rows, offsets = (torch.arange(size, device=ahead.device) for size in (len(ahead), self.history))
            joined = torch.cat([first[:, : self.history], later[:, self.history - 1 :]], 1)
            return joined[rows[:, None], ahead[:, None] + offsets]

        return map_tree(frames, self.spec.observation, batch["observation"], batch["next", "observation"])

    def logged_bins(self, batch: TensorDict) -> Tensor:
        """The bins of the actions from the step being learned onwards, by chunks: `[B, chunks, A]`."""
        return self.tokens.of(batch["action"][:, self.history - 1 :]).reshape(len(batch), -1, self.tokens.length)

    def known_steps(self, batch: TensorDict) -> Tensor:
        """`[B, H]`. An episode's last action repeats to fill a chunk. That stands only after a termination."""
        steps = slice(self.history - 1, self.history - 1 + self.chunk)
        return batch["mask"][:, steps] | batch["next", "terminated"][:, steps].any(1)

    def allowed_at(self, batch: TensorDict, ahead: Tensor | None = None) -> list[Tensor]:
        """The bins that exist and that the step's mask allows, as arguments for `best_values`: none if all do."""
        allowed = self.tokens.allowed(self.observed_at(batch, ahead) if self.spec.has_mask else None)
        return [] if allowed is None else [allowed[:, -1] if self.spec.has_mask else allowed]

    def optimizations(self) -> dict[str, Optimization]:
        groups = self.groups(self.network.parameters())
        optimizer = torch.optim.AdamW(groups, self.lr, weight_decay=self.weight_decay, fused=True)
        schedule = partial(warmup_cosine, warmup_fraction=self.warmup_fraction)
        return {"network": Optimization(optimizer, self.max_grad_norm, schedule)}

    def policy(self) -> QTransformerPolicy:
        parts = self.spec, self.network, self.state_scale
        return QTransformerPolicy(*parts, self.exploration, self.tokens, self.temperature)


class QTransformerBC(QTransformerBase):
    """Behaviour cloning: the logits classify each dimension's logged bin, given the bins before it."""

    is_classifier = True

    def training_step(self, batch: TensorDict) -> None:
        self.optimize("network", self.loss(batch))

    def loss(self, batch: TensorDict) -> Tensor:
        bins = self.logged_bins(batch)[:, 0]
        logits = self.network(*self.history_at(batch), bins[:, :-1])
        logits = logits.where(self.tokens.exists, NEVER) if self.tokens.is_ragged else logits
        is_known = self.known_steps(batch).repeat_interleave(self.tokens.length // self.chunk, 1)
        return cloning_loss(logits, bins.where(is_known, IGNORED))


class QTransformer(QTransformerBase):
    """Conservative Q-learning, with Q = sigmoid(logits). Also takes the arguments of `QTransformerBase`.

    Args:
        discount: γ, the factor by which each later reward counts less.
        conservative_weight: α, the weight that pulls the bins that were not logged towards 0. High values come close to
            cloning.
        error: The paper's is `squared`. `cross_entropy` has the same minimum, and its gradient does not fade where Q is
            near 0, as it is under sparse rewards.
        monte_carlo_floor: Never aim below the return that the logged episode went on to get.
        n_step: A target adds up the rewards of so many actions, or chunks of actions, before it bootstraps.
        skip_dimensions: The paper's n-step return. Every dimension takes the last one's target, which is biased towards
            the logged actions, and spreads values A times as fast.
        target_rate: τ. In each update, the target networks move this share of the way to the trained ones.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        discount: Fraction = 0.99,
        conservative_weight: NonNegative = 1.0,
        error: Literal["squared", "cross_entropy"] = "squared",
        monte_carlo_floor: bool = True,
        n_step: Horizon = 1,
        skip_dimensions: bool = False,
        target_rate: Fraction = 0.01,
        **network_and_optimizer: Any,
    ) -> None:
        super().__init__(spec, **network_and_optimizer)
        self.discount, self.conservative_weight, self.error = discount, conservative_weight, error
        self.monte_carlo_floor, self.n_step, self.skip_dimensions = monte_carlo_floor, n_step, skip_dimensions
        self.lookahead = (n_step + skip_dimensions) * self.chunk - 1
        self.target_network = Target(self.network, target_rate)
        self.value_scale = ValueScale(discount)

    def training_step(self, batch: TensorDict) -> None:
        self.optimize("network", self.loss(batch))
        self.target_network.track(self.network)

    def loss(self, batch: TensorDict) -> Tensor:
        """½·mean (Q_i(b_i) − y_i)² + ½·α·mean over the other bins of Q_i(b)². A cut chunk counts as 0."""
        history, bins = self.history_at(batch), self.logged_bins(batch)
        logits = self.network(*history, bins[:, 0, :-1])
        logged = logits.take_along_dim(bins[:, 0, :, None], -1).squeeze(-1)
        is_whole = self.known_steps(batch)[:, -1:]
        td = (is_whole * self.errors(logged, self.targets(batch, history, bins))).mean()
        from_zero = self.errors(logits, 0.0)
        from_zero = from_zero * self.tokens.exists if self.tokens.is_ragged else from_zero
        conservative = self.tokens.mean_of_others(is_whole * (from_zero.sum(-1) - self.errors(logged, 0.0)))
        self.record(td=td, conservative=conservative, logged_q=logged.sigmoid())
        return (td + self.conservative_weight * conservative) / 2

    def errors(self, logits: Tensor, targets: Tensor | float) -> Tensor:
        """(Q − y)², or in its place the cross-entropy −y·log Q − (1 − y)·log(1 − Q)."""
        if self.error == "squared":
            return (logits.sigmoid() - targets).square()
        return softplus(logits) - targets * logits

    @torch.no_grad()
    def targets(self, batch: TensorDict, history: tuple[States, Tensor], bins: Tensor) -> Tensor:
        """y, `[B, A]`. Reward and discount apply at the last dimension; each other aims at the best of the next."""
        now = self.history - 1
        summed = slice(now, now + self.n_step * self.chunk)
        mask, terminated = batch["mask"][:, summed], batch["next", "terminated"][:, summed, 0]
        rewards = self.value_scale.rewards(batch["next", "reward"][:, summed, 0], terminated)
        bootstrap = self.next_value(batch, mask.sum(1), bins)
        targets = n_step_return(rewards, terminated, mask, bootstrap, self.discount)[:, None]
        if not self.skip_dimensions and self.network.action_size > 1:
            targets = torch.cat(
                [self.best_values(history, bins[:, 0, :-1], *self.allowed_at(batch))[:, 1:], targets], 1
            )
        if self.monte_carlo_floor:
            floor = self.value_scale.returns(batch["return_to_go"][:, now], batch["tail_discount"][:, now])
            self.record(floored_targets=floor[:, None] > targets)
            targets = targets.maximum(floor[:, None])
        self.record(clamped_targets=(targets < 0) | (targets > 1))
        return targets.clamp(0, 1).expand(-1, self.network.action_size)

    def next_value(self, batch: TensorDict, ahead: Tensor, bins: Tensor) -> Tensor:
        """The value `ahead` steps on, `[B]`: the best of the first dimension.

        With `skip_dimensions` it is the best of the last, after the bins logged there, unless the episode has ended.
        No action is taken after a time limit, so that step's embedding is never trained. The last step's stands in.
        """
        states, step = self.history_at(batch, ahead)
        truncated = batch["next", "truncated"][:, self.history - 1 :, 0].take_along_dim(ahead[:, None] - 1, 1)
        history = states, step - truncated[:, 0].long()
        if not self.skip_dimensions:
            return self.best_values(history, bins[:, 0, :0], *self.allowed_at(batch, ahead))[:, 0]
        best = self.best_values(history, bins[:, -1, :-1], *self.allowed_at(batch, ahead))
        return torch.where(batch["mask"][:, -1], best[:, -1], best[:, 0])

    def critic_value(self, step: TensorDict) -> Tensor:
        """Q of the last dimension, in the task's units."""
        state, bins = step["next", "state"], self.tokens.of(logged_chunk(step)[0]).flatten(1)
        logits = self.network(state["states"], state["step"] - 1, bins[:, :-1])[:, -1]
        return self.value_scale.minimum + self.value_scale.span * logits.gather(1, bins[:, -1:])[:, 0].sigmoid()

    def best_values(self, history: tuple[States, Tensor], prefix: Tensor, allowed: Tensor | None = None) -> Tensor:
        """max_b Q̄ over the allowed bins, for each dimension up to the one after `prefix`."""
        logits = self.target_network(*history, prefix)
        logits = logits if allowed is None else logits.where(allowed[..., : logits.shape[1], :], NEVER)
        return logits.amax(-1).sigmoid()


def cloning_loss(logits: Tensor, bins: Tensor) -> Tensor:
    """Cross-entropy of logits `[B, A, K]` against bins `[B, A]`, averaged over both."""
    return cross_entropy(logits.flatten(0, 1), bins.flatten())
