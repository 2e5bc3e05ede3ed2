"""The `-local` datasets need no download. Each is recorded from a bundled policy on its first use."""

from pathlib import Path

import torch

from voltrl.core.policy import Policy, RandomPolicy
from voltrl.data.dataset_writer import record_dataset
from voltrl.data.scripted import ScriptedPolicy
from voltrl.data.wandering import WanderingPolicy
from voltrl.datasets.catalog import GENERATED, create_once, dataset_file
from voltrl.datasets.folders import data_folder
from voltrl.envs import env_spec
from voltrl.loading import load_policy
from voltrl.system.console import say

_BUILT_IN: dict[str, tuple[type[Policy], str]] = {
    "random": (RandomPolicy, "random actions"),
    "scripted": (ScriptedPolicy, "scripted controllers with noise"),
    "wandering": (WanderingPolicy, "a scripted controller that heads for any block"),
}


def find_or_generate(dataset: str, steps: int | None) -> Path:
    """Return the file or folder of any dataset. `steps` replaces the usual size of a generated one."""
    if dataset not in GENERATED:
        return dataset_file(dataset)
    steps = steps or GENERATED[dataset].steps
    return create_once(data_folder() / f"{dataset}-{steps}.hdf5", lambda path: _generate(dataset, path, steps))


def generating_policy(dataset: str) -> Path | None:
    """Return the file of the trained policy behind a `-local` dataset."""
    if dataset not in GENERATED or GENERATED[dataset].policy in _BUILT_IN:
        return None
    return Path(__file__).parent / "policies" / GENERATED[dataset].policy


def _generate(dataset: str, path: Path, steps: int) -> None:
    env, kind = GENERATED[dataset].config, GENERATED[dataset].policy
    if file := generating_policy(dataset):
        policy, origin = load_policy(file), f"voltrl's own SAC policy {kind}"
    else:
        policy, origin = _BUILT_IN[kind][0](env_spec(env)), _BUILT_IN[kind][1]
    say(f"Generating {dataset}, once: {steps:,} steps of {env.id} from {origin}.")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # or the file would depend on the thread count of whichever run came first
    try:
        record_dataset(path, policy, env, steps=steps, seed=0, explore=True, origin=origin, key="data.generated_steps")
    finally:
        torch.set_num_threads(threads)
