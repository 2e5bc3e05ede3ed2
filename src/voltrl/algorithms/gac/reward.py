"""The learned reward, in training and as a product of its own."""

from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from voltrl.core import Composite, Spec, as_batch, check_arguments, flattened, load_class, map_tree, say
from voltrl.encoders import Encoding, ObservationEncoder
from voltrl.errors import UserError, require
from voltrl.limits import PositiveInt
from voltrl.nn import mlp


class RewardMLP(nn.Module):
    """The paper's reward: one hidden layer, and a sigmoid."""

    def __init__(self, state_size: int, action_size: int, width: PositiveInt = 64) -> None:
        super().__init__()
        check_arguments(self, "model.reward_kwargs.")
        self.output = mlp(state_size + action_size, width, 1, 1)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        return self.output(torch.cat([state, action], -1)).sigmoid()


class Reward(nn.Module):
    """r_θ(s, a), always in float32 and without dropout. θ is the network's trainable parameters, in their order.

    Args:
        network: `my_module:MyReward`, a module that is built from `(state_size, action_size, **kwargs)` and maps
            `state [B, S]` and `action [B, A]` to B rewards. None is the paper's.
        encoder: Turns observations into states, and is frozen. By default they are only flattened.
    """

    is_learned: Tensor

    def __init__(
        self,
        spec: Spec,
        network: str | None = None,
        kwargs: dict[str, Any] | None = None,
        encoder: ObservationEncoder | None = None,
    ) -> None:
        super().__init__()
        self.encoder = encoder or ObservationEncoder(spec, Encoding("mlp"))
        self.spec = flattened(spec) if self.encoder.encoding.encoder == "mlp" else spec
        self.arguments = {"network": network, "kwargs": dict(kwargs or {})}
        kind = RewardMLP if network is None else load_class(network, nn.Module, "Check model.reward_network.")
        try:
            self.network = kind(self.encoder.size, spec.action.size, **(kwargs or {})).eval()
        except TypeError as error:
            raise UserError(f"Cannot build the reward network: {error}\nCheck model.reward_kwargs.") from None
        self.register_buffer("is_learned", torch.tensor(False))
        self._trained = [name for name, weight in self.network.named_parameters() if weight.requires_grad]
        self.size = sum(weight.numel() for weight in self.theta().values())
        require(self.size, f"The reward network {network} has no trainable parameters.")
        pairs = torch.zeros(2, self.encoder.size), torch.zeros(2, spec.action.size)
        shape, self._can_batch = self.network(*pairs).shape, True
        require(shape.numel() == 2, f"The reward network must give one reward for each pair. For 2 it gave {[*shape]}.")
        try:
            self.gradients(*pairs)
        except RuntimeError as error:
            self._can_batch = False
            say(f"vmap cannot batch {network}, so its gradients are taken row by row, slowly: {str(error)[:120]}")

    @property
    def class_name(self) -> str:
        """A file stores this, so that a project's own copy of this class reads it."""
        return f"{type(self).__module__}.{type(self).__qualname__}"

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def theta(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.network.named_parameters() if name in self._trained}

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """`[B, 1]`, from features `[B, S]` and actions `[B, A]` in [−1, 1]."""
        with torch.autocast(state.device.type, enabled=False):
            return self.network(state, action.float()).reshape(-1, 1)

    def gradients(self, state: Tensor, action: Tensor) -> Tensor:
        """∇_θ r for each pair, `[B, P]`. The cost is linear in B, where a Jacobian of the batch would be quadratic."""

        def one_reward(theta: dict[str, Tensor], state: Tensor, action: Tensor) -> Tensor:
            return functional_call(self.network, theta, (state[None], action[None])).sum()

        theta = {name: weight.detach() for name, weight in self.theta().items()}
        with torch.autocast(state.device.type, enabled=False):
            if self._can_batch:
                parts = vmap(grad(one_reward), (None, 0, 0))(theta, state, action.float())
            else:
                rows = (grad(one_reward)(theta, *pair) for pair in zip(state, action.float(), strict=True))
                parts = map_tree(lambda *each: torch.stack(each), *rows)
        return torch.cat([part.reshape(len(state), -1) for part in parts.values()], 1)

    @torch.no_grad()
    def of(self, observation: Any, action: Any) -> np.ndarray:
        """The reward of one step, or of a batch: NumPy in and out, in the environment's units."""
        state, action, is_single = encode_pairs(self.encoder, observation, action, self.is_learned.device)
        return self(state, action).reshape(() if is_single else -1).cpu().numpy()


def encode_pairs(
    encoder: ObservationEncoder, observation: Any, action: Any, device: torch.device
) -> tuple[Tensor, Tensor, bool]:
    """From the environment's units to features `[B, S]` and actions `[B, A]`, and whether there was no batch axis."""
    encoded, count = as_batch(spec := encoder.spec, observation)
    state = encoder(map_tree(lambda array: torch.as_tensor(array, device=device), encoded))
    action = (
        spec.action.flatten(action)
        if isinstance(action, dict | tuple) and isinstance(spec.action, Composite)
        else action
    )
    require(
        np.size(action) == len(state) * spec.action.size,
        f"{len(state)} observations need as many actions {spec.action}, and these have shape {list(np.shape(action))}.",
    )
    return state, torch.as_tensor(spec.action.encode(action), device=device), count is None
