"""voltrl's sides."""

from typing import Any

import numpy as np
import pytorch_lightning as pl

from voltrl.algorithms.tdmpc2 import TDMPC2
from voltrl.cli.main import run
from voltrl.core import Box, Spec

from speed.laps import Laps
from speed.rows import VECTORS
from speed.tasks import ACTION_SIZE, STATE_SIZE


class Ticker(pl.Callback):
    """It has no batch hook, because a run with one goes through Lightning's loop at every update."""

    laps: Laps

    def on_train_start(self, trainer: Any, _: Any) -> None:
        after_update = trainer.datamodule.after_update

        def tick(outputs: Any) -> None:
            after_update(outputs)
            self.laps.tick()

        trainer.datamodule.after_update = tick


def fit(laps: Laps, *settings: str) -> None:
    Ticker.laps = laps
    if "data.dataset=random.hdf5" in settings:
        run(["collect", "policy=random", VECTORS, "steps=5000", "out=random.hdf5"])
    endless = ["trainer.max_steps=100000000", "data.eval_every=100000000", "callbacks.evaluation.episodes=1"]
    timing = ["+callbacks.ticker._target_=speed.ours.Ticker", *["compile=false"] * laps.counts_flops]
    run(["train", *settings, *endless, *timing, f"trainer.accelerator={laps.device}", "run_dir=run"])


def plan(laps: Laps) -> None:
    model = TDMPC2(Spec(Box((STATE_SIZE,)), Box.unit(ACTION_SIZE))).to(laps.device)
    if not laps.counts_flops:
        model.enable_compile()  # as a run does by default
    policy, observation = model.policy(), np.zeros(STATE_SIZE, np.float32)
    laps.repeat(lambda: policy.act(observation, explore=True))
