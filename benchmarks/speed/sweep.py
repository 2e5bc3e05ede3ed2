"""The `sweep` row times many seeds of PPO on CartPole, from the command to the finished report.

Both sides run one single-threaded job on each core. The time includes starting up, compiling from an empty cache,
evaluating and saving. The peak memory is that of a side's largest process.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from speed.cores import keep_to_cores
from speed.rows import PPO, SB3

NAME, TARGET = "sweep", 2.5
SEEDS, STEPS = 16, 100_000


def timed(commands: Sequence[Sequence[str]], variables: dict[str, str], cores: int) -> tuple[float, int]:
    """Run the commands one after another in a new folder. Return the seconds that they took, and the peak bytes."""
    with tempfile.TemporaryDirectory() as folder, open(log := Path(folder, "log.txt"), "w") as output:
        # torch keeps its precompiled headers in the temporary folder, wherever the rest of its cache is.
        empty = {"TORCHINDUCTOR_CACHE_DIR": str(Path(folder, "cache")), "TMPDIR": folder}
        started, peak = time.perf_counter(), 0
        for command in commands:
            process = subprocess.Popen(
                command,
                env={**variables, **empty, "OMP_NUM_THREADS": "1"},
                cwd=folder,
                stdout=output,
                stderr=output,
                preexec_fn=lambda: keep_to_cores(cores),
            )
            _, process.returncode, usage = os.wait4(process.pid, 0)
            if process.returncode:
                raise RuntimeError(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
            peak = max(peak, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
        return time.perf_counter() - started, peak


def measure(
    peer_python: str, variables: dict[str, str], cores: int, laps: int, seeds: int = SEEDS, steps: int = STEPS
) -> dict[str, Any]:
    voltrl = [sys.executable, "-m", "voltrl"]
    jobs = f"env_steps={steps} seed=range({seeds}) hydra/launcher=joblib hydra.launcher.n_jobs={cores}"
    ours = [
        [*voltrl, "train", "-m", *PPO.split(), *jobs.split(), "trainer.accelerator=cpu", "run_dir=runs"],
        [*voltrl, "report", "runs=runs", "out=report"],
    ]
    theirs = [[peer_python, "-m", "speed.sb3_sweep", str(seeds), str(steps), str(cores)]]
    rounds = [[timed(side, variables, cores) for side in (ours, theirs)] for _ in range(laps)]
    rates = [[seeds * steps / seconds for seconds, _ in side] for side in zip(*rounds, strict=True)]
    ratios = [our_rate / their_rate for our_rate, their_rate in zip(*rates, strict=True)]
    return {
        "name": NAME,
        "target": TARGET,
        "unit": "steps/s",
        "against": SB3,
        "ratio": statistics.median(ratios),
        "ratios": ratios,
        "rates": [statistics.median(side) for side in rates],
        "peak_bytes": [peak for _, peak in rounds[-1]],
        "matrix_share": None,
    }
