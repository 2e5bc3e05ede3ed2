"""Behaviour cloning (Pomerleau, 1988) predicts the dataset's action, and never looks at a reward."""

from typing import Annotated, Any

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.core import ChunkPolicy, Discrete, Optimization, Spec, Tree, logged_chunk
from voltrl.encoders import EncoderAlgorithm, ObservationEncoder, StandardizedEncoder
from voltrl.errors import require
from voltrl.functional import Joint, flow_errors, follow_flow
from voltrl.limits import Horizon, Layers, Limit, NonNegativeInt, Positive, PositiveInt, Width
from voltrl.nn import mlp


class BCPolicy(ChunkPolicy):
    """Takes the predicted amounts, and the likeliest option of each choice. When exploring, it draws the options."""

    def __init__(self, spec: Spec, encoder: ObservationEncoder, width: int, layers: int, chunk: int = 1) -> None:
        super().__init__(spec, chunk)
        self.encoder, self.sizes = encoder, [spec.action.continuous, sum(spec.action.choices)]
        self.network = mlp(encoder.size, width, layers, chunk * sum(self.sizes))

    def predict(self, observation: Tree) -> tuple[Tensor, Joint | None]:
        """Return the actions' continuous parts `[B·H, C]`, and the distribution of their choices if they have any."""
        amounts, logits = self.network(self.encoder(observation)).reshape(-1, sum(self.sizes)).split(self.sizes, -1)
        choices = self.spec.action.choices
        return amounts.tanh(), Joint(None, logits, choices, self.spec.action_mask(observation)) if choices else None

    def losses(self, observation: Tree, actions: Tensor) -> Tensor:
        """mean (π(s) − a)² over the continuous parts of an action, plus the cross-entropy of its choices, `[B·H]`."""
        amounts, choices = self.predict(observation)
        action, count = actions.reshape(len(amounts), -1), amounts.shape[-1]
        loss = (amounts - action[:, :count]).square().sum(-1) / max(1, count)
        return loss if choices is None else loss - choices.log_prob(action)

    def choose(self, step: TensorDict, state: TensorDict, *, explore: bool) -> Tensor:
        action, choices = self.predict(step["observation"])
        if choices is not None:
            action = torch.cat([action, choices.sample() if explore else choices.mode], -1)
        action = action[:, 0].long() if isinstance(self.spec.action, Discrete) else action
        return action.unflatten(0, (-1, self.chunk))


class FlowPolicy(ChunkPolicy):
    """Draws from a flow, in evaluation too. Of several modes in the data it takes one, and not their mean."""

    def __init__(
        self, spec: Spec, encoder: ObservationEncoder, width: int, layers: int, chunk: int, steps: int
    ) -> None:
        super().__init__(spec, chunk)
        require(
            not spec.action.choices, f"A flow needs continuous actions, and not {spec.action}. Set model.flow=false."
        )
        self.encoder, self.steps, self.size = encoder, steps, chunk * spec.action.size
        self.network = mlp(encoder.size + self.size + 1, width, layers, self.size)

    def velocity(self, *inputs: Tensor) -> Tensor:
        return self.network(torch.cat(inputs, -1))

    def losses(self, observation: Tree, actions: Tensor) -> Tensor:
        """The error of flow matching for each action, `[B·H]`."""
        errors = flow_errors(self.velocity, self.encoder(observation), actions.flatten(1))
        return errors.view_as(actions).mean(-1).flatten()

    def choose(self, step: TensorDict, state: TensorDict, *, explore: bool) -> Tensor:
        features = self.encoder(step["observation"])
        noise = torch.randn(features.shape[0], self.size, device=features.device)
        return follow_flow(self.velocity, features, noise, self.steps).clamp(-1, 1).unflatten(1, (self.chunk, -1))


class BC(EncoderAlgorithm):
    """It also takes the arguments of `EncoderAlgorithm`.

    Args:
        width, layers: The width and the number of the MLP's hidden layers.
        lr: Adam's learning rate.
        chunk: H. The policy chooses so many actions at once.
        flow: Fits the actions' whole distribution with a flow, in place of their mean.
        flow_steps: The steps of Euler's method that take noise to an action.
        standardize: Scales the observation's vectors by the dataset's mean and deviation.
        random_shift: In an update, each image moves by up to so many pixels. None is 1/21 of its side.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        width: Width = 256,
        layers: Layers = 2,
        lr: Positive = 3e-4,
        chunk: Horizon = 1,
        flow: bool = False,
        flow_steps: Annotated[PositiveInt, Limit(1000)] = 10,
        standardize: bool = True,
        random_shift: NonNegativeInt | None = None,
        **encoding: Any,
    ) -> None:
        super().__init__(spec, **encoding)
        self.lr, self.chunk = lr, chunk
        options: dict[str, Any] = {"standardize": standardize, "normalized": True, "shift": random_shift}
        self.encoder = StandardizedEncoder(self.spec, self.encoding, **options)
        self.actor = self.build_actor(width, layers, flow_steps if flow else None)

    def build_actor(self, width: int, layers: int, flow_steps: int | None) -> BCPolicy | FlowPolicy:
        network = (self.spec, self.encoder, width, layers, self.chunk)
        return FlowPolicy(*network, flow_steps) if flow_steps else BCPolicy(*network)

    def training_step(self, batch: TensorDict) -> None:
        self.optimize("actor", self.cloning_loss(batch))

    def cloning_loss(self, batch: TensorDict) -> Tensor:
        actions, mask = logged_chunk(batch)
        return (self.actor.losses(batch["observation"], actions) * mask.flatten()).mean()

    def measure_dataset(self, dataset: Any) -> None:
        self.encoder.fit(dataset)

    def optimizations(self) -> dict[str, Optimization]:
        return {"actor": Optimization(torch.optim.Adam(self.groups(self.parameters()), self.lr, fused=True))}

    def policy(self) -> ChunkPolicy:
        return self.actor
