"""`voltrl eval` evaluates a checkpoint's policy."""

import time
from contextlib import ExitStack
from pathlib import Path

from pydantic import NonNegativeFloat, PositiveInt

from voltrl.callbacks import Evaluation
from voltrl.cli.commands.acting import acting_precision, model_settings, open_policy
from voltrl.cli.config.build import quieten_libraries
from voltrl.cli.config.calling import call
from voltrl.cli.config.compose import Config, Given
from voltrl.cli.run.devices import acting_device
from voltrl.cli.run.folder import new_folder
from voltrl.cli.run.outputs import show_result, write_result
from voltrl.envs import make_envs
from voltrl.errors import require, require_positive
from voltrl.evaluation.baselines import SECONDS
from voltrl.evaluation.filming import film
from voltrl.evaluation.summary import splits_of
from voltrl.limits import require_sizes
from voltrl.paths import user_path
from voltrl.system.arguments import convert
from voltrl.system.console import say


def run(config: Config, given: Given) -> None:
    quieten_libraries()
    require(config["ckpt_path"], "Name the checkpoint to evaluate: ckpt_path=RUN/checkpoints/best.ckpt.")
    call(_evaluate, config)


def _evaluate(
    ckpt_path: Path,
    episodes: int | None,
    seed: int | None,
    run_dir: Path | None,
    max_length: int | None,
    baseline_seconds: float | None,
    video: bool,
    device: str,
    matmul_precision: str | None,
    mpc: bool | None,
    model: Config,
    env: Config,
) -> None:
    """By default this repeats the evaluation that was logged for the checkpoint, batch for batch."""
    started = time.monotonic()
    require_positive(max_length=max_length)
    require_sizes("", episodes=episodes)
    require(
        run_dir is None or not (user_path(run_dir) / "config.yaml").exists(),
        f"{run_dir} holds a training run, whose result.json this would replace. Give another run_dir.",
    )
    policy, chosen, checkpoint = open_policy(ckpt_path, env, model_settings(model, mpc), acting_device(device))
    trained, logged = checkpoint.get("run", {}), checkpoint.get("callbacks", {}).get("Evaluation", {})
    playing = {key: logged[key] for key in ("episodes", "num_envs", "max_length") if key in logged}
    playing |= {key: value for key, value in {"episodes": episodes, "max_length": max_length}.items() if value}
    evaluation = call(Evaluation, playing, prefix=f"{ckpt_path}: ")
    seed = trained.get("seed", 0) if seed is None else seed
    stored = (trained.get("config") or {}).get("baseline_seconds", SECONDS)
    seconds = convert("baseline_seconds", stored if baseline_seconds is None else baseline_seconds, NonNegativeFloat)
    # A matrix product's last bits depend on its batch, so the episodes are grouped as the run's ranks grouped them.
    ranks = convert(f"{ckpt_path}: devices", trained.get("layout", {}).get("devices", 1), PositiveInt)
    with acting_precision(matmul_precision, checkpoint), ExitStack() as cleanup:
        cleanup.callback(evaluation.teardown)
        evaluation.open(chosen, seed, range(min(ranks, evaluation.episodes * policy.spec.task_count)), ranks)
        summary = evaluation.measure(policy)
    folder = new_folder("eval") if run_dir is None else user_path(run_dir)
    facts = {"ckpt_path": str(ckpt_path), "evaluation_seed": seed, "wall_seconds": time.monotonic() - started}
    facts |= {"settings": settings} if (settings := model_settings(model, mpc)) else {}
    show_result(write_result(folder, checkpoint, chosen, summary, evaluation.max_length, seconds, **facts))
    say(f"{'Saved':<12}{folder / 'result.json'}")
    if video:
        with make_envs(splits_of(chosen)[0], render=True, seed=seed) as envs:
            for task in range(policy.spec.task_count):
                say(f"{'Video':<12}{film(policy, envs, folder / 'media' / 'eval', seed, task)}")
