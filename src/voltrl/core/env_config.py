"""An `EnvConfig` names an environment in a form that a checkpoint can store."""

from __future__ import annotations

import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, fields
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from voltrl.errors import UserError, require
from voltrl.limits import ImageSize, Limit, NonNegativeInt, PositiveInt
from voltrl.system.arguments import check_arguments
from voltrl.system.console import say
from voltrl.system.threads import keeping_thread_count

if TYPE_CHECKING:
    from gymnasium import Env
else:
    Env = Any  # Gymnasium is imported only when an environment is built

FROM_PYTHON = " (from Python)"


@dataclass(frozen=True)
class EnvConfig:
    """These settings say how to build an environment.

    Args:
        id: A Gymnasium id; `my_module:MyEnv-v0`, to import the module that registers it; `dmc/walker-walk`;
            `metaworld/reach`; `atari/pong`; `procgen/coinrun`; `envpool/CartPole-v1`; `my_module:MyClass`, for a
            Gymnasium or TorchRL class; or a task set's name or YAML file.
        kwargs: Passed to the environment's constructor.
        max_episode_steps: Replaces the registered time limit. It counts the simulator's steps.
        reference_returns: The returns that score 0 and 100. By default D4RL's, for the tasks that have them.
        entry_point: `my_module:MyEnv`. Its module is imported, and the class is built if `id` is still not registered.
        wrappers: Applied in order, each `{"entry_point": "my_module:MyWrapper", "kwargs": {...}}`.
        action_repeat: By default 4 for Atari, 2 for dm_control and Meta-World, and otherwise 1.
        obs: `pixels` observes rendered images in place of the `state`. `both` observes a dict of the two.
        image_size: The side of the rendered images (64), or else of the environment's own.
        frame_stack: How many of the latest rendered images are observed, or else of the environment's own observations.
        tasks: Makes this a task set. Each is an id, or a dict of these settings.
        num_levels, start_level, difficulty: Procgen's: 200 levels from number 0, `easy`. 0 levels means all of them.
        action_masks: None uses the environment's action masks if it has any. True requires them; False ignores them.
        autoreset_mode: When a vector environment resets a copy that has ended. By default its metadata says so.
        final_obs: With `previous`, the observation before stands in for a final one that a batch does not give.
        action_bounds: Narrows each continuous action to [LOW, HIGH], as for a simulator that declares no bounds.
        workers: The processes that step the copies, on each rank. For EnvPool, its threads. The task does not depend
            on it, so it is not stored or compared.
    """

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    max_episode_steps: PositiveInt | None = None
    reference_returns: tuple[float, float] | None = None
    entry_point: str | None = None
    wrappers: list[dict[str, Any]] | None = None
    action_repeat: Annotated[PositiveInt, Limit(4096)] | None = None
    obs: Literal["state", "pixels", "both"] | None = None
    image_size: ImageSize | None = None
    frame_stack: Annotated[PositiveInt, Limit(256)] | None = None
    tasks: list[str | dict[str, Any]] | None = None
    num_levels: int | None = None
    start_level: int | None = None
    difficulty: Literal["easy", "hard", "extreme", "memory"] | None = None
    workers: Annotated[NonNegativeInt, Limit(256)] | None = field(default=None, compare=False)
    action_masks: bool | None = None
    autoreset_mode: Literal["NEXT_STEP", "SAME_STEP", "DISABLED"] | None = None
    final_obs: Literal["previous"] | None = None
    action_bounds: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        check_arguments(self, "env.")

    @classmethod
    def of(cls, env: AnyEnv) -> EnvConfig:
        if isinstance(env, str | EnvConfig):
            return cls(env) if isinstance(env, str) else env
        return EnvFromPython.named(env)

    @property
    def has_pixels(self) -> bool:
        return self.obs in ("pixels", "both")

    def to_dict(self) -> dict[str, Any]:
        return {setting.name: deepcopy(getattr(self, setting.name)) for setting in fields(EnvConfig)} | {
            "workers": None
        }


AnyEnv: TypeAlias = EnvConfig | str | Env | Callable[[], Env]
"""A DataModule takes a config, an id, a Gymnasium or TorchRL environment, or a function that makes one."""


@dataclass(frozen=True)
class EnvFromPython(EnvConfig):
    """A script gave this environment as an object. A checkpoint keeps only its name, which ends in `FROM_PYTHON`."""

    make: Callable[[], Env] = field(kw_only=True, repr=False)
    is_batched: bool = field(default=False, kw_only=True)
    is_borrowed: bool = field(default=False, kw_only=True)

    @classmethod
    @keeping_thread_count()
    def named(cls, env: Any) -> EnvFromPython:
        """Training and evaluation each need environments of their own, so an instance is copied and never stepped.

        A batch in the shape of Isaac Lab's or rsl_rl's cannot be copied. They share it, and leave it open.
        """
        import gymnasium

        def is_env(value: Any) -> bool:
            return isinstance(value, gymnasium.Env) or is_torchrl(type(value)) or is_native_batch(value)

        is_instance = is_env(env)
        first = env if is_instance or not callable(env) else env()
        require(
            is_env(first),
            "env is an id, a Gymnasium environment, a TorchRL environment or a function that makes one. It gave a "
            f"{type(first).__name__}.",
        )
        if not is_instance:
            close(first)
        if is_lab_batch(first):
            name, make = type(getattr(first, "unwrapped", first)).__name__, (lambda: env) if is_instance else env
            return cls(name + FROM_PYTHON, is_batched=True, is_borrowed=is_instance, make=make)
        close(second := _copy(env) if is_instance else env())
        base, other = (_unwrapped(each) for each in (first, second))
        require(
            base is not other,
            "The function gives the same environment each time, so evaluation would disturb training.\n"
            "Make a new one in it, as in: lambda: gymnasium.make(ID).",
        )
        registration = None if is_torchrl(type(first)) else first.spec
        name, is_batched = registration.id if registration else type(base).__name__, is_native_batch(first)
        if is_instance and isinstance(base, gymnasium.utils.EzPickle):
            say(
                f"Warning: a copy of {name} is built from its constructor's arguments, and lacks any later change to "
                "the simulator. To keep such a change, give a function that makes the environment."
            )
        given = registration.kwargs if registration else {}  # a report tells tasks apart by these
        kwargs = {key: value for key, value in given.items() if type(value) in (bool, int, float, str)}
        return cls(
            name + FROM_PYTHON,
            kwargs,
            registration and registration.max_episode_steps,
            is_batched=is_batched,
            make=partial(_copy, env) if is_instance else env,
        )


def is_torchrl(kind: Any) -> bool:
    """Whether this is a class of TorchRL environments. If TorchRL's have not been imported, it cannot be."""
    common = sys.modules.get("torchrl.envs.common")
    return common is not None and isinstance(kind, type) and issubclass(kind, common.EnvBase)


def is_native_batch(env: Any) -> bool:
    """Whether the environment is a batch of its own. One on a GPU counts as such, so that its tensors stay there."""
    import gymnasium

    if is_torchrl(type(env)):
        return len(env.batch_size) > 0 or (env.device is not None and env.device.type != "cpu")
    return isinstance(env, gymnasium.vector.VectorEnv) or is_lab_batch(env)


def is_lab_batch(env: Any) -> bool:
    """Whether this is rsl_rl's `VecEnv`, or a `gymnasium.Env` that declares copies, as Isaac Lab's does."""
    import gymnasium

    if isinstance(env, gymnasium.Env):
        return hasattr(env.unwrapped, "num_envs") and hasattr(env.unwrapped, "single_action_space")
    return not isinstance(env, type) and hasattr(type(env), "get_observations")


def close(env: Any) -> None:
    """rsl_rl's contract has no `close`."""
    if hasattr(env, "close"):
        env.close(**{"raise_if_closed": False} if is_torchrl(type(env)) else {})


def _unwrapped(env: Any) -> Any:
    if not is_torchrl(type(env)):
        return env.unwrapped
    return env.base_env if isinstance(env, sys.modules["torchrl.envs"].TransformedEnv) else env


def _copy(env: Env) -> Env:
    try:
        return deepcopy(env)
    except Exception as error:  # an object can refuse in any way
        raise UserError(f"{env} cannot be copied: {error}\nGive a function that makes the environment.") from None
