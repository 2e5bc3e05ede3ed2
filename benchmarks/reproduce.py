"""Train on the tasks of published results, and compare our returns with theirs.

A report then draws the curves against steps and against time. The published curves do not come with voltrl: download
them, and give their files or folders to --published.
"""

import json
from pathlib import Path
from statistics import fmean, pstdev
from typing import NamedTuple

import numpy as np

from trials import Trial, command_line, listed, measure_rows, parse, print_header, print_row, quoted, rounded, voltrl

EVALUATION, TRAINING = "eval/return_mean", "collect/return_mean"


class Row(NamedTuple):
    """`published` is the mean over seeds that `source` has after as many environment `steps`, or `their_steps`."""

    settings: str
    task: str
    steps: int
    published: float
    source: str
    metric: str = EVALUATION
    their_steps: int | None = None


CLEANRL_PPO = (
    "experiment=ppo_hopper data.num_envs=1 data.length=2048 data.batch_size=64 model.value_weight=0.5 "
    "model.value_clip=0.2 model.greedy=false optimizers.all.schedule=linear data.eval_rollouts=122"
)
TIANSHOU_SAC = (  # Its temperature is fixed. Its networks are 256 wide, and ours 128.
    "experiment=sac_hopper data.warmup_steps=10000 data.eval_every=10000 model.initial_temperature=0.2 "
    "optimizers.temperature.lr=1e-12"
)
TDMPC2_PAPER = "experiment=tdmpc2_paper data.eval_every=1250 callbacks.evaluation.episodes=1"
TDMPC2 = "experiment=tdmpc2_hour"
PLAIN_TDMPC2 = f"{TDMPC2} model.cloning_weight=0 model.normalize_observations=false"
GAC = "experiment=gac_hour"
PLAIN_GAC = f"{GAC} model.critic=plain"
DREAMER = "experiment=dreamer env.action_repeat=2 data.train_ratio=48 model.entropy_weight=3e-4 model.lr=1e-3"
DCPG = "experiment=dcpg env.num_levels=200"

ROWS = {
    # docs/benchmark/ppo_continuous_action.md in vwxyzjn/cleanrl
    "ppo_hopper": Row(CLEANRL_PPO, "Hopper-v4", 10**6, 2383, "CleanRL", TRAINING),
    "ppo_walker": Row(CLEANRL_PPO, "Walker2d-v4", 10**6, 2288, "CleanRL", TRAINING),
    "ppo_cheetah": Row(CLEANRL_PPO, "HalfCheetah-v4", 10**6, 1443, "CleanRL", TRAINING),
    # examples/mujoco/benchmark/Hopper-v3/result.json in thu-ml/tianshou, which counts from the end of the warm-up
    "sac_hopper": Row(TIANSHOU_SAC, "Hopper-v4", 310_000, 3388, "Tianshou"),
    # results/tdmpc2/ in nicklashansen/tdmpc2
    "tdmpc2_cartpole": Row(TDMPC2_PAPER, "dmc/cartpole-swingup", 100_000, 839, "TD-MPC2"),
    "tdmpc2_hour_walker": Row(TDMPC2, "dmc/walker-walk", 100_000, 962, "TD-MPC2"),
    "tdmpc2_hour_finger": Row(TDMPC2, "dmc/finger-spin", 100_000, 948, "TD-MPC2"),
    "tdmpc2_hour_cheetah": Row(TDMPC2, "dmc/cheetah-run", 100_000, 519, "TD-MPC2"),
    "tdmpc2_hour_reacher": Row(TDMPC2, "dmc/reacher-easy", 100_000, 937, "TD-MPC2"),
    "tdmpc2_hour_cup": Row(TDMPC2, "dmc/ball_in_cup-catch", 100_000, 981, "TD-MPC2"),
    "tdmpc2_hour_cartpole": Row(TDMPC2, "dmc/cartpole-swingup", 100_000, 839, "TD-MPC2"),
    "tdmpc2_hour_hopper": Row(TDMPC2, "dmc/hopper-hop", 300_000, 260, "TD-MPC2"),
    "tdmpc2_hour_acrobot": Row(TDMPC2, "dmc/acrobot-swingup", 300_000, 347, "TD-MPC2"),
    "tdmpc2_plain_cheetah": Row(PLAIN_TDMPC2, "dmc/cheetah-run", 100_000, 519, "TD-MPC2"),
    # Table 2 of Kim and Ermon, from one demonstration. Their code runs for 8M steps.
    "gac_hour_cup": Row(GAC, "dmc/ball_in_cup-catch", 240_000, 950, "GAC", their_steps=8_000_000),
    "gac_plain_cup": Row(PLAIN_GAC, "dmc/ball_in_cup-catch", 240_000, 950, "GAC", their_steps=8_000_000),
    # scores/dmc_proprio-dreamerv3.json.gz in danijar/dreamerv3
    "dreamer_small_walker": Row(DREAMER, "dmc/walker-walk", 100_000, 475, "DreamerV3"),
    "dreamer_small_cup": Row(DREAMER, "dmc/ball_in_cup-catch", 100_000, 730, "DreamerV3"),
    "dreamer_small_cheetah": Row(DREAMER, "dmc/cheetah-run", 100_000, 283, "DreamerV3"),
    # The return on unseen levels, in openai/train-procgen
    "dcpg_small_starpilot": Row(DCPG, "procgen/starpilot", 2_000_000, 9.6, "OpenAI's PPO"),
}


def final_training_return(trial: Trial) -> float:
    """Return the mean return of the training episodes in the last twentieth of the run, as CleanRL reports it.

    A logged row of short episodes has more of them, so it gets more weight.
    """
    columns = ("env_steps", "collect/length_mean", TRAINING)
    steps, lengths, returns = (np.array(trial.logged("run", column, beside=TRAINING)) for column in columns)
    return float(np.average(returns, weights=(steps > 0.95 * steps[-1]) / lengths))


def train(row: Row, trial: Trial, steps: int) -> tuple[float, float]:
    """Return the final return, and the minutes that the run took."""
    trial.train("run", *row.settings.split(), f"env.id={row.task}", f"env_steps={steps}")
    result = trial.result("run")
    final = final_training_return(trial) if row.metric == TRAINING else result["return_mean"]
    return final, result["wall_seconds"] / 60


def main() -> None:
    parser = command_line(__doc__, "reproduce")
    parser.add_argument("--steps", type=int, help="environment steps; by default as far as the published result")
    parser.add_argument("--published", type=Path, action="append", default=[], help="curves; can be given repeatedly")
    options = parse(parser, ROWS)
    steps = {name: options.steps or ROWS[name].steps for name in options.names}
    print_header("Row", "Task", "Steps", "Each seed", "Mean ± deviation", "Published", "Minutes")
    for name, seeds in measure_rows(options, lambda name, trial: train(ROWS[name], trial, steps[name])):
        row, (returns, minutes) = ROWS[name], zip(*seeds, strict=True)
        ours = f"{steps[name]:,}", listed(returns), f"{rounded(fmean(returns))} ± {rounded(pstdev(returns))}"
        published = f"{row.source}: {row.published} at {row.their_steps or row.steps:,}"
        print_row(f"`{name}`", row.task, *ours, published, f"{max(minutes):.0f}")
    for metric in dict.fromkeys(ROWS[name].metric for name in options.names):
        runs = [str(options.runs / name) for name in options.names if ROWS[name].metric == metric]
        files = {"runs": runs, "published": list(map(str, options.published)) if metric == EVALUATION else []}
        lists = [f"{key}={json.dumps(paths, ensure_ascii=False)}" for key, paths in files.items() if paths]
        out = options.runs / f"report-{metric.partition('/')[0]}"
        voltrl("report", *lists, f"metric={metric}", quoted("out", out))
        print(f"\nThe curves are in {out / 'index.html'}.")


if __name__ == "__main__":
    main()
