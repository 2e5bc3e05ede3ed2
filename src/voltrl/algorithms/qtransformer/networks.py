"""The transformer that scores one action dimension at a time.

Shapes: B batch, L history, S state size, A action dimensions, K bins, H width.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid, scaled_dot_product_attention, silu

from voltrl.core import Tree
from voltrl.encoders import Inputs, ObservationEncoder
from voltrl.functional import NEVER, MaskedCategorical, draw_category
from voltrl.nn import Float32Linear

KeysValues = tuple[Tensor, Tensor]
States = Tensor | Inputs
"""States are features `[B, L, S]`. With images they are `Inputs`, because each network has its own convolutions."""


def attention_mask(history: int, action_size: int) -> Tensor:
    """Who sees whom, `[L + A − 1, L + A − 1]`: everyone sees the states, and an action token those up to itself."""
    position = torch.arange(history + action_size - 1)
    return (position < history) | (position <= position[:, None])


def rotary_angles(tokens: int, head_size: int, base: float) -> Tensor:
    """`[tokens, d]`. Coordinate j pairs with j + d/2, and both turn by position × base^(−2j/d)."""
    frequencies = base ** (-torch.arange(0, head_size, 2) / head_size)
    return torch.outer(torch.arange(tokens), frequencies).repeat(1, 2)


class Block(nn.Module):
    """Pre-norm attention with rotary positions, then a gated feed-forward layer."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.attention_norm = nn.RMSNorm(width, eps=1e-6)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.feedforward_norm = nn.RMSNorm(width, eps=1e-6)
        self.gate_up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(
        self, tokens: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None, unread: int = 0
    ) -> tuple[Tensor, KeysValues]:
        """`sin` has its first half negated. The first `unread` tokens give keys and values, and no output."""
        projected = self.query_key_value(self.attention_norm(tokens)).unflatten(-1, (3, self.heads, -1))
        query_key, value = projected.permute(2, 0, 3, 1, 4).split([2, 1])  # [2 and 1, B, heads, tokens, d]
        first, second = query_key.chunk(2, -1)
        query, key = (query_key * cos).add_(torch.cat([second, first], -1) * sin).to(value.dtype)
        value = value.squeeze(0)
        attended = scaled_dot_product_attention(query, key, value, mask, self.dropout if self.training else 0.0)
        if unread:
            tokens, attended = tokens[:, unread:], attended[:, :, unread:]
        tokens = tokens + self.attention_out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.feedforward_norm(tokens)).chunk(2, -1)
        return tokens + self.down(silu(gate) * up), (key, value)

    def decoder(self, past: KeysValues | None) -> Callable[[Tensor, Tensor], Tensor]:
        """Return `forward` for one token `[B, H]` at a time, given its rotation `[d, d]`. It keeps keys and values.

        For one observation the time goes into calls and not into arithmetic, so this makes as few as it can.
        """
        attention_norm, project, attention_out = (
            self.attention_norm.forward,
            self.query_key_value.forward,
            self.attention_out.forward,
        )
        feedforward_norm, gate_up, down = self.feedforward_norm.forward, self.gate_up.forward, self.down.forward
        heads = self.heads

        def step(token: Tensor, rotation: Tensor) -> Tensor:
            nonlocal past
            projected = project(attention_norm(token)).view(-1, 3 * heads, 1, rotation.shape[0])
            (query, key, _), value = (projected @ rotation).chunk(3, 1), projected.narrow(1, 2 * heads, heads)
            past = (key, value) if past is None else (torch.cat([past[0], key], 2), torch.cat([past[1], value], 2))
            token = token + attention_out(scaled_dot_product_attention(query, *past).flatten(1))
            gate, up = gate_up(feedforward_norm(token)).chunk(2, -1)
            return token + down(silu(gate) * up)

        return step


class DuelingHead(nn.Module):
    """value + advantage − mean advantage."""

    def __init__(self, width: int, bins: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, 2 * width)
        self.value = Float32Linear(2 * width, 1)
        self.advantage = Float32Linear(2 * width, bins)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = silu(self.hidden(tokens))
        advantage = self.advantage(hidden)
        return self.value(hidden) + advantage - advantage.mean(-1, keepdim=True)


class QNetwork(nn.Module):
    """Reads L states, then the bins chosen so far, and gives K logits for the next action dimension.

    A state is one token for its vector, after the tokens that the `encoder` makes of its images. With
    `marks_dimensions`, a bin's token also has an embedding of its dimension, as the long rows of a chunk need.
    The logits are those of Q, or if it `is_classifier`, those of the bins' probabilities, which then stand for Q.
    """

    cos: Tensor
    sin: Tensor
    mask: Tensor
    rotations: Tensor

    def __init__(
        self,
        encoder: ObservationEncoder,
        action_size: int,
        bins: int,
        *,
        history: int,
        width: int,
        layers: int,
        heads: int,
        dropout: float,
        dueling: bool,
        step_embeddings: int,
        rotary_base: float,
        marks_dimensions: bool = False,
        is_classifier: bool = False,
    ) -> None:
        super().__init__()
        self.action_size, self.bins, self.history, self.is_classifier = action_size, bins, history, is_classifier
        vector_size = encoder.size - encoder.image_size
        self.tokens_per_state = encoder.image_size // width + bool(vector_size)
        self.state_tokens = history * self.tokens_per_state
        self.state_embedding = nn.Linear(vector_size, width) if vector_size else None
        self.step_embedding = nn.Embedding(step_embeddings, width)
        self.bin_embedding = nn.Embedding(bins, width)
        self.dimension_embedding = nn.Embedding(action_size - 1, width) if marks_dimensions else None
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.head = DuelingHead(width, bins) if dueling else Float32Linear(width, bins)
        angles = rotary_angles(self.state_tokens + action_size - 1, width // heads, rotary_base)
        sin = angles.sin().chunk(2, 1)[0]
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", torch.cat([-sin, sin], 1), persistent=False)
        unit, last = torch.eye(width // heads), slice(-action_size, None)
        rotations = unit * self.cos[last, None] + unit.roll(len(unit) // 2, 1) * self.sin[last, None]
        self.register_buffer("rotations", rotations, persistent=False)  # of the last state's token, and those after it
        self.register_buffer("mask", attention_mask(self.state_tokens, action_size), persistent=False)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
            if isinstance(module, nn.Linear):
                nn.init.zeros_(module.bias)
        self.encoder = encoder  # it keeps the weights that it came with

    def read(self, observation: Tree, scale: Callable[[Tensor], Tensor]) -> States:
        """Prepare observations for this network and its copies alike. `scale` is applied to their vector."""
        inputs = self.encoder.split(observation)
        inputs = inputs if inputs.vector is None else inputs._replace(vector=scale(inputs.vector))
        return inputs if inputs.images else self.encoder.join(inputs)

    def encode(self, states: States) -> Tensor:
        return states if isinstance(states, Tensor) else self.encoder.join(states)

    def forward(self, states: States, step: Tensor, prefix: Tensor) -> Tensor:
        """Logits `[B, P + 1, K]`, in which row i depends on the states and on the first i bins only.

        `states` is `[B, L, S]`, `step` is the newest one's number in its episode, `[B]`, and `prefix` is `[B, P < A]`.
        """
        chosen = self.bin_embedding(prefix)
        if self.dimension_embedding is not None:
            chosen = chosen + self.dimension_embedding.weight[: prefix.shape[1]]
        tokens = torch.cat([self._state_tokens(states, step), chosen], 1)
        return self.head(self.norm(self._attend(tokens)[0]))

    def greedy(
        self, states: Tensor, step: Tensor, exploration: float = 0.0, allowed: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The best bin of each dimension in turn, `[B, A]`, and the logits that it was chosen from, `[B, A, K]`.

        Keys and values are cached, so each token passes through the network once. With an `exploration` T, a dimension
        draws its bin in proportion to Q^(1/T) instead, and the later ones respond to that. Only bins that are
        `allowed`, `[B, A, K]` or `[A, K]`, are chosen.
        """
        tokens = self._state_tokens(states, step)
        cache: list[KeysValues | None] = [None] * len(self.blocks)
        if self.state_tokens > 1:  # they see each other, so they go through together
            tokens, cache = self._attend(tokens)
        token, decoders = (
            tokens[:, 0],
            [cast(Block, block).decoder(past) for block, past in zip(self.blocks, cache, strict=True)],
        )
        norm, head, embed, marks = (
            self.norm.forward,
            self.head.forward,
            self.bin_embedding.forward,
            self.dimension_embedding,
        )
        rows: list[Tensor] = []
        bins: list[Tensor] = []
        for dimension, rotation in enumerate(self.rotations.unbind()):
            if dimension:
                token = embed(bins[-1]) if marks is None else embed(bins[-1]) + marks.weight[dimension - 1]
            for decode in decoders if dimension or self.state_tokens == 1 else ():
                token = decode(token, rotation)
            rows.append(head(norm(token)))
            scores = logsigmoid(rows[-1]) if exploration and not self.is_classifier else rows[-1]
            bins.append(_choose(scores, exploration, None if allowed is None else allowed[..., dimension, :]))
        return torch.stack(bins, 1), torch.stack(rows, 1)

    def _state_tokens(self, states: States, step: Tensor) -> Tensor:
        """States from before the episode count as zeros at step 0. Steps past the table share its last entry."""
        steps = step[:, None] + torch.arange(1 - self.history, 1, device=step.device)
        embedded_steps = self.step_embedding(steps.clamp(0, self.step_embedding.num_embeddings - 1))
        features, split = self.encode(states) * (steps >= 0)[..., None], self.encoder.image_size
        if self.state_embedding is not None and not split:
            return self.state_embedding(features) + embedded_steps
        if self.state_embedding is not None:
            features = torch.cat([features[..., :split], self.state_embedding(features[..., split:])], -1)
        return (features.unflatten(-1, (self.tokens_per_state, -1)) + embedded_steps[:, :, None]).flatten(1, 2)

    def _attend(self, tokens: Tensor) -> tuple[Tensor, list[KeysValues | None]]:
        """Pass tokens through the blocks. Of the state tokens, only the last has an output."""
        count = tokens.shape[1]
        mask = self.mask[:count, :count] if count > self.state_tokens else None  # or all see all
        cos, sin, cache = self.cos[:count], self.sin[:count], []
        for index, block in enumerate(self.blocks):
            unread = self.state_tokens - 1 if index == len(self.blocks) - 1 else 0
            tokens, keys_values = block(tokens, cos, sin, mask, unread)
            cache.append(keys_values)
        return tokens, cache


def _choose(scores: Tensor, temperature: float, allowed: Tensor | None) -> Tensor:
    scores = scores if allowed is None else scores.where(allowed, NEVER)
    if not temperature:
        return scores.argmax(-1)
    if allowed is None:
        return draw_category((scores / temperature).softmax(-1))
    scores = scores - scores.amax(-1, keepdim=True)  # with the best at 0, no T takes all allowed bins below NEVER
    return MaskedCategorical(scores / temperature, allowed).sample()


class ValueScale(nn.Module):
    """Maps returns from [R_min, R_min + Δ] to the sigmoid's [0, 1], and rewards so that they add up to those."""

    minimum: Tensor
    span: Tensor

    def __init__(self, discount: float) -> None:
        super().__init__()
        self.discount = discount
        self.register_buffer("minimum", torch.tensor(0.0))
        self.register_buffer("span", torch.tensor(1.0))

    def fit(self, returns: Tensor) -> None:
        """Returns that differ only by rounding count as equal."""
        low, high = returns.aminmax()
        self.minimum.copy_(low)
        self.span.fill_(1.0 if low.isclose(high) else float(high - low))

    def returns(self, returns: Tensor, tail_discount: Tensor | float = 0.0) -> Tensor:
        """G̃ = (G − R_min)/Δ.

        An episode that was cut short had a future, whose weight is `tail_discount`. It is valued at R_min, because
        leaving it out would make G̃ too high for a floor where rewards are negative.
        """
        return (returns + (tail_discount - 1) * self.minimum) / self.span

    def rewards(self, rewards: Tensor, terminated: Tensor) -> Tensor:
        """r̃ = (r − R_min·(1 − γ(1 − d)))/Δ, so that G̃_t = r̃_t + γ(1 − d_t)·G̃_{t+1}."""
        return (rewards - self.minimum * (1 - self.discount * ~terminated)) / self.span
