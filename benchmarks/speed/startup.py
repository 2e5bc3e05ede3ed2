"""The rows on starting up. Their ratio is the time allowed over the time taken."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROWS = {"help": (1.0, "1 s"), "first_step": (3.0, "3 s after the imports")}

_IMPORTS = "import os, torch, pytorch_lightning, torchrl; os._exit(0)"
_TRAIN = "-m voltrl train experiment=sac run_dir=run +callbacks.stop._target_=speed.startup.stop_at_first_update"


def stop_at_first_update() -> Any:
    from pytorch_lightning import Callback

    class Stop(Callback):
        only_observes = True

        def on_train_batch_end(self, *_: Any) -> None:
            os._exit(0)

    return Stop()


def seconds(*arguments: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started, variables = time.perf_counter(), {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
        subprocess.run([sys.executable, *arguments], cwd=folder, env=variables, check=True, capture_output=True)
        return time.perf_counter() - started


def measure(name: str, laps: int) -> dict[str, Any]:
    """The first step is SAC's first update, which follows its 1,000 random steps."""
    allowed, against = ROWS[name]
    times = [
        seconds("-m", "voltrl", "--help") if name == "help" else seconds(*_TRAIN.split()) - seconds("-c", _IMPORTS)
        for _ in range(laps)
    ]
    ratios = [allowed / max(taken, 0.01) for taken in times]
    facts = {"name": name, "target": 1, "unit": "s", "against": against, "peak_bytes": [], "matrix_share": None}
    return {**facts, "ratio": statistics.median(ratios), "ratios": ratios, "rates": [statistics.median(times)]}
