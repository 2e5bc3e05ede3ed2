"""Behaviour cloning (Pomerleau, 1988) predicts the dataset's action, and never looks at a reward."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.core import Discrete, Optimization, Policy, Spec
from voltrl.encoders import EncoderAlgorithm, ObservationEncoder, StandardizedEncoder
from voltrl.functional.distributions import Joint
from voltrl.limits import Layers, NonNegativeInt, Positive, Width
from voltrl.nn import mlp
from voltrl.system.tree import Tree


class BCPolicy(Policy):
    """Takes the predicted amounts, and the likeliest option of each choice. When exploring, it draws the options."""

    def __init__(self, spec: Spec, encoder: ObservationEncoder, width: int, layers: int) -> None:
        super().__init__(spec)
        self.encoder, self.sizes = encoder, [spec.action.continuous, sum(spec.action.choices)]
        self.network = mlp(encoder.size, width, layers, sum(self.sizes))

    def predict(self, observation: Tree) -> tuple[Tensor, Joint | None]:
        """Return the action's continuous parts `[B, C]`, and the distribution of its choices if it has any."""
        amounts, logits = self.network(self.encoder(observation)).split(self.sizes, -1)
        choices = self.spec.action.choices
        return amounts.tanh(), Joint(None, logits, choices, self.spec.action_mask(observation)) if choices else None

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        action, choices = self.predict(step["observation"])
        if choices is not None:
            action = torch.cat([action, choices.sample() if explore else choices.mode], -1)
        action = action[:, 0].long() if isinstance(self.spec.action, Discrete) else action
        return TensorDict({"action": action}, step.shape), state


class BC(EncoderAlgorithm):
    """It also takes the arguments of `EncoderAlgorithm`.

    Args:
        width, layers: The width and the number of the MLP's hidden layers.
        lr: Adam's learning rate.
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
        standardize: bool = True,
        random_shift: NonNegativeInt | None = None,
        **encoding: Any,
    ) -> None:
        super().__init__(spec, **encoding)
        self.lr = lr
        options: dict[str, Any] = {"standardize": standardize, "normalized": True, "shift": random_shift}
        self.encoder = StandardizedEncoder(self.spec, self.encoding, **options)
        self.actor = BCPolicy(self.spec, self.encoder, width, layers)

    def training_step(self, batch: TensorDict) -> None:
        self.optimize("actor", self.cloning_loss(batch))

    def cloning_loss(self, batch: TensorDict) -> Tensor:
        """mean (π(s) − a)² over the continuous parts of the action, plus the cross-entropy of its choices."""
        amounts, choices = self.actor.predict(batch["observation"])
        action, count = batch["action"].reshape(len(batch), -1), amounts.shape[-1]
        loss = (amounts - action[:, :count]).square().sum(-1) / max(1, count)
        return (loss if choices is None else loss - choices.log_prob(action)).mean()

    def measure_dataset(self, dataset: Any) -> None:
        self.encoder.fit(dataset)

    def optimizations(self) -> dict[str, Optimization]:
        return {"actor": Optimization(torch.optim.Adam(self.groups(self.parameters()), self.lr, fused=True))}

    def policy(self) -> BCPolicy:
        return self.actor
