"""`voltrl eval` evaluates a checkpoint's policy."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat

from voltrl.callbacks import Evaluation
from voltrl.cli.commands.acting import acting_precision, model_settings, open_policy
from voltrl.cli.config.build import build_env, quieten_libraries
from voltrl.cli.config.compose import Config, Job
from voltrl.cli.run.devices import acting_device
from voltrl.cli.run.folder import new_folder
from voltrl.cli.run.outputs import show_result, write_result
from voltrl.cli.run.run_files import stored_result
from voltrl.core import EnvConfig
from voltrl.envs import make_envs
from voltrl.envs.suites.procgen_levels import is_procgen, levels_to_test
from voltrl.errors import require
from voltrl.evaluation.baselines import baselines_in, is_known_simulator
from voltrl.evaluation.filming import film
from voltrl.evaluation.playing import fresh_seed
from voltrl.limits import EvaluationEpisodes, PositiveInt
from voltrl.paths import user_path
from voltrl.system.arguments import call, convert
from voltrl.system.console import say


def run(config: Config, job: Job) -> None:
    quieten_libraries()
    require(config["ckpt_path"], "Name the checkpoint to evaluate: ckpt_path=RUN/checkpoints/best.ckpt.")
    call(_evaluate, config)


def _evaluate(
    ckpt_path: Path,
    episodes: EvaluationEpisodes | None,
    seed: int | None,
    run_dir: Path | None,
    max_length: PositiveInt | None,
    baseline_seconds: float | None,
    video: bool,
    device: str,
    matmul_precision: str | None,
    mpc: bool | None,
    model: Config,
    env: Config,
) -> None:
    """With the run's own `seed`, this repeats the evaluation that was logged for the checkpoint, batch for batch."""
    started = time.monotonic()
    if run_dir is not None:
        _require_room(user_path(run_dir), video)
    policy, chosen, checkpoint = open_policy(ckpt_path, env, model_settings(model, mpc), acting_device(device))
    trained, logged = checkpoint.get("run", {}), checkpoint.get("callbacks", {}).get("Evaluation", {})
    playing = {key: logged[key] for key in ("episodes", "num_envs", "max_length") if key in logged}
    playing |= {key: value for key, value in {"episodes": episodes, "max_length": max_length}.items() if value}
    evaluation = call(Evaluation, playing, prefix=f"{ckpt_path}: ")
    seed = fresh_seed(trained.get("seed") or 0) if seed is None else seed
    if baseline_seconds is None:  # a stored setting may skip the baselines, but it never asks to move hardware
        stored = (trained.get("config") or {}).get("baseline_seconds")
        baseline_seconds = stored if stored == 0 or is_known_simulator(chosen) else None
    seconds = convert("baseline_seconds", baseline_seconds, NonNegativeFloat | None)
    splits = _splits(chosen, env, trained.get("env"))
    # A matrix product's last bits depend on its batch, so the episodes are grouped as the run's ranks grouped them.
    ranks = convert(f"{ckpt_path}: devices", trained.get("layout", {}).get("devices", 1), PositiveInt)
    with acting_precision(matmul_precision, checkpoint), ExitStack() as cleanup:
        cleanup.callback(evaluation.teardown)
        evaluation.open(splits, seed, range(min(ranks, evaluation.episodes * policy.spec.task_count)), ranks)
        summary = evaluation.measure(policy)
    folder = new_folder("eval") if run_dir is None else user_path(run_dir)
    facts: dict[str, Any] = {"ckpt_path": str(ckpt_path), "evaluation_seed": seed}
    facts |= {"wall_seconds": time.monotonic() - started}
    facts |= {"settings": settings} if (settings := model_settings(model, mpc)) else {}
    facts |= {"video": True} if video else {}
    result = write_result(
        folder, checkpoint, splits[0], summary, **facts
    )  # it stands, whatever the simulator does next
    if seconds != 0:
        baselines = baselines_in(splits[0], evaluation.episodes, evaluation.max_length, seconds)
        result = write_result(folder, checkpoint, splits[0], summary, **facts, baselines=baselines)
    show_result(result)
    say(f"{'Saved':<12}{folder / 'result.json'}")
    if video:
        with make_envs(splits[0], render=True, seed=seed) as envs:
            for task in range(policy.spec.task_count):
                say(f"{'Video':<12}{film(policy, envs, folder / 'media' / 'eval', seed, task)}")


def _splits(chosen: EnvConfig, typed: Config, stored: Config | None) -> list[EnvConfig]:
    """Procgen's levels of training come from the checkpoint alone. Typed levels are those to test on."""
    if not is_procgen(chosen):
        return [chosen]
    trained = build_env(stored) if stored else None
    return levels_to_test(chosen, trained, typed["start_level"], typed["num_levels"])


def _require_room(folder: Path, video: bool) -> None:
    """Only the files of an earlier `voltrl eval` may be replaced."""
    require(
        not (folder / "config.yaml").exists(),
        f"{folder} holds a training run, whose result.json this would replace. Give another run_dir.",
    )
    earlier = stored_result(folder)
    others = [] if "evaluation_seed" in earlier else list(folder.glob("result.json"))
    if video and not earlier.get("video"):
        others += [*folder.glob("media/eval.mp4"), *folder.glob("media/eval-*.mp4")]
    require(not others, f"This would replace {', '.join(map(str, others))}. Give another run_dir.")
