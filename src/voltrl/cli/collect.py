"""`voltrl collect`: record a policy's episodes as a dataset."""

from pathlib import Path
from typing import Literal

from voltrl.cli.acting import choose_env, policy_for
from voltrl.cli.build import call, quieten_libraries
from voltrl.cli.compose import Config
from voltrl.core.checkpoint import read_checkpoint
from voltrl.core.console import say
from voltrl.core.policy import RandomPolicy
from voltrl.data.recording import record_dataset
from voltrl.envs.vector import env_spec
from voltrl.errors import require


def run(config: Config, given: set[str]) -> None:
    quieten_libraries()
    require(config["steps"] is not None and config["out"], "Say how much to record, and where: steps=N out=FILE.hdf5.")
    call(_collect, config)


def _collect(
    ckpt_path: Path | None,
    policy: Literal["checkpoint", "random"],
    steps: int,
    out: Path,
    explore: bool,
    seed: int,
    overwrite: bool,
    env: Config,
) -> None:
    out = out.expanduser()
    require((policy == "random") == (ckpt_path is None), "Give either ckpt_path=FILE, or policy=random env.id=ID.")
    require(out.suffix in (".hdf5", ".h5"), f"out={out} must end in .hdf5, the format that is written.")
    require(overwrite or not out.exists(), f"{out} exists. Choose another name, or add overwrite=true.")
    checkpoint = {} if ckpt_path is None else read_checkpoint(ckpt_path)
    chosen = choose_env(env, checkpoint)
    actor = policy_for(chosen, checkpoint) if checkpoint else RandomPolicy(env_spec(chosen))
    origin = f"{checkpoint['voltrl']['algorithm']} from {ckpt_path}" if checkpoint else "random actions"
    episodes = record_dataset(out, actor, chosen, steps=steps, seed=seed, explore=explore, origin=origin)
    size = f"{episodes.steps:,} steps in {len(episodes.lengths):,} episodes"
    say(f"Wrote {out}: {size} of {chosen.id}, mean return {episodes.returns.mean():.1f}.")
