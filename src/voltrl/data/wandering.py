"""This scripted controller plays the table tasks, so that their data needs no download and no training."""

import torch
from tensordict import TensorDict

from voltrl.core.policy import Policy

_MOST_NOISE = 0.8


class WanderingPolicy(Policy):
    """Picks one of the blocks that the camera shows, and moves to it with noise. It ignores any instruction."""

    def initial_state(self, count: int) -> TensorDict:
        return TensorDict(liking=torch.rand(count, 4), noise=_MOST_NOISE * torch.rand(count, 1), batch_size=[count])

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        from voltrl.envs.tasks.table import COLOURS, SPEED

        camera = step["observation", "camera"]
        colours = torch.tensor([*COLOURS.values(), (255, 255, 255)], dtype=torch.uint8)
        shown = (camera[:, None] == colours[:, None, None]).all(-1).flatten(2).float()  # [B, blocks and hand, pixels]
        axis = (torch.arange(camera.shape[1]) + 0.5) * 2 / camera.shape[1] - 1
        places = shown @ torch.cartesian_prod(axis, axis) / shown.sum(-1, keepdim=True).clamp(min=1)
        is_visible = shown[:, :-1].any(-1)
        way = places[torch.arange(len(places)), (state["liking"] * is_visible).argmax(1)] - places[:, -1]
        way = way * is_visible.any(1, keepdim=True)  # the hand may hide the only block
        action = way / way.abs().amax(1, keepdim=True).clamp(min=SPEED)
        action = action + explore * state["noise"] * torch.randn_like(action)
        return TensorDict(action=action.clamp(-1, 1), batch_size=step.batch_size), state
