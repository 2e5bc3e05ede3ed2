"""TD-MPC2's samples: windows `[B, H]` within an episode, as long as the model's horizon."""

from typing import Any

from voltrl.core import AnyEnv, EnvConfig
from voltrl.data import FOR_SINGLE_STEPS, OfflineDataModule, ReplayDataModule, Window
from voltrl.envs import env_spec


class TDMPC2DataModule(ReplayDataModule):
    """Online. Unless given, the warm-up is five episodes or 1,000 steps, and as many updates follow it at once."""

    refused_settings = (*FOR_SINGLE_STEPS, "data.n_step", "data.weights")

    def __init__(
        self,
        env: AnyEnv,
        *,
        warmup_steps: int | None = None,
        warmup_updates: int | None = None,
        **settings: Any,
    ) -> None:
        env = env and EnvConfig.of(env)
        if warmup_steps is None:
            warmup_steps = max(1000, 5 * ((env and env_spec(env).episode_length) or 0))
        updates = warmup_steps if warmup_updates is None else warmup_updates
        super().__init__(env, warmup_steps=warmup_steps, warmup_updates=updates, **settings)

    def window(self) -> Window:
        return _window(self.trainer.lightning_module)


class TDMPC2OfflineDataModule(OfflineDataModule):
    """Offline, for one task or many. Every rank samples all the data, so tasks weigh by their share of it."""

    refused_settings = ("data.n_step",)

    def window(self) -> Window:
        return _window(self.trainer.lightning_module)


def _window(model: Any) -> Window:
    """Where episodes terminate, a window may start at any step, and is padded past the end.

    Whole windows never start at the last steps before a termination. Q would then learn those only on predicted
    latents, while the targets read it on encoded ones.
    """
    return Window(model.horizon) if model.model.termination is None else Window(after=model.horizon - 1)
