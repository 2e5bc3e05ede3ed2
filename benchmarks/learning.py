"""Train each recipe over three seeds, and print the table of docs/recipes.md.

    python benchmarks/learning.py [--runs DIR] [--jobs N] [--dataset HOPPER.hdf5] [NAME ...]

Finished runs are kept and stopped ones resume, so the command can be repeated.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

SEEDS = (0, 1, 2)
EPISODES = "callbacks.evaluation.episodes=100"
BLIND = 'env.wrappers=[{entry_point:"gymnasium.wrappers:FilterObservation",kwargs:{filter_keys:[joints]}}]'
CUE = ["experiment=ppo", "env.id=voltrl/Cue-v0", "env_steps=61440"]
QTRANSFORMER_REACH = ["experiment=qtransformer_language", "data.dataset=reach-scripted-local", "trainer.max_steps=1500"]
RECIPES = {
    "qtransformer": ["experiment=qtransformer", "data.dataset=hopper-medium-local"],
    "qtransformer_bc": ["experiment=qtransformer_bc", "data.dataset=hopper-medium-local"],
    "qtransformer_pendulum": ["experiment=qtransformer_pendulum"],
    "qtransformer_bc_pendulum": [
        "experiment=qtransformer_bc",
        "data.dataset=pendulum-random-local",
        "model.bins=16",
        "trainer.max_steps=10000",
    ],
    "sac": ["experiment=sac"],
    "tdmpc2": ["experiment=tdmpc2"],
    "tdmpc2_terminating": ["experiment=tdmpc2", "env.id=InvertedPendulum-v5"],
    "tdmpc2_multitask": ["experiment=tdmpc2_multitask"],
    **{name: [f"experiment={name}"] for name in ("dreamer", "dreamer_v1", "dreamer_pixels", "dreamer_v1_pixels")},
    "gac": ["experiment=gac"],
    "iql": ["experiment=iql"],
    "td3": ["--config-dir", str(Path(__file__).parents[1] / "examples"), "experiment=td3"],
    **{name: [f"experiment={name}"] for name in ("ppo", "daac", "ppg", "dcpg", "ddcpg", "ppo_hopper")},
    "ppo_cartpole": ["experiment=ppo", "env.id=CartPole-v1", "env_steps=98304"],
    "qtransformer_language": ["experiment=qtransformer_language"],
    "sac_pixels": ["experiment=sac_pixels", EPISODES],
    "sac_blind": ["experiment=sac_pixels", EPISODES, BLIND],
    "ppo_pixels": ["experiment=ppo", "env.id=voltrl/Reach-v0", "env_steps=204800"],
    "qtransformer_pixels": [*QTRANSFORMER_REACH, EPISODES],
    "ppo_cue": [*CUE, "model.recurrent=true"],
    "ppo_cue_plain": CUE,
}


def train(overrides: list[str], seed: int, folder: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "voltrl", "train", *overrides, f"seed={seed}", f"run_dir={folder}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env={**os.environ, "OMP_NUM_THREADS": "1"})
    return json.loads((folder / "result.json").read_text())


def cell(result: dict[str, Any]) -> str:
    """For Procgen: the return on training levels, that on unseen ones, and the value's bias."""
    if training := result.get("training_levels"):
        return f"{training['return_mean']:.1f} / {result['return_mean']:.1f} / {result['value']['bias']:+.2f}"
    digits = 0 if abs(result["return_mean"]) >= 20 else 1 if abs(result["return_mean"]) > 1 else 2
    return f"{result['return_mean']:.{digits}f} ± {result['return_std']:.{digits}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(RECIPES)} and own_data")
    parser.add_argument("--runs", type=Path, default=Path("runs/learning"))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--dataset", help="adds own_data: the qtransformer recipe on this file")
    options = parser.parse_args()
    own = {"own_data": ["experiment=qtransformer", f"data.dataset={options.dataset}"]} if options.dataset else {}
    recipes = {**RECIPES, **own}
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {
            name: [pool.submit(train, recipes[name], seed, options.runs / f"{name}-{seed}") for seed in SEEDS]
            for name in options.names or recipes
        }
        print(
            f"| Run | Data | {' | '.join(f'Seed {seed}' for seed in SEEDS)} | Minutes |\n{'|---' * (len(SEEDS) + 3)}|"
        )
        for name, jobs in runs.items():
            results = [job.result() for job in jobs]
            data = "" if results[0]["data_return"] is None else f"{results[0]['data_return']:.0f}"
            returns = " | ".join(map(cell, results))
            minutes = sorted(result["wall_seconds"] / 60 for result in results)
            print(f"| `{name}` | {data} | {returns} | {minutes[0]:.1f}–{minutes[-1]:.1f} |", flush=True)
            for task in results[0].get("tasks", ()):
                cells = " | ".join("{return_mean:.0f} ± {return_std:.0f}".format(**r["tasks"][task]) for r in results)
                print(f"| {task} | | {cells} | |", flush=True)


if __name__ == "__main__":
    main()
