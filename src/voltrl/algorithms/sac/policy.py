"""Acting with SAC's actor."""

from tensordict import TensorDict

from voltrl.algorithms.sac.networks import Actor
from voltrl.core import Policy, Spec
from voltrl.core.record import unchecked
from voltrl.encoders import Encoding, ObservationEncoder


class SACPolicy(Policy):
    """Samples the actor when exploring, and otherwise takes tanh of its mean."""

    def __init__(self, spec: Spec, actor: Actor, encoder: ObservationEncoder | None = None) -> None:
        super().__init__(spec)
        self.actor, self.encoder = actor, encoder or ObservationEncoder(spec, Encoding("mlp"))

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        features = self.encoder(step["observation"])
        action = self.actor.sample(features)[0] if explore else self.actor(features)[0].tanh()
        return unchecked({"action": action}, step.shape), state
