"""Measure what worker processes cost, and how long a simulator without a state API takes to resume.

python benchmarks/simulators.py [workers] [resume]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch

from voltrl.core import EnvConfig
from voltrl.core.policy import RandomPolicy
from voltrl.data.collector import Collector
from voltrl.envs import make_envs

COPIES, STEP_SECONDS, LAPS, STEPS_IN_A_LAP = 8, 0.01, 15, 40
TARGET = 1.15


class Waiting(gymnasium.Env):
    """Each step takes 10 ms, but no core, so that eight of them can run at once on any machine."""

    action_space = gymnasium.spaces.Box(-1, 1, (4,))

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.dtype(dtype).type)
        self._observation = self.observation_space.sample()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        return self._observation, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        time.sleep(STEP_SECONDS)
        return self._observation, 0.0, False, False, {}


def seconds(function: Callable[[], Any], repeats: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        function()
    return (time.perf_counter() - started) / repeats


def workers() -> None:
    """The two sides take turns, and the ratio is the median over those pairs of laps."""
    print("| Observation | Ours | `AsyncVectorEnv` | Ratio (range) | Without workers |\n|---|---|---|---|---|")
    for name, shape, dtype in (("17 floats", (17,), "float32"), ("3 × 84 × 84 bytes", (3, 84, 84), "uint8")):
        make, actions = partial(Waiting, shape, dtype), torch.zeros(COPIES, 4)
        gymnasium.register(task := f"Waiting{dtype}-v0", make)
        theirs = gymnasium.vector.AsyncVectorEnv([make] * COPIES)
        with make_envs(EnvConfig(task, workers=COPIES), COPIES) as ours, make_envs(task, COPIES) as alone:
            theirs.reset()
            for envs in (ours, alone):
                envs.reset(torch.ones(COPIES, dtype=torch.bool), range(COPIES))
            sides = partial(ours.step, actions), partial(theirs.step, actions.numpy())
            laps = [[seconds(side, STEPS_IN_A_LAP) for side in sides] for _ in range(LAPS + 1)][1:]
            sequential = seconds(partial(alone.step, actions), 10)
        theirs.close()
        ratios, (our_time, their_time) = [a / b for a, b in laps], 1000 * np.median(laps, axis=0)
        ratio = statistics.median(ratios)
        verdict = f"{ratio:.2f} ({min(ratios):.2f}–{max(ratios):.2f}){f', above {TARGET}' * (ratio > TARGET)}"
        print(f"| {name} | {our_time:.1f} ms | {their_time:.1f} ms | {verdict} | {1000 * sequential:.0f} ms |")


def resume() -> None:
    """A pool's history is at its longest about when a new pool is made, however long the run has been."""
    print("| Task | Copies | Steps replayed | Resume |\n|---|---|---|---|")
    for name, count in (("procgen/coinrun", 64), ("procgen/bigfish", 64), ("envpool/Pong-v5", 8)):
        with make_envs(name, count) as envs, make_envs(name, count) as resumed:
            collector = Collector(RandomPolicy(envs.spec), envs, explore=True, seed_of=lambda i, n: 1000 * n + i)
            pools: Any = envs
            longest: dict[str, Any] = {}
            for round_number in range(pools._lifetime // count + 1200):
                collector.step(random=True)
                if round_number % 50 == 0 and _replayed(state := envs.state_dict()) > _replayed(longest):
                    longest = state
            took = seconds(partial(resumed.load_state_dict, longest))
            assert np.array_equal(resumed.is_running, longest["is_running"])
            print(f"| `{name}` | {count} | {_replayed(longest):,} | {took:.0f} s |")


def _replayed(state: dict[str, Any]) -> int:
    return sum(int((pool["calls"][:, pool["members"]] == 1).sum()) for pool in state.get("pools", ()))


if __name__ == "__main__":
    parts = {"workers": workers, "resume": resume}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=" or ".join(parts))
    for part in parser.parse_args().parts or parts:
        parts[part]()
