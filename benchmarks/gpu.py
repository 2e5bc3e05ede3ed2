"""Check every family on this machine's GPU, and print its speed in float32 and in bf16, eagerly and compiled.

    python benchmarks/gpu.py [--accelerator cpu] [--devices N] [--backend NAME] [--minutes 9.5] [NAME ...]

Each family is stopped and resumed, and timed eagerly. Then they all compile side by side, and are timed one after
another. Where there are two GPUs, each also runs on both. The tasks need no simulator, and the networks are those of
the laptop recipes. Any failure gives exit status 1, and so does a step that stays eager or gets no CUDA graph.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from voltrl.checkpoint.format import read_checkpoint
from voltrl.cli.main import run
from voltrl.errors import Interrupted

PENDULUM = ["data.dataset=pendulum-random-local", "data.generated_steps=2000"]
FAMILIES = {
    "sac": [],
    "gac": ["callbacks.imitation=null"],
    "qtransformer": PENDULUM,
    "qtransformer_finetune": PENDULUM,
    "tdmpc2": ["env.id=Pendulum-v1"],
    "dreamer": ["callbacks.dreams=null"],
    "ddcpg": ["env.id=CartPole-v1"],
}
TIMED = {  # short warm-ups, every phase within the first updates, and graphs that compile in a minute or two
    "sac": ["data.warmup_steps=300"],
    "gac": ["data.warmup_steps=300", "model.head_start=1", "model.reward_every=5"],
    "qtransformer_finetune": ["data.warmup_steps=320"],
    "tdmpc2": ["data.warmup_steps=300", "data.warmup_updates=0", "model.iterations=2"],
    "dreamer": ["data.length=4", "model.horizon=3"],
    "ddcpg": ["data.num_envs=4", "data.aux_every=1", "data.aux_batch_size=128", "data.epochs=1"],
}
SHORT = ["callbacks.evaluation.episodes=1", "callbacks.evaluation.max_length=10", "callbacks.progress=null"]
COLUMNS = ("resume", "fp32", "bf16", "compiled", "compiled bf16")
ON_TWO_DEVICES = ("two", "compiled two")
FALLBACKS = ("runs eagerly", "This run is eager", "skipping cudagraphs")
WARM_UPDATES, BLOCK = 20, 5


class StopAt(pl.Callback):
    only_observes = True

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == 5:  # the count goes up after this hook, so it is the sixth update
            os.kill(os.getpid(), signal.SIGTERM)


class Clock(pl.Callback):
    """After the first updates, notes the time every few. After `seconds` it ends the run, and leaves `speed`."""

    only_observes = True

    def __init__(self, seconds: float) -> None:
        self.seconds, self.marks = seconds, []

    def on_train_batch_end(self, trainer: pl.Trainer, module: pl.LightningModule, *_: Any) -> None:
        if trainer.global_step >= WARM_UPDATES and trainer.global_step % BLOCK == 0:
            if module.device.type == "cuda":
                torch.cuda.synchronize()
            self.marks.append(time.perf_counter())
            is_over = len(self.marks) > 1 and self.marks[-1] - self.marks[0] > self.seconds
            trainer.should_stop = trainer.strategy.broadcast(is_over)

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.is_global_zero:
            speed = BLOCK / statistics.median(later - earlier for earlier, later in pairwise(self.marks))
            Path(trainer.default_root_dir, "speed").write_text(f"{speed:.1f}")


def check_resume(words: list[str], folder: Path) -> str:
    """A GPU's kernels need not be deterministic, so nearly all weights must be close, and the counts equal."""
    words = [*words, "debug=tiny", "trainer.max_steps=12"]
    run([*words, f"run_dir={folder}/straight"])
    with suppress(Interrupted):
        run([*words, f"run_dir={folder}/resumed", "+callbacks.stop._target_=__main__.StopAt"])
    assert read_checkpoint(folder / "resumed/checkpoints/last.ckpt")["global_step"] == 6, "the run did not stop"
    run([*words, f"run_dir={folder}/resumed"])
    ends = [read_checkpoint(folder / name / "checkpoints/last.ckpt") for name in ("straight", "resumed")]
    first, second = (torch.cat([weight.double().flatten() for weight in end["state_dict"].values()]) for end in ends)
    assert ends[0]["run"]["env_steps"] == ends[1]["run"]["env_steps"], "the resumed run took other steps"
    assert ((first - second).abs() > 1e-4).double().mean() < 0.01, "the resumed run has other weights"
    return "same bits" if torch.equal(first, second) else f"within {(first - second).abs().max():.0e}"


def measure(words: list[str], folder: Path, seconds: float) -> str:
    clock = f"+callbacks.clock={{_target_:__main__.Clock,seconds:{seconds}}}"
    run([*words, clock, "trainer.max_steps=2000", "data.eval_every=2000", f"run_dir={folder}"])
    return (folder / "speed").read_text()


@contextmanager
def without_fallbacks(log: Path) -> Iterator[None]:
    """Send the output of all ranks to `log`, and fail if it tells of work that was left to eager code."""
    errors = os.dup(2)
    try:
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        yield
    finally:
        sys.stdout.flush()
        os.dup2(errors, 2)
        os.close(errors)
    lines = [line for line in log.read_text().splitlines() if any(words in line for words in FALLBACKS)]
    assert not lines, "\n".join(lines)


def work(options: argparse.Namespace) -> None:
    """Run the cells that `--cells` names, such as sac/bf16, and leave each one's outcome in a file."""
    for cell in options.cells:
        name, column = cell.split("/")
        words = ["train", f"experiment={name}", f"trainer.accelerator={options.accelerator}", *FAMILIES[name], *SHORT]
        words += TIMED.get(name, []) * (column != "resume") + ["trainer.precision=bf16-mixed"] * ("bf16" in column)
        words += [f"compile={options.backend if 'compiled' in column else 'false'}"]
        words += ["trainer.devices=2"] * ("two" in column)
        folder, started = options.folder / f"{name}-{column.replace(' ', '-')}", time.monotonic()
        try:
            seconds = 0 if "cache" in column else options.seconds
            with without_fallbacks(folder.with_suffix(".log")):
                value = check_resume(words, folder) if column == "resume" else measure(words, folder, seconds)
            outcome = {"cell": value}
        except (Exception, SystemExit):
            outcome = {"cell": "FAILED", "error": traceback.format_exc()}
        print(f"{cell}: {outcome['cell']}, after {time.monotonic() - started:.0f} s", file=sys.stderr)
        folder.with_suffix(".json").write_text(json.dumps({**outcome, "name": cell}))


def start(cells: list[str], folder: Path, deadline: float) -> None:
    command = [sys.executable, __file__, *sys.argv[1:], f"--folder={folder}", "--cells", *cells]
    with suppress(subprocess.TimeoutExpired):
        subprocess.run(command, stdout=subprocess.DEVNULL, timeout=max(0, deadline - time.monotonic()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(FAMILIES)}")
    parser.add_argument("--accelerator", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--devices", type=int, default=torch.cuda.device_count(), help="with 2, both are checked too")
    parser.add_argument("--backend", default="inductor")
    parser.add_argument("--seconds", type=float, default=3, help="for each speed")
    parser.add_argument("--minutes", type=float, default=9.5, help="what has not run by then counts as failed")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--cells", nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["TORCH_LOGS"] = "perf_hints"  # some versions of torch tell of a skipped CUDA graph only there
    if options.cells:
        return work(options)
    names, deadline = options.names or list(FAMILIES), time.monotonic() + 60 * options.minutes
    if unknown := set(names) - set(FAMILIES):
        parser.error(f"there is no family {', '.join(unknown)}")
    if options.accelerator == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU. --accelerator cpu runs the same checks without one.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        columns = [*COLUMNS, *ON_TWO_DEVICES * (options.devices > 1)]
        cells = [f"{name}/{column}" for column in columns for name in names]
        compiled = [cell for cell in cells if "compiled" in cell]
        start([cell for cell in cells if cell not in compiled], folder, deadline)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda cell: start([f"{cell} cache"], folder, deadline), compiled))
        start(compiled, folder, deadline)
        outcomes = {each["name"]: each for each in (json.loads(path.read_text()) for path in folder.glob("*.json"))}
    for cell, outcome in outcomes.items():
        print(f"{cell}:\n{outcome['error']}" if "error" in outcome else "", end="", file=sys.stderr)
    device = torch.cuda.get_device_name() if options.accelerator == "cuda" else "the CPU"
    print(f"Updates a second on {device}, with the collection between them, and torch {torch.__version__}:\n")
    print(f"| Experiment | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    rows = {
        name: [outcomes.get(f"{name}/{column}", {"cell": "NOT RUN"})["cell"] for column in columns] for name in names
    }
    for name, cells in rows.items():
        print(f"| `{name}` | {' | '.join(cells)} |")
    sys.exit(any(cell in ("FAILED", "NOT RUN") for cells in rows.values() for cell in cells))


if __name__ == "__main__":
    main()
