"""Measure voltrl's speed beside its peers', and print the table of docs/performance.md.

    python benchmarks/run.py [--json FILE] [--device cuda] [--threads N] [--laps N] [NAME ...]

The two sides of a row are processes that warm up, and then take turns: one runs a lap while the other waits.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from speed import startup
from speed.rows import CUDA_ROWS, MATRIX_RATE, ROWS, Row, Side

FOLDER = Path(__file__).resolve().parent
PEERS = ("stable-baselines3==2.9.2", "sheeprl==0.8.4")


class Worker:
    """One side, in a process of its own. `speed/laps.py` is the other end."""

    def __init__(self, side: Side, options: argparse.Namespace) -> None:
        python = peer_python(options.peers) if side.module in ("sb3", "sheep") else sys.executable
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log.txt"
        variables = {"OMP_NUM_THREADS": str(options.threads), "PYTHONPATH": str(FOLDER), "WANDB_MODE": "offline"}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-m", "speed.laps", json.dumps({**side._asdict(), "device": options.device})],
                env={**os.environ, **variables, "VOLTRL_DATA_DIR": self._folder.name},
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


def peer_python(folder: Path) -> str:
    """An environment for the peers, made on first use. It sees ours, so both sides have one torch and simulator."""
    python, stamp = folder.resolve() / "bin" / "python", folder / "installed"
    if not stamp.exists() or stamp.read_text() != " ".join(PEERS):
        print(f"Installing {' and '.join(PEERS)} in {folder}, once.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
        (packages / "voltrl.pth").write_text(sysconfig.get_path("purelib"))
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-compile", *PEERS], check=True)
        stamp.write_text(" ".join(PEERS))
    return str(python)


def measure(row: Row, options: argparse.Namespace, matrix: Worker) -> dict[str, Any]:
    """Rates are per second. A ratio compares two laps that ran one after the other, and the result is their median."""
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(side, options))) for side in (row.ours, row.peer) if side]
        for worker in workers:
            worker.ask()
        rounds = [[worker.ask("lap") for worker in (*workers, matrix)] for _ in range(options.laps or row.laps)]
        flops = workers[0].ask("count")["flops"] / row.units if row.counts_flops else None
    rates = [[row.units / lap["seconds"] for lap in laps] for laps in list(zip(*rounds, strict=True))[:-1]]
    peaks = [MATRIX_RATE.flops / laps[-1]["seconds"] for laps in rounds]
    shares = [flops * rate / peak for rate, peak in zip(rates[0], peaks, strict=True)] if flops else None
    ratios = [ours / theirs for ours, theirs in zip(*rates, strict=True)] if row.peer else shares
    return {
        **{key: getattr(row, key) for key in ("name", "target", "unit", "against")},
        "ratio": statistics.median(ratios),
        "ratios": ratios,
        "rates": [statistics.median(side) for side in rates],
        "peak_bytes": [lap["peak_bytes"] for lap in rounds[-1][:-1]],
        "matrix_share": shares and statistics.median(shares),
        "matrix_flops": statistics.median(peaks),
    }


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
    names = [*ROWS, *startup.ROWS, *CUDA_ROWS]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(names)}")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda adds compiled and bf16 rows")
    parser.add_argument("--threads", type=int, default=min(2, os.cpu_count() or 1), help="of each side")
    parser.add_argument("--laps", type=int, help="replaces each row's own number")
    parser.add_argument("--peers", type=Path, default=FOLDER.parent / ".venv-peers", help="the peers' environment")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in names]:
        parser.error(f"there is no row {unknown[0]}. The rows are {', '.join(names)}.")
    if options.device == "cuda" and subprocess.call(
        [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    ):
        parser.error("--device cuda needs a GPU, and torch finds none.")
    chosen = options.names or [name for name in names if name not in CUDA_ROWS or options.device == "cuda"]
    print("| Row | Against | Ours / theirs | Ratio (range) | Target | Peak MB | Of matrix rate |\n" + "|---" * 7 + "|")
    results = []
    with closing(Worker(MATRIX_RATE.side, options)) as matrix:
        matrix.ask()
        for name in chosen:
            row = (ROWS | CUDA_ROWS).get(name)
            results.append(measure(row, options, matrix) if row else startup.measure(name, options.laps or 3))
            print(line(results[-1]), flush=True)
            if options.json:
                options.json.write_text(json.dumps(results, indent=2) + "\n")
    if rates := [result["matrix_flops"] for result in results if "matrix_flops" in result]:
        print(f"\nMatrix products: {statistics.median(rates) / 1e9:,.0f} GFLOP/s on {options.threads} threads.")


if __name__ == "__main__":
    main()
