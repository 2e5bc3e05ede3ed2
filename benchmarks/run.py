"""Measure voltrl's speed beside its peers', and print the table of docs/performance.md.

    python benchmarks/run.py [--json FILE] [--device cuda] [--threads N] [--laps N] [--prepare] [NAME ...]

The two sides of a row are processes that warm up, and then take turns: one runs a lap while the other waits.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path
from typing import Any

from speed import peers, startup, sweep
from speed.rows import CUDA_ROWS, MATRIX_RATE, REJAX, ROWS, SBX, Row, Side

FOLDER = Path(__file__).resolve().parent


class Worker:
    """One side, in a process of its own. `speed/laps.py` is the other end."""

    def __init__(self, side: Side, options: argparse.Namespace, *, counts_flops: bool = False) -> None:
        python = peers.peer_python(side.module, folder=options.peers) if side.module in peers.PEERS else sys.executable
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log.txt"
        task = {**side._asdict(), "device": options.device, "counts_flops": counts_flops, "cpu_time": options.cpu_time}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-m", "speed.laps", json.dumps(task)],
                env={**variables(options), "VOLTRL_DATA_DIR": self._folder.name},
                cwd=self._folder.name,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                bufsize=1,
            )

    def ask(self, command: str | None = None) -> dict[str, float]:
        """With no command, wait for the end of the warm-up."""
        if command:
            print(command, file=self._process.stdin)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"{self._process.args[-1]} ended:\n{self._log.read_text()[-3000:]}")
        return json.loads(answer)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._folder.cleanup()


class MatrixRate:
    """Times large matrix products with each library. `rates` has the FLOP/s of all their laps."""

    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self._options, self._stack = options, stack
        self.rates: dict[str, list[float]] = defaultdict(list)

    @cached_property
    def _workers(self) -> dict[str, Worker]:
        sides = MATRIX_RATE.sides(self._options.device)
        workers = {name: self._stack.enter_context(closing(Worker(sides[name], self._options))) for name in sides}
        for worker in workers.values():
            worker.ask()
        return workers

    def lap(self) -> float:
        """Return the rate of the fastest library."""
        for library, worker in self._workers.items():
            self.rates[library].append(MATRIX_RATE.flops / worker.ask("lap")["seconds"])
        return max(rates[-1] for rates in self.rates.values())


def variables(options: argparse.Namespace) -> dict[str, str]:
    """Return a side's environment. The peers need our source for the allocator's settings."""
    folders = os.pathsep.join(map(str, (FOLDER, FOLDER.parent / "src")))
    return {**os.environ, "OMP_NUM_THREADS": str(options.threads), "PYTHONPATH": folders, "WANDB_MODE": "offline"}


def count_flops(row: Row, options: argparse.Namespace) -> float:
    """Count our operations for one unit of work, in a process that runs eagerly."""
    with closing(Worker(row.ours, options, counts_flops=True)) as worker:
        worker.ask()
        return worker.ask("lap")["flops"] / row.units


def measure(row: Row, options: argparse.Namespace, matrix: MatrixRate) -> dict[str, Any]:
    """Rates are per second. A ratio compares two laps that ran one after the other, and the result is their median."""
    flops = count_flops(row, options) if row.counts_flops else None
    rounds, peaks = [], []
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(side, options))) for side in (row.ours, row.peer) if side]
        for worker in workers:
            worker.ask()
        for _ in range(options.laps or row.laps):
            rounds.append([worker.ask("lap") for worker in workers])
            if flops:
                peaks.append(matrix.lap())
    rates = [[row.units / lap["seconds"] for lap in laps] for laps in zip(*rounds, strict=True)]
    shares = [flops * rate / peak for rate, peak in zip(rates[0], peaks, strict=True)] if flops else None
    ratios = [ours / theirs for ours, theirs in zip(*rates, strict=True)] if row.peer else shares
    return {
        **{key: getattr(row, key) for key in ("name", "target", "unit", "against")},
        "ratio": statistics.median(ratios),
        "ratios": ratios,
        "rates": [statistics.median(side) for side in rates],
        "peak_bytes": [lap["peak_bytes"] for lap in rounds[-1]],
        "matrix_share": shares and statistics.median(shares),
    }


def measure_named(name: str, options: argparse.Namespace, matrix: MatrixRate) -> dict[str, Any]:
    if name == sweep.NAME:
        python = peers.peer_python("sb3", folder=options.peers)
        return sweep.measure(python, variables(options), options.threads, options.laps or 1, *options.sweep_size)
    if name in startup.ROWS:
        return startup.measure(name, options.laps or 3)
    return measure((ROWS | CUDA_ROWS)[name], options, matrix)


def prepare(rows: list[Row], options: argparse.Namespace) -> None:
    """Install the peers, and fill the cache with our compiled code."""
    modules = {row.peer.module for row in rows if row.peer}
    peers.peer_python(*sorted(modules & peers.PEERS.keys()), folder=options.peers)
    for side, name in {row.ours: row.name for row in rows}.items():
        with closing(Worker(side, options)) as worker:
            worker.ask()
        print(f"{name} is ready.", flush=True)


def line(result: dict[str, Any]) -> str:
    ratios, target, share = result["ratios"], result["target"], result["matrix_share"]
    cells = [
        f"`{result['name']}`",
        result["against"],
        f"{' / '.join(f'{rate:,.{0 if rate >= 100 else 2}f}' for rate in result['rates'])} {result['unit']}",
        f"**{result['ratio']:.2f}** ({min(ratios):.2f}–{max(ratios):.2f})",
        f"{target}{'' if result['ratio'] >= target else ', missed'}",
        " / ".join(f"{peak / 1e6:,.0f}" for peak in result["peak_bytes"]),
        f"{share:.0%}" if share else "",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    names = [*ROWS, sweep.NAME, *startup.ROWS, *CUDA_ROWS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda adds compiled and bf16 rows")
    parser.add_argument(
        "--threads", type=int, default=min(2, os.cpu_count() or 1), help="of each side; in a sweep, its jobs"
    )
    parser.add_argument("--laps", type=int, help="replaces each row's own number")
    parser.add_argument("--prepare", action="store_true", help="only install the peers and compile")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with --threads 1")
    parser.add_argument("--peers", type=Path, default=peers.FOLDER, help="the peers' environment")
    parser.add_argument("--sweep-size", type=int, nargs=2, default=(), help=argparse.SUPPRESS)  # seeds and steps
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in names]:
        parser.error(f"there is no row {unknown[0]}. The rows are {', '.join(names)}.")
    cpu_rows = [sweep.NAME, *(name for name, row in ROWS.items() if row.against in (SBX, REJAX))]
    if options.device == "cuda" and (refused := [name for name in options.names if name in cpu_rows]):
        parser.error(f"the row {refused[0]} runs only on the CPU.")
    if options.device == "cuda" and subprocess.call(
        [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    ):
        parser.error("--device cuda needs a GPU, and torch finds none.")
    chosen = options.names or [
        name for name in names if name not in (cpu_rows if options.device == "cuda" else CUDA_ROWS)
    ]
    if options.prepare:
        return prepare([row for name, row in (ROWS | CUDA_ROWS).items() if name in chosen], options)
    print("| Row | Against | Ours / theirs | Ratio (range) | Target | Peak MB | Of matrix rate |\n" + "|---" * 7 + "|")
    results = []
    with ExitStack() as stack:
        matrix = MatrixRate(options, stack)
        for name in chosen:
            results.append(measure_named(name, options, matrix))
            print(line(results[-1]), flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=2) + "\n")
    if rates := [f"{name} {statistics.median(laps) / 1e9:,.0f}" for name, laps in matrix.rates.items()]:
        print(f"\nMatrix products on {options.threads} threads, in GFLOP/s: {', '.join(rates)}.")


if __name__ == "__main__":
    main()
