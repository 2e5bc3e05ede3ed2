"""`eval` and `collect` use these functions to load a checkpoint's policy, and to choose an environment that it fits."""

from contextlib import AbstractContextManager
from pathlib import Path

import torch

from voltrl.checkpoint.format import Checkpoint
from voltrl.cli.config.build import build_env, overlay_env
from voltrl.cli.config.compose import Config
from voltrl.cli.run.devices import matmul_precision
from voltrl.core import EnvConfig, Policy
from voltrl.data.rescaled import in_bounds_of
from voltrl.envs import env_for_spec, env_spec
from voltrl.errors import UserError, require
from voltrl.loading import policy_of, read_weights


def choose_env(node: Config, checkpoint: Checkpoint) -> EnvConfig:
    """Return the environment that `env.id` names, or else the checkpoint's. The user's `env` keys apply on top."""
    if node["id"] == "auto":
        node = overlay_env(checkpoint.get("run", {}).get("env"), node)
    if (env := build_env(node)) is None:
        raise UserError(
            "There is no environment to act in. Set env.id to the task or the task set, such as Hopper-v4, "
            "dmc/walker-walk or mt30."
        )
    return env


def model_settings(model: Config, mpc: bool | None) -> Config:
    return model if mpc is None else {**model, "mpc": mpc}


def acting_precision(typed: str | None, checkpoint: Checkpoint) -> AbstractContextManager[None]:
    """Use the matrix precision that the user gave, or else the one that the checkpoint was trained with."""
    trained = checkpoint["run"]["layout"]["matmul_precision"] if "run" in checkpoint else "highest"
    return matmul_precision(typed or trained, is_typed=typed is not None)


def open_policy(
    path: Path, env: Config | EnvConfig, settings: Config, device: torch.device
) -> tuple[Policy, EnvConfig, Checkpoint]:
    """Load a policy, and check that it fits its environment.

    `env` is that environment, or the user's `env` keys. `settings` replace the model's stored settings.
    """

    def chosen(checkpoint: Checkpoint) -> EnvConfig:
        return env if isinstance(env, EnvConfig) else choose_env(env, checkpoint)

    checkpoint = read_weights(path, lambda: env_spec(chosen({})), **settings)
    policy = policy_of(checkpoint)
    config = env_for_spec(chosen(checkpoint), policy.spec)
    spec = env_spec(config)
    if "run" in checkpoint and not checkpoint["run"].get("env"):  # its action bounds are those of its data
        policy = in_bounds_of(spec, policy)
    require(
        policy.spec.has_mask == spec.has_mask or config.action_masks is None,
        f"The policy was trained {'with' if policy.spec.has_mask else 'without'} action masks. "
        f"Set env.action_masks={str(policy.spec.has_mask).lower()}.",
    )
    require(
        policy.spec == spec,
        f"The policy does not fit {config.id}. It is for {policy.spec}; the environment has {spec}"
        f"{', with other bounds, types or tasks' if str(spec) == str(policy.spec) else ''}.\n"
        "Set env.id to the task that it was trained for.",
    )
    return policy.to(device), config, checkpoint
