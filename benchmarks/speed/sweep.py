"""The `sweep` row times many seeds of PPO on CartPole, from the command to the finished report.

Both sides run one single-threaded job on each core. Our time includes starting up, compiling from an empty cache,
evaluating and saving.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from speed.cores import keep_to_cores
from speed.rows import PPO, SB3

NAME, TARGET = "sweep", 2.5
SEEDS, STEPS = 16, 100_000


def timed(commands: Sequence[Sequence[str]], variables: dict[str, str], cores: int) -> tuple[float, str]:
    """Run the commands one after another in a new folder. Return the seconds that they took, and the last output."""
    with tempfile.TemporaryDirectory() as folder:
        # torch keeps its precompiled headers in the temporary folder, wherever the rest of its cache is.
        empty = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/cache", "TMPDIR": folder, "OMP_NUM_THREADS": "1"}
        options = {"env": variables | empty, "cwd": folder, "preexec_fn": lambda: keep_to_cores(cores)}
        started = time.perf_counter()
        for command in commands:
            if (done := subprocess.run(command, capture_output=True, text=True, **options)).returncode:
                raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
        return time.perf_counter() - started, done.stdout


def measure(
    peer_python: str, variables: dict[str, str], cores: int, laps: int, seeds: int = SEEDS, steps: int = STEPS
) -> dict[str, Any]:
    voltrl = [sys.executable, "-m", "voltrl"]
    jobs = f"env_steps={steps} seed=range({seeds}) hydra/launcher=joblib hydra.launcher.n_jobs={cores}"
    ours = [
        [*voltrl, "train", "-m", *PPO.split(), *jobs.split(), "trainer.accelerator=cpu", "run_dir=runs"],
        [*voltrl, "report", "runs=runs", "out=report"],
    ]
    theirs = [[peer_python, "-m", "speed.sb3_sweep", str(steps), str(cores)]]
    rates: list[list[float]] = [[], []]
    for _ in range(laps):
        rates[0].append(seeds * steps / timed(ours, variables, cores)[0])
        rates[1].append(cores * steps / float(timed(theirs, variables, cores)[1].split()[-1]))
    ratios = [our_rate / their_rate for our_rate, their_rate in zip(*rates, strict=True)]
    return {
        "name": NAME,
        "target": TARGET,
        "unit": "steps/s",
        "against": SB3,
        "ratio": statistics.median(ratios),
        "ratios": ratios,
        "rates": [statistics.median(side) for side in rates],
        "peak_bytes": [],
        "matrix_share": None,
    }
