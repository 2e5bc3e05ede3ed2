"""This file has the customary settings of the suites that have their own id prefix."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from voltrl.core.env_config import EnvConfig
from voltrl.system.extras import install_extra, pip_install


class Suite(NamedTuple):
    """`time_limit` counts the simulator's steps, and may depend on the task's name.

    The `for_video` settings apply when images are used only for video.
    """

    entry_point: str
    action_repeat: int
    time_limit: int | Callable[[str], int]
    install: Callable[[], str]
    for_video: dict[str, bool]
    terminates: bool = False

    def time_limit_of(self, env_id: str) -> int:
        return self.time_limit(env_id.partition("/")[2]) if callable(self.time_limit) else self.time_limit


def install_dm_control() -> str:
    """dm_control asks for labmaze, which our tasks do not use, and which has no wheel for Python 3.13 or later."""
    if sys.version_info < (3, 13):
        return install_extra("dmc")
    return f"{install_extra('dmc-needs')} && {pip_install('--no-deps', 'dm_control')}"


def install_metaworld() -> str:
    """Meta-World pins an old MuJoCo, and runs on the current one too."""
    return pip_install("--no-deps", "metaworld>=3.1.2")


def _ogbench_time_limit(name: str) -> int:
    from voltrl.envs.suites.ogbench import registration

    return registration(name).max_episode_steps


_SUITES = {
    "atari": Suite("voltrl.envs.suites.atari:AtariEnv", 4, 108_000, partial(install_extra, "atari"), {}, True),
    "dmc": Suite("voltrl.envs.suites.dmc:ControlEnv", 2, 1000, install_dm_control, {"fast_rendering": True}),
    "metaworld": Suite("voltrl.envs.suites.metaworld:MetaWorldEnv", 2, 200, install_metaworld, {}),
    "ogbench": Suite(
        "voltrl.envs.suites.ogbench:OGBenchEnv", 1, _ogbench_time_limit, partial(install_extra, "ogbench"), {}, True
    ),
}


def suite_of(config: EnvConfig) -> Suite | None:
    prefix, slash, _ = config.id.partition("/")
    return _SUITES.get(prefix) if slash else None


def is_atari(config: EnvConfig) -> bool:
    return config.id.startswith("atari/")


def action_repeat(config: EnvConfig) -> int:
    suite = suite_of(config)
    return config.action_repeat or (suite.action_repeat if suite else 1)


def registered_time_limit(config: EnvConfig) -> int | None:
    """Return the time limit in actions, if it is known without building the environment."""
    import gymnasium

    suite, registration = suite_of(config), gymnasium.registry.get(config.id)
    usual = suite.time_limit_of(config.id) if suite else getattr(registration, "max_episode_steps", None)
    return in_actions(config.max_episode_steps or usual, config)


def in_actions(time_limit: int | None, config: EnvConfig) -> int | None:
    return time_limit and math.ceil(time_limit / action_repeat(config))
