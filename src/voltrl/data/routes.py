"""This scripted controller plays `voltrl/Crossing-v0`, and never goes from its start to its goal."""

import torch
from tensordict import TensorDict

from voltrl.core.policy import Policy

_DEAD_END, _FAR_SIDE = (-1.0, -2.0), (2.0, 0.0)
_DEAD_END_SHARE, _FORCE, _NOISE = 2 / 3, 0.8, 0.15


class RoutesPolicy(Policy):
    """From the start, it mostly walks to a dead end, and otherwise straight across. From the side door, to the goal.

    The last two routes cross at the centre.
    """

    def initial_state(self, count: int) -> TensorDict:
        return TensorDict(target=torch.zeros(count, 2), batch_size=[count])

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        from voltrl.envs.tasks.crossing import GOAL, SIDE_DOOR, SPEED

        position = step["observation"]
        astray = torch.tensor([_FAR_SIDE, _DEAD_END])[(torch.rand(len(step)) < _DEAD_END_SHARE).long()]
        is_at_side_door = (position - torch.tensor(SIDE_DOOR)).norm(dim=1, keepdim=True) < 0.5
        target = torch.where(step["is_init"], torch.where(is_at_side_door, torch.tensor(GOAL), astray), state["target"])
        way = target - position
        action = _FORCE * way / way.abs().amax(1, keepdim=True).clamp(min=SPEED)
        action = (action + explore * _NOISE * torch.randn_like(action)).clamp(-1, 1)
        return TensorDict(action=action, batch_size=step.batch_size), state.clone(False).set("target", target)
