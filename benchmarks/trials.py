"""The scripts that train for results share a command line, a pool of seeds, and voltrl's commands in a subprocess.

Finished runs are kept and stopped ones resume, so each script can be repeated after an interruption.
"""

import argparse
import fnmatch
import json
import os
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voltrl.system.metrics_file import read_metrics

_OTHER_EPISODES = 1000
_PROBING = threading.Lock()


class TrialError(Exception):
    pass


def voltrl(*words: str) -> None:
    """Run a command on one thread."""
    command = [sys.executable, "-m", "voltrl", *words]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "OMP_NUM_THREADS": "1"})
    if done.returncode:
        raise TrialError(f"This ended with status {done.returncode}:\n{shlex.join(command)}\n{done.stderr[-2000:]}")


def quoted(key: str, path: Path) -> str:
    """Hydra would read a comma in a path as a sweep."""
    return f"{key}={json.dumps(str(path), ensure_ascii=False)}"


@dataclass(frozen=True)
class Trial:
    """The runs of one row and one seed. Each has a name."""

    root: Path
    seed: int

    @property
    def evaluation_seed(self) -> int:
        """The method and its control play the same episodes, which are not those that training logged."""
        return self.seed + _OTHER_EPISODES

    def folder(self, name: str) -> Path:
        return self.root / f"seed-{self.seed}" / name

    def train(self, name: str, *overrides: str) -> Path:
        """Return the final checkpoint. If the folder's run has other settings, the command refuses."""
        voltrl("train", *overrides, f"seed={self.seed}", "baseline_seconds=0", quoted("run_dir", self.folder(name)))
        return self.folder(name) / "checkpoints" / "last.ckpt"

    def evaluate(self, name: str, checkpoint: Path, *overrides: str) -> dict[str, Any]:
        settings = (quoted("ckpt_path", checkpoint), f"seed={self.evaluation_seed}", "baseline_seconds=60")
        voltrl("eval", *settings, *overrides, quoted("run_dir", self.folder(f"{name}-evaluation")))
        return self.result(f"{name}-evaluation")

    def probe(self, measure: Callable[[Path, int], float], name: str) -> float:
        """Measure a run's final checkpoint in this process. Probes seed the global generators, so they take turns."""
        with _PROBING:
            return measure(self.folder(name) / "checkpoints" / "last.ckpt", self.evaluation_seed)

    def result(self, name: str) -> dict[str, Any]:
        return json.loads((self.folder(name) / "result.json").read_text())

    def logged(self, name: str, column: str, beside: str | None = None) -> list[float]:
        """Return a column of `metrics.csv`. With `beside`, return it from the rows that have that other column."""
        rows = read_metrics(self.folder(name) / "metrics.csv")
        return [float(row[column]) for row in rows if (beside or column) in row]


def command_line(doc: str, runs: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a row, or a pattern such as 'ppo*'; by default all")
    parser.add_argument("--seeds", type=_seeds, default=[0, 1, 2], help="such as 0,1,2")
    parser.add_argument("--runs", type=Path, default=Path("runs", runs), help="give a new one for new code")
    parser.add_argument("--jobs", type=int, default=2, help="runs side by side, with one thread each")
    return parser


def parse(parser: argparse.ArgumentParser, rows: Collection[str], words: list[str] | None = None) -> argparse.Namespace:
    options = parser.parse_args(words)
    matches = {pattern: fnmatch.filter(rows, pattern) for pattern in options.names or ["*"]}
    if unknown := [pattern for pattern, names in matches.items() if not names]:
        parser.error(f"there is no row {unknown[0]}. The rows are {', '.join(rows)}.")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1.")
    options.names = list(dict.fromkeys(name for names in matches.values() for name in names))
    return options


def measure_rows(options: argparse.Namespace, measure: Callable[[str, Trial], Any]) -> Iterator[tuple[str, list[Any]]]:
    """Yield each row's name, and what `measure` returned for each seed.

    A command that fails is shown, and stops no other row. In the end, the script then exits with status 2.
    """
    pool, has_failed = ThreadPoolExecutor(options.jobs), False
    try:
        jobs = {
            name: [pool.submit(measure, name, Trial(options.runs / name, seed)) for seed in options.seeds]
            for name in options.names
        }
        for name, seeds in jobs.items():
            try:
                yield name, [job.result() for job in seeds]
            except TrialError as error:
                has_failed = True
                print(f"{name} was not measured. {error}", file=sys.stderr, flush=True)
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, no further run starts
    if has_failed:
        sys.exit(2)


def print_header(*columns: str) -> None:
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def listed(values: Collection[float]) -> str:
    return ", ".join(map(rounded, values))


def rounded(value: float) -> str:
    return f"{value:.{0 if abs(value) >= 20 else 1 if abs(value) > 2 else 2}f}"


def _seeds(text: str) -> list[int]:
    seeds = [int(word) for word in text.split(",")]
    if len(set(seeds)) < len(seeds):
        raise argparse.ArgumentTypeError(f"{text} repeats a seed")
    return seeds
