"""The `-local` datasets need no download. Each is recorded from a bundled policy on its first use."""

from dataclasses import replace
from pathlib import Path

import torch

from voltrl.core.policy import Policy, RandomPolicy
from voltrl.data.dataset_writer import record_dataset
from voltrl.data.either_side import EitherSidePolicy
from voltrl.data.mixture import MixturePolicy
from voltrl.data.routes import RoutesPolicy
from voltrl.data.scripted import ScriptedPolicy
from voltrl.data.wandering import WanderingPolicy
from voltrl.datasets.catalog import GENERATED, create_once, dataset_file
from voltrl.datasets.folders import data_folder
from voltrl.envs import env_spec
from voltrl.loading import load_policy
from voltrl.system.console import say
from voltrl.system.threads import keeping_thread_count

_POLICIES = Path(__file__).parent / "policies"
_BUILT_IN: dict[str, tuple[type[Policy], str]] = {
    "random": (RandomPolicy, "random actions"),
    "scripted": (ScriptedPolicy, "scripted controllers with noise"),
    "wandering": (WanderingPolicy, "a scripted controller that heads for any block"),
    "routes": (RoutesPolicy, "a scripted controller with three routes"),
    "either side": (EitherSidePolicy, "a scripted controller that passes on either side"),
}


def find_or_generate(dataset: str, steps: int | None) -> Path:
    """Return the file or folder of any dataset. `steps` replaces the usual size of a generated one."""
    if dataset not in GENERATED:
        return dataset_file(dataset)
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
