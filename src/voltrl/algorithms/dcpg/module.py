"""These four methods change how PPO's critic is trained. `ppo/module.py` has the terms and settings that they share."""

from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor

from voltrl.algorithms.ppo.module import PolicyGradient
from voltrl.algorithms.ppo.networks import Scalar
from voltrl.core import Discrete, Spec, Tree
from voltrl.functional import draw_category
from voltrl.limits import NonNegative, Positive


class DAAC(PolicyGradient):
    """Decoupled Advantage Actor-Critic (Raileanu and Fergus, 2021): the actor learns advantages, and never values.

    Args:
        advantage_weight: The weight of the loss with which the actor predicts advantages.
        value_clip: The value gains nothing by moving further than this from V_old. None turns the clipping off.
    """

    shares_encoder, auxiliary_purpose = False, "the critic"

    def __init__(
        self, spec: Spec, *, advantage_weight: NonNegative = 0.25, value_clip: Positive | None = 0.2, **shared: Any
    ) -> None:
        super().__init__(spec, **shared)
        self.advantage_weight, self.value_clip = advantage_weight, value_clip
        self.advantage = Scalar(self.feature_size + spec.action.size)

    def policy_loss(self, batch: TensorDict) -> Tensor:
        """L_π + ¼(A(s, a) − Â)²"""
        features = self.network.features(batch["observation"])
        advantage = self.advantage(torch.cat([features, self.network.actor.as_vector(batch["action"])], -1))
        self.record(advantage_loss=(advantage_loss := F.mse_loss(advantage, batch["advantage"])), value=batch["value"])
        return self.surrogate_loss(features, batch) + self.advantage_weight * advantage_loss

    def auxiliary_loss(self, batch: TensorDict) -> Tensor:
        """L_Vclip"""
        return self.value_loss(self.value(batch["observation"]), batch, self.value_clip)

    def annotate(self, observation: Tree) -> dict[str, Tensor]:
        return {}


class PPG(PolicyGradient):
    """Phasic Policy Gradient (Cobbe et al., 2021): the critic is separate, and the actor learns values in phases.

    Args:
        policy_drift_weight: β_π, the weight that holds the policy still in the auxiliary phase.
    """

    shares_encoder, auxiliary_purpose = False, "the actor's value head"

    def __init__(self, spec: Spec, *, policy_drift_weight: NonNegative = 1.0, **shared: Any) -> None:
        super().__init__(spec, **shared)
        self.policy_drift_weight = policy_drift_weight
        self.auxiliary_value = Scalar(self.feature_size)

    def policy_loss(self, batch: TensorDict) -> Tensor:
        """L_π + L_V"""
        features, value = self.network(batch["observation"])
        return self.surrogate_loss(features, batch) + self.value_loss(value, batch)

    def auxiliary_loss(self, batch: TensorDict) -> Tensor:
        """½(V_aux − R)² + L_V + β_π·C_π"""
        features, value = self.network(batch["observation"])
        self.record(auxiliary_value_loss=(own := F.mse_loss(self.auxiliary_value(features), batch["target"]) / 2))
        return own + self.value_loss(value, batch) + self.policy_drift_weight * self.policy_drift(features, batch)


class DCPG(PolicyGradient):
    """Delayed-Critic Policy Gradient (Moon et al., 2022): the value learns rarely, and is held still in between.

    Args:
        value_drift_weight: β_V, the weight that holds the value still in the policy phase.
        policy_drift_weight: β_π, the weight that holds the policy still in the auxiliary phase.
    """

    auxiliary_purpose = "the critic"

    def __init__(
        self,
        spec: Spec,
        *,
        value_drift_weight: NonNegative = 1.0,
        policy_drift_weight: NonNegative = 1.0,
        **shared: Any,
    ) -> None:
        super().__init__(spec, **shared)
        self.value_drift_weight, self.policy_drift_weight = value_drift_weight, policy_drift_weight

    def policy_loss(self, batch: TensorDict) -> Tensor:
        """L_π + β_V·C_V, with C_V = ½(V − V_old)²"""
        features, value = self.network(batch["observation"])
        self.record(value_drift=(value_drift := F.mse_loss(value, batch["value"]) / 2), value=value)
        return self.surrogate_loss(features, batch) + self.value_drift_weight * value_drift

    def auxiliary_loss(self, batch: TensorDict) -> Tensor:
        features, value = self.network(batch["observation"])
        return self.delayed_loss(features, value, batch)

    def delayed_loss(self, features: Tensor, value: Tensor, batch: TensorDict) -> Tensor:
        """L_V + β_π·C_π"""
        return self.value_loss(value, batch) + self.policy_drift_weight * self.policy_drift(features, batch)


class DDCPG(DCPG):
    """Dynamics-aware DCPG: the auxiliary phase also learns to tell true transitions from false ones.

    Args:
        dynamics_weight: β_f, the weight of the loss that tells true transitions from false ones.
    """

    needs_transitions = True

    def __init__(self, spec: Spec, *, dynamics_weight: NonNegative = 1.0, **shared: Any) -> None:
        super().__init__(spec, **shared)
        self.dynamics_weight, width = dynamics_weight, self.width
        self.discriminator = Scalar(2 * self.feature_size + spec.action.size, width, width)

    def auxiliary_loss(self, batch: TensorDict) -> Tensor:
        """L_V + β_π·C_π + β_f·L_f"""
        features, value = self.network(batch["observation"])
        return self.delayed_loss(features, value, batch) + self.dynamics_weight * self.dynamics_loss(features, batch)

    def dynamics_loss(self, state: Tensor, batch: TensorDict) -> Tensor:
        """L_f = softplus(−D(s, a, s′)) + ½·softplus(D(s, ā, s′)) + softplus(D(s, a, s̄′)), over rows that continue."""
        as_vector, next_state = self.network.actor.as_vector, state.roll(-1, 0)
        action, wrong_action = as_vector(batch["action"]), as_vector(self.wrong_actions(batch["action"]))
        cases = [(action, next_state), (wrong_action, next_state), (action, from_other_rows(next_state))]
        true, by_action, by_state = (self.discriminator(torch.cat([state, *case], -1)) for case in cases)
        losses = F.softplus(-true) + F.softplus(by_action) / 2 + F.softplus(by_state)
        loss = (losses * batch["continues"]).sum() / batch["continues"].sum().clamp(min=1)
        self.record(dynamics_loss=loss)
        return loss

    def wrong_actions(self, action: Tensor) -> Tensor:
        """For each row, draw the action of a row that acted differently. If all acted alike, draw any other action."""
        if not isinstance(self.spec.action, Discrete):
            return from_other_rows(action)
        taken = self.network.actor.as_vector(action)
        counts = taken.sum(0) * (1 - taken)
        return draw_category(counts.where(counts.any(-1, keepdim=True), 1 - taken))


def from_other_rows(values: Tensor) -> Tensor:
    """Replace each row with another row, chosen at random."""
    count, device = len(values), values.device
    return values[
        (torch.arange(count, device=device) + torch.randint(1, max(count, 2), [count], device=device)) % count
    ]
