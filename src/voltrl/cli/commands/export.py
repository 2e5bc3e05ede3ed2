"""`voltrl export` writes a policy that runs without voltrl."""

from pathlib import Path

from voltrl.cli.commands.acting import choose_env, model_settings
from voltrl.cli.config.build import quieten_libraries
from voltrl.cli.config.compose import Config, Job
from voltrl.envs import env_spec
from voltrl.errors import require
from voltrl.export import export_policy
from voltrl.loading import policy_of, read_weights
from voltrl.paths import user_path
from voltrl.system.arguments import call
from voltrl.system.console import say


def run(config: Config, job: Job) -> None:
    quieten_libraries()
    require(
        config["ckpt_path"] and config["out"],
        "Say what to export, and where: ckpt_path=FILE out=FILE.pt2 or FILE.onnx.",
    )
    call(_export, config)


def _export(
    ckpt_path: Path,
    out: Path,
    task: int | str | None,
    batch_size: int | None,
    overwrite: bool,
    mpc: bool | None,
    model: Config,
    env: Config,
) -> None:
    out = user_path(out)
    require(overwrite or not out.exists(), f"{out} exists. Choose another name, or add overwrite=true.")
    policy = policy_of(read_weights(ckpt_path, lambda: env_spec(choose_env(env, {})), **model_settings(model, mpc)))
    signature = export_policy(policy, out, task=task, batch_size=batch_size)
    say(f"Wrote {out}.")
    for role in ("inputs", "outputs"):
        for index, (name, array) in enumerate(signature[role].items()):
            shape = ", ".join(map(str, array["shape"]))
            say(f"{'' if index else role.capitalize():<12}{name} [{shape}] {array['dtype']}")
