"""`voltrl eval`: measure a checkpoint."""

import time
from pathlib import Path

from voltrl.cli.acting import model_settings, open_policy
from voltrl.cli.build import call, quieten_libraries
from voltrl.cli.compose import Config, Given
from voltrl.cli.result import show_result, write_result
from voltrl.cli.run_folder import new_folder
from voltrl.core.console import say
from voltrl.envs.evaluation import evaluate, splits_of, summarize_splits
from voltrl.envs.vector import VectorEnv
from voltrl.envs.video import film
from voltrl.errors import require, require_positive


def run(config: Config, given: Given) -> None:
    quieten_libraries()
    require(config["ckpt_path"], "Name the checkpoint to evaluate: ckpt_path=RUN/checkpoints/best.ckpt.")
    call(_evaluate, config)


def _evaluate(
    ckpt_path: Path,
    episodes: int | None,
    seed: int | None,
    run_dir: Path | None,
    video: bool,
    mpc: bool | None,
    model: Config,
    env: Config,
) -> None:
    """By default this repeats the evaluation that was logged for the checkpoint, batch for batch."""
    started = time.monotonic()
    require_positive(episodes=episodes)
    require(
        run_dir is None or not (run_dir.expanduser() / "config.yaml").exists(),
        f"{run_dir} holds a training run, whose result.json this would replace. Give another run_dir.",
    )
    policy, chosen, checkpoint = open_policy(ckpt_path, env, model_settings(model, mpc))
    trained, logged = checkpoint.get("run", {}), checkpoint.get("callbacks", {}).get("Evaluation", {})
    episodes = episodes or logged.get("episodes", 10)
    seed = trained.get("seed", 0) if seed is None else seed
    # A matrix product's last bits depend on its batch, so the episodes are grouped as the run's ranks grouped them.
    ranks, tasks = trained.get("layout", {}).get("devices", 1), policy.spec.task_count
    total, splits, results = episodes * tasks, splits_of(chosen), []
    for split in splits:
        with VectorEnv(split, min(total, logged.get("num_envs", 10))) as envs:
            shares = [evaluate(policy, envs, range(rank, total, ranks), seed) for rank in range(ranks)]
        results.append([episode for share in shares for episode in share])
    folder = new_folder("eval") if run_dir is None else run_dir.expanduser()
    facts = {"ckpt_path": str(ckpt_path), "evaluation_seed": seed, "wall_seconds": time.monotonic() - started}
    facts |= {"settings": settings} if (settings := model_settings(model, mpc)) else {}
    show_result(write_result(folder, checkpoint, chosen, summarize_splits(results, chosen), **facts))
    say(f"{'Saved':<12}{folder / 'result.json'}")
    if video:
        with VectorEnv(splits[0], render=True) as envs:
            for task in range(tasks):
                say(f"{'Video':<12}{film(policy, envs, folder / 'media' / 'eval', seed, task)}")
