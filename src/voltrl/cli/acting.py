"""What `eval` and `collect` share: a checkpoint's policy, and an environment that it fits."""

from voltrl.cli.build import build_env, overlay_env
from voltrl.cli.compose import Config
from voltrl.core import EnvConfig, Policy
from voltrl.core.checkpoint import Checkpoint
from voltrl.core.loading import policy_of
from voltrl.envs.vector import env_spec
from voltrl.errors import UserError, require


def choose_env(node: Config, checkpoint: Checkpoint) -> EnvConfig:
    """The environment that `env.id` names, or else the checkpoint's, with the user's other `env` keys on top."""
    if node["id"] == "auto":
        node = overlay_env(checkpoint.get("run", {}).get("env"), node)
    if (env := build_env(node)) is None:
        raise UserError("There is no environment to act in. Set env.id, for example env.id=Hopper-v4.")
    return env


def policy_for(env: EnvConfig, checkpoint: Checkpoint) -> Policy:
    policy, spec = policy_of(checkpoint), env_spec(env)
    require(
        policy.spec == spec,
        f"The policy does not fit {env.id}. It is for {policy.spec}; the environment has {spec}"
        f"{', with other bounds or types' if str(spec) == str(policy.spec) else ''}.\n"
        "Set env.id to the task that it was trained for.",
    )
    return policy
