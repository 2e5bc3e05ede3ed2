"""Measure what compiling costs and what it saves, and print the table of compile times in docs/performance.md.

    python benchmarks/compiling.py [--device cuda] [--threads N] [NAME ...]

A run is timed three times: eagerly, with an empty cache, and with the cache that it has filled. The cost of compiling
is the extra time that it takes to get through its first updates.
"""

import argparse
import math
import os
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from run import Worker
from speed.rows import ROWS

RUNS = {  # a row of run.py, and the setting that compiles it
    "ppo": "compile=auto",
    "ppo_hopper": "compile=auto",
    "sac": "compile=auto",
    "qtransformer_update": "compile=auto",
    "tdmpc2_update": "compile=auto",
    "dreamer_state": "compile=auto",
    "ppo_impala": "compile=true",
}


def measure(name: str, options: argparse.Namespace, cache: Path) -> str:
    # torch keeps its precompiled headers in the temporary folder, wherever the rest of its cache is.
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(cache / "inductor"), TMPDIR=str(cache))
    side, laps = ROWS[name].ours, ROWS[name].laps
    eager_side = side._replace(arguments=(*side.arguments, "compile=false"))
    compiled_side = side._replace(arguments=(*side.arguments, RUNS[name]))
    with closing(Worker(eager_side, options)) as worker:
        worker.ask()  # the first start also reads the libraries from the disk
    with ExitStack() as stack:
        workers, starts = [], []
        for each in (eager_side, compiled_side, compiled_side):
            workers.append(stack.enter_context(closing(Worker(each, options))))
            starts.append(workers[-1].ask()["seconds"])
        rounds = [[worker.ask("lap")["seconds"] / side.ticks for worker in workers[::2]] for _ in range(laps)]
    gains = [eager / compiled for eager, compiled in rounds]
    saved = statistics.median(eager - compiled for eager, compiled in rounds)
    costs = [max(0, start - starts[0] + saved * side.warmup) for start in starts[1:]]
    pays_from = " / ".join(f"{math.ceil(cost / saved):,}" for cost in costs) if saved > 0 else "never"
    cells = [
        f"`{name}`",
        f"{statistics.median(eager for eager, _ in rounds) * 1000:,.1f} ms",
        f"**{statistics.median(gains):.2f}** ({min(gains):.2f}–{max(gains):.2f})",
        " / ".join(f"{cost:.0f}" for cost in costs) + " s",
        pays_from,
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(RUNS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=min(2, os.cpu_count() or 1))
    options = parser.parse_args(namespace=argparse.Namespace(cpu_time=False))
    if unknown := [name for name in options.names if name not in RUNS]:
        parser.error(f"there is no row {unknown[0]}. The rows are {', '.join(RUNS)}.")
    print("| Run | Eager, for each update | Speed-up (range) | Cost, cold / cached | Pays from update, cold / cached |")
    print("|---" * 5 + "|")
    for name in options.names or RUNS:
        with tempfile.TemporaryDirectory() as cache:
            print(measure(name, options, Path(cache)), flush=True)


if __name__ == "__main__":
    main()
