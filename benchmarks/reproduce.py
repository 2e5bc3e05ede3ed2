"""Train PPO on MuJoCo at CleanRL's settings, and compare it with the returns that CleanRL publishes.

    python benchmarks/reproduce.py [--seeds 0,1,2] [--runs DIR] [--jobs N] [--figure FILE] [TASK ...]

CleanRL's figure is the return of the last training episodes, so ours is too. Finished runs are kept and stopped ones
resume, so the command can be repeated.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.claim_trials import Trial
from benchmarks.claims import seed_list
from voltrl.report.figures import STYLE
from voltrl.system.metrics_file import read_metrics

PUBLISHED = {"Hopper-v4": (2383, 272), "Walker2d-v4": (2288, 572), "HalfCheetah-v4": (1443, 46)}
"""The mean and deviation over seeds, from docs/benchmark/ppo_continuous_action.md in vwxyzjn/cleanrl."""

STEPS, POINTS = 1_000_000, 20
SETTINGS = (
    *("experiment=ppo_hopper", f"env_steps={STEPS}", "data.num_envs=1", "data.length=2048", "data.batch_size=64"),
    *("model.value_weight=0.5", "model.value_clip=0.2", "model.greedy=false", "optimizers.all.schedule=linear"),
    "data.eval_rollouts=122",
)


def training_curve(trial: Trial, task: str) -> np.ndarray:
    """Train, and return the mean return of the training episodes in each twentieth of the run.

    A logged row is the mean over one rollout. A rollout of short episodes has more of them, so it gets more weight.
    """
    trial.train(task, *SETTINGS, f"env.id={task}")
    rows = [row for row in read_metrics(trial.folder(task) / "metrics.csv") if "collect/return_mean" in row]
    columns = ("env_steps", "collect/return_mean", "collect/length_mean")
    steps, returns, lengths = (np.array([float(row[column]) for row in rows]) for column in columns)
    parts = (steps.astype(int) - 1) * POINTS // STEPS
    return np.bincount(parts, returns / lengths) / np.bincount(parts, 1 / lengths)


def draw(curves: dict[str, list[np.ndarray]], path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure((max(4.8, 3.2 * len(curves)), 2.9), layout="constrained")
        for axes, (task, seeds) in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True):
            ours = axes.plot(np.linspace(0, STEPS, POINTS + 1)[1:], np.transpose(seeds), color="C0", linewidth=1)
            mean, deviation = PUBLISHED[task]
            published = axes.errorbar(1.03 * STEPS, mean, deviation, color="C1", marker="o", capsize=3, linestyle="")
            axes.set(title=task, xlabel="environment steps", ylabel="training return")
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        labels = ["voltrl, a line for each seed", "CleanRL at the end, mean ± deviation"]
        figure.legend([ours[0], published], labels, loc="outside lower center", ncols=2, frameon=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"any of {', '.join(PUBLISHED)}; by default all")
    parser.add_argument("--seeds", type=seed_list, default=[0, 1, 2], help="such as 0,1,2")
    parser.add_argument("--runs", type=Path, default=Path("runs/reproduce"))
    parser.add_argument("--jobs", type=int, default=2, help="runs side by side, with one thread each")
    parser.add_argument("--figure", type=Path, help="by default, ppo.png in the runs' folder")
    options = parser.parse_args()
    if unknown := [task for task in options.tasks if task not in PUBLISHED]:
        parser.error(f"there is no published figure for {', '.join(unknown)}. Choose from {', '.join(PUBLISHED)}.")
    pool = ThreadPoolExecutor(options.jobs)
    try:
        jobs = {
            task: [pool.submit(training_curve, Trial(options.runs, seed), task) for seed in options.seeds]
            for task in dict.fromkeys(options.tasks or PUBLISHED)
        }
        curves = {task: [job.result() for job in seeds] for task, seeds in jobs.items()}
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, no further run starts
    print("| Task | Each seed | Mean ± deviation | CleanRL |\n|---|---|---|---|")
    for task, seeds in curves.items():
        ends, (mean, deviation) = np.array(seeds)[:, -1], PUBLISHED[task]
        each = ", ".join(f"{end:.0f}" for end in ends)
        print(f"| {task} | {each} | {ends.mean():.0f} ± {ends.std():.0f} | {mean} ± {deviation} |")
    draw(curves, options.figure or options.runs / "ppo.png")


if __name__ == "__main__":
    main()
