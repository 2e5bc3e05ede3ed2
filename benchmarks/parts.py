"""Time the work that has no peer: replay options, a recurrent policy, evaluating, collecting, acting and chunks.

    python benchmarks/parts.py [replay] [recurrent] [playing] [acting] [chunks]

Everything runs eagerly on one thread, through voltrl's commands. The times are CPU times.
"""

import argparse
import io
import itertools
import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stdout
from pathlib import Path
from typing import Any, ClassVar

import gymnasium
import numpy as np
import pytorch_lightning as pl
import torch

from voltrl import load_policy
from voltrl.cli.main import run

from speed.rows import PENDULUMS

Timings = Iterator[tuple[str, float]]
UPDATES, TASK = 200, "Walker2d-v4"


class Stopwatch(pl.Callback):
    """Adds up the time that goes into the DataModule, and that of the updates. It leaves out the first update."""

    seconds: ClassVar[Counter[str]] = Counter()

    def on_train_batch_start(self, *_: Any) -> None:
        self.seconds["data"] += self.lap()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self.seconds["update"] += self.lap()
        if trainer.global_step == 1:
            self.seconds.clear()

    def lap(self) -> float:
        earlier, self.latest = getattr(self, "latest", 0.0), time.process_time()
        return self.latest - earlier


def seconds(work: Callable[[], Any], repeats: int = 1) -> float:
    started = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - started) / repeats


def voltrl(command: str) -> None:
    with redirect_stdout(io.StringIO()):
        run(command.split())


def train(settings: str, updates: int) -> Path:
    folder = Path(tempfile.mkdtemp(dir="."))
    fixed = (
        "compile=false callbacks.evaluation.episodes=1 baseline_seconds=0 +callbacks.watch._target_=__main__.Stopwatch"
    )
    voltrl(f"train {settings} {fixed} trainer.max_steps={updates} data.eval_every={updates} run_dir={folder}")
    return folder / "checkpoints" / "last.ckpt"


def replay() -> Timings:
    runs = {
        f"{rows:,} rows, {kind}": f"experiment=sac {PENDULUMS} model.width=8 data.num_envs=2000 "
        f"data.warmup_steps={rows} data.prioritized={kind == 'prioritised'}"
        for rows in (10_000, 1_000_000)
        for kind in ("uniform", "prioritised")
    }
    runs |= {f"15 bits, data.her={on}": f"experiment=dqn_her data.her={on}" for on in ("false", "true")}
    for title, settings in runs.items():
        train(f"{settings} data.batch_size=256 data.warmup_updates={UPDATES}", UPDATES)
        yield f"A batch of 256 from {title}", Stopwatch.seconds["data"] / UPDATES


def recurrent() -> Timings:
    sizes = "data.num_envs=24 data.length=96 data.batch_size=576 data.epochs=1 model.width=96"
    for on in ("false", "true"):
        train(f"experiment=ppo_hopper env.id=CartPole-v1 {sizes} model.recurrent={on}", 17)
        yield f"PPO's step of 24 CartPoles, model.recurrent={on}", Stopwatch.seconds["data"] / (4 * 96)
        yield f"Its update on 576 steps, model.recurrent={on}", Stopwatch.seconds["update"] / 16


def playing() -> Timings:
    checkpoint, env = train(f"experiment=sac env.id={TASK}", 1), gymnasium.make(TASK)
    env.reset(seed=0)
    yield f"A step of {TASK} alone", seconds(lambda: env.step(env.action_space.sample())[2] and env.reset(), 5000)
    took = seconds(lambda: voltrl(f"eval ckpt_path={checkpoint} episodes=300 baseline_seconds=0 run_dir=eval"))
    yield "A step of `voltrl eval`", took / (300 * json.loads(Path("eval/result.json").read_text())["length_mean"])
    took = seconds(lambda: voltrl(f"collect ckpt_path={checkpoint} env.id={TASK} steps=20000 out=steps.hdf5"))
    yield "A step of `voltrl collect`", took / 20_000


def acting() -> Timings:
    recipes = {
        "SAC": "experiment=sac env.id=Hopper-v4",
        "recurrent PPO": "experiment=ppo_hopper model.recurrent=true",
        "Q-Transformer": "experiment=qtransformer data.generated_steps=1000",
    }
    observation = np.zeros(11)
    for name, settings in recipes.items():
        policy = load_policy(train(settings, 1))
        yield f"`policy.act` of {name}, on Hopper", seconds(lambda policy=policy: policy.act(observation), 500)


def chunks() -> Timings:
    """An action's time is the mean over a chunk's steps, of which only the first chooses."""
    observation, data = np.zeros(11), "data.dataset=hopper-medium-local data.generated_steps=1000"
    for name, chunk in itertools.product(("qc", "qtransformer_ogbench"), (1, 5)):
        policy = load_policy(train(f"experiment={name} {data} model.chunk={chunk}", 41))
        yield f"An update of `{name}` on Hopper, model.chunk={chunk}", Stopwatch.seconds["update"] / 40
        yield "Its `policy.act`, for each step", seconds(lambda policy=policy: policy.act(observation), 500)


def main() -> None:
    parts = {part.__name__: part for part in (replay, recurrent, playing, acting, chunks)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    names = parser.parse_args().parts or parts
    if unknown := set(names) - set(parts):
        parser.error(f"there is no part {', '.join(unknown)}.")
    torch.set_num_threads(1)
    print("| Work | ms |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name in names:
            for title, taken in parts[name]():
                print(f"| {title} | {1000 * taken:.2f} |", flush=True)


if __name__ == "__main__":
    main()
