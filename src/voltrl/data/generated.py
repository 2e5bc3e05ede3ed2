"""The `-local` datasets need no download. A scripted controller or a bundled policy records each on its first use."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from voltrl.core.policy import Policy, RandomPolicy
from voltrl.data.dataset_writer import record_dataset
from voltrl.datasets.catalog import GENERATED, create_once, dataset_file
from voltrl.datasets.folders import data_folder
from voltrl.envs import env_spec
from voltrl.loading import load_policy
from voltrl.system.console import say
from voltrl.system.threads import keeping_thread_count


def _swing_up_cartpole(observation: Tensor) -> Tensor:
    """Pump the pole's energy towards the upright position's. Near the top, balance it with a linear controller."""
    position, cosine, sine, speed, spin = observation[:, :5].unbind(1)
    energy = 0.034 * spin.square() + cosine - 1
    pump = (2 * energy * spin * cosine).clamp(-1, 1) + 0.3 * (spin.abs() < 0.05) - 0.35 * position - 0.2 * speed
    hold = 4.5 * sine.atan2(cosine) + 1.1 * spin + 0.3 * position + 0.45 * speed
    return torch.where(cosine > 0.85, hold, pump)[:, None]


def _centre_point_mass(observation: Tensor) -> Tensor:
    return -25 * observation[:, :2] - 5 * observation[:, 2:4]


def _spin_pendulum(observation: Tensor) -> Tensor:
    return torch.where(observation[:, 2:3] < 0, -1.0, 1.0)


def _swing_up_pendulum(observation: Tensor) -> Tensor:
    """Pump the energy to a little above the upright position's, against the friction. Near the top, hold it."""
    cosine, sine, spin = observation[:, :3].unbind(1)
    energy = 0.1255 * spin.square() + 4.905 * (cosine - 1)
    pump = 4 * (0.05 - energy) * torch.where(spin < 0, -1.0, 1.0) + 0.1 * spin
    return torch.where(cosine > 0.97, -12 * sine - 2 * spin, pump)[:, None]


_CONTROLLERS: dict[str, Callable[[Tensor], Tensor]] = {
    "dmc/cartpole-swingup": _swing_up_cartpole,
    "dmc/point_mass-easy": _centre_point_mass,
    "dmc/pendulum-spin": _spin_pendulum,
    "dmc/pendulum-swingup": _swing_up_pendulum,
}


class DMControlController(Policy):
    """Plays the tasks of mt3 and pendulum2. Exploration adds slowly changing noise, of a new strength in each episode.

    Some point-mass episodes use only noise. Otherwise no episode would reach the walls, and a planner would be drawn
    there.
    """

    most_noise, noise_memory = 1.5, 0.5
    unsteered_shares: ClassVar = {"dmc/point_mass-easy": 0.35}

    def initial_state(self, count: int) -> TensorDict:
        strength, noise = self.most_noise * torch.rand(count, 1), torch.randn(count, self.spec.action.size)
        return TensorDict(strength=strength, noise=noise, batch_size=[count])

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        action = torch.zeros(len(step), self.spec.action.size)
        for number in step["task"].unique().tolist():
            own, task = step["task"] == number, self.spec.tasks[number]
            action[own, : task.spec.action.size] = _CONTROLLERS[task.name](step["observation"][own]).clamp(-1, 1)
        noise = self.noise_memory * state["noise"] + (1 - self.noise_memory**2) ** 0.5 * torch.randn_like(action)
        if explore:
            shares = torch.tensor([self.unsteered_shares.get(task.name, 0.0) for task in self.spec.tasks])
            is_steered = state["strength"] <= self.most_noise * (1 - shares[step["task"], None])  # the noisiest are not
            action = (is_steered * action + state["strength"] * noise).clamp(-1, 1)
        return TensorDict(action=action, batch_size=step.batch_size), state.clone(False).set("noise", noise)


class TableController(Policy):
    """Picks one of the blocks that the camera shows, and moves to it with noise. It ignores any instruction."""

    most_noise = 0.8

    def initial_state(self, count: int) -> TensorDict:
        return TensorDict(liking=torch.rand(count, 4), noise=self.most_noise * torch.rand(count, 1), batch_size=[count])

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


class CrossingController(Policy):
    """From the start, it mostly walks to a dead end, and otherwise straight across. From the side door, to the goal.

    The last two routes cross at the centre, and none goes from the start to the goal.
    """

    dead_end, far_side = (-1.0, -2.0), (2.0, 0.0)
    dead_end_share, force, noise = 2 / 3, 0.8, 0.15

    def initial_state(self, count: int) -> TensorDict:
        return TensorDict(target=torch.zeros(count, 2), batch_size=[count])

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        from voltrl.envs.tasks.crossing import GOAL, SIDE_DOOR, SPEED

        position = step["observation"]
        astray = torch.tensor([self.far_side, self.dead_end])[(torch.rand(len(step)) < self.dead_end_share).long()]
        is_at_side_door = (position - torch.tensor(SIDE_DOOR)).norm(dim=1, keepdim=True) < 0.5
        target = torch.where(step["is_init"], torch.where(is_at_side_door, torch.tensor(GOAL), astray), state["target"])
        way = target - position
        action = self.force * way / way.abs().amax(1, keepdim=True).clamp(min=SPEED)
        action = (action + explore * self.noise * torch.randn_like(action)).clamp(-1, 1)
        return TensorDict(action=action, batch_size=step.batch_size), state.clone(False).set("target", target)


class SlalomController(Policy):
    """Aims at the gap on the left or on the right of the post, with even chances. Its noise makes it miss at times."""

    noise = 0.1

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        from voltrl.envs.tasks.slalom import GAP_OFFSET

        post = step["observation"][:, :1]
        aim = post + torch.where(torch.rand_like(post) < 0.5, -GAP_OFFSET, GAP_OFFSET)
        action = (aim + explore * self.noise * torch.randn_like(post)).clamp(-1, 1)
        return TensorDict(action=action, batch_size=step.batch_size), state


class MixturePolicy(Policy):
    """Gives each episode to one of `policies`, with the chances in `shares`. They must not have a state."""

    def __init__(self, policies: Sequence[Policy], shares: Sequence[float]) -> None:
        super().__init__(policies[0].spec)
        self.policies, self.shares = nn.ModuleList(policies), torch.tensor(shares)

    def initial_state(self, count: int) -> TensorDict:
        return TensorDict(player=self.shares.multinomial(count, replacement=True), batch_size=[count])

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        actions = torch.stack([each(step, state.empty(), explore=explore)[0]["action"] for each in self.policies])
        return TensorDict(action=actions[state["player"], torch.arange(len(step))], batch_size=step.batch_size), state


_POLICIES = Path(__file__).parent / "policies"
_BUILT_IN: dict[str, tuple[type[Policy], str]] = {
    "random": (RandomPolicy, "random actions"),
    "scripted": (DMControlController, "scripted controllers with noise"),
    "table": (TableController, "a scripted controller that heads for any block"),
    "routes": (CrossingController, "a scripted controller with three routes"),
    "slalom": (SlalomController, "a scripted controller that passes on either side"),
}


def find_or_generate(dataset: str, steps: int | None) -> Path:
    """Return the file or folder of any dataset. `steps` replaces the usual size of a generated one."""
    if dataset not in GENERATED:
        return dataset_file(dataset, steps)
    steps = steps or GENERATED[dataset].steps
    return create_once(data_folder() / f"{dataset}-{steps}.hdf5", lambda path: _generate(dataset, path, steps))


def generating_policy(dataset: str) -> Path | None:
    """Return the file of the trained policy behind a `-local` dataset."""
    name = GENERATED[dataset].policy if dataset in GENERATED else None
    return _POLICIES / name if isinstance(name, str) and name not in _BUILT_IN else None


def _generate(dataset: str, path: Path, steps: int) -> None:
    recipe = GENERATED[dataset]
    env, kind = replace(recipe.config, kwargs=recipe.recording_kwargs or {}), recipe.policy
    policy: Policy
    if isinstance(kind, dict):
        policy = MixturePolicy([load_policy(_POLICIES / name) for name in kind], list(kind.values()))
        origin = f"voltrl's own SAC policies {' and '.join(kind)}"
    elif file := generating_policy(dataset):
        policy, origin = load_policy(file), f"voltrl's own SAC policy {kind}"
    else:
        policy, origin = _BUILT_IN[kind][0](env_spec(env)), _BUILT_IN[kind][1]
    say(f"Generating {dataset}, once: {steps:,} steps of {env.id} from {origin}.")
    with keeping_thread_count():
        torch.set_num_threads(1)  # or the file would depend on the thread count of whichever run came first
        record_dataset(path, policy, env, steps=steps, seed=0, explore=True, origin=origin, key="data.generated_steps")
