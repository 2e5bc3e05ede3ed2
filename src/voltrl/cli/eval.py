"""`voltrl eval`: measure a checkpoint."""

import time
from pathlib import Path

from pydantic import PositiveInt

from voltrl.callbacks import Evaluation
from voltrl.cli.acting import acting_precision, model_settings, open_policy
from voltrl.cli.build import call, quieten_libraries
from voltrl.cli.compose import Config, Given
from voltrl.cli.devices import acting_device
from voltrl.cli.result import show_result, write_result
from voltrl.cli.run_folder import new_folder
from voltrl.core.checking import convert
from voltrl.core.console import say
from voltrl.envs.evaluation import evaluate, splits_of, summarize_splits
from voltrl.envs.vector import VectorEnv
from voltrl.envs.video import film
from voltrl.errors import require, require_positive
from voltrl.limits import require_sizes
from voltrl.paths import user_path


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
    usual = call(Evaluation, playing, prefix=f"{ckpt_path}: ")
    seed = trained.get("seed", 0) if seed is None else seed
    # A matrix product's last bits depend on its batch, so the episodes are grouped as the run's ranks grouped them.
    ranks = convert(f"{ckpt_path}: devices", trained.get("layout", {}).get("devices", 1), PositiveInt)
    tasks = policy.spec.task_count
    total, splits, results = usual.episodes * tasks, splits_of(chosen), []
    with acting_precision(matmul_precision, checkpoint):
        for split in splits:
            with VectorEnv(split, min(total, usual.num_envs)) as envs:
                shares = [range(rank, total, ranks) for rank in range(min(ranks, total))]
                played = [evaluate(policy, envs, share, seed, max_length=usual.max_length) for share in shares]
            results.append([episode for share in played for episode in share])
    folder = new_folder("eval") if run_dir is None else user_path(run_dir)
    facts = {"ckpt_path": str(ckpt_path), "evaluation_seed": seed, "wall_seconds": time.monotonic() - started}
    facts |= {"settings": settings} if (settings := model_settings(model, mpc)) else {}
    show_result(write_result(folder, checkpoint, chosen, summarize_splits(results, chosen), **facts))
    say(f"{'Saved':<12}{folder / 'result.json'}")
    if video:
        with VectorEnv(splits[0], render=True) as envs:
            for task in range(tasks):
                say(f"{'Video':<12}{film(policy, envs, folder / 'media' / 'eval', seed, task)}")
