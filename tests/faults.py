"""Kill runs at random moments, run the same command again, and compare the outcome with a run that was left alone.

    python tests/faults.py [--kills 50] [--seed 0]

Weights, optimisers, replay, best.ckpt, metrics.csv and result.json must be equal bit for bit.
"""

import argparse
import collections
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from support import assert_same_run, command, tiny

# Saves follow each other closely, so that many kills land inside one.
COMMON = ["trainer.max_steps=80", "data.eval_every=20", "callbacks.checkpoints.every_seconds=0.02"]
ONLINE = ["experiment=sac", "env.id=Hopper-v4", "data.num_envs=2", "data.capacity=80"]
SCENARIOS = {
    "offline": ["experiment=qtransformer"],
    "online": ONLINE,
    "online, two ranks": [*ONLINE, "trainer.devices=2"],
}
FAULTS = ["SIGKILL", "SIGKILL", "SIGKILL to one process", "SIGTERM", "SIGINT"]


def start(scenario: str, folder: Path) -> subprocess.Popen[bytes]:
    """Start a run, and return when it begins to train: before that there is nothing to lose."""
    arguments = command(*tiny(*COMMON, *SCENARIOS[scenario], f"run_dir={folder}"))
    with folder.with_suffix(".log").open("ab") as log:
        job = subprocess.Popen(arguments, stdout=log, stderr=log, start_new_session=True)
    while job.poll() is None and not (folder / "config.yaml").exists():
        time.sleep(0.005)
    return job


def time_until_result(job: subprocess.Popen[bytes], folder: Path) -> float:
    started = time.monotonic()
    while job.poll() is None and not (folder / "result.json").exists():
        time.sleep(0.005)
    seconds = time.monotonic() - started
    if job.wait(120) != 0:
        raise AssertionError(folder.with_suffix(".log").read_text())
    return seconds


def interrupt(job: subprocess.Popen[bytes], fault: str, chance: random.Random) -> None:
    with suppress(ProcessLookupError, psutil.NoSuchProcess):
        if fault == "SIGKILL to one process":
            parent = psutil.Process(job.pid)
            ranks = [child for child in parent.children() if "spawn_main" in " ".join(child.cmdline())]
            chance.choice([parent, *ranks]).kill()
        else:
            os.killpg(job.pid, signal.Signals[fault])
    job.wait(60)


def kill_once(scenario: str, fault: str, root: Path, seconds: float, chance: random.Random) -> Path:
    """A folder whose run the fault has stopped. A run that gets to its result first does not count."""
    while True:
        folder = Path(tempfile.mkdtemp(dir=root)) / "run"
        job = start(scenario, folder)
        time.sleep(chance.uniform(0, seconds))
        interrupt(job, fault, chance)
        if not (folder / "result.json").exists():
            return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, counts = random.Random(options.seed), collections.defaultdict(collections.Counter)
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        straight = {name: root / f"straight{index}" for index, name in enumerate(SCENARIOS)}
        seconds = {name: time_until_result(start(name, folder), folder) for name, folder in straight.items()}
        for number in range(options.kills):
            scenario, fault = list(SCENARIOS)[number % len(SCENARIOS)], FAULTS[number % len(FAULTS)]
            folder = kill_once(scenario, fault, root, seconds[scenario], chance)
            writing = any(folder.rglob("*.partial"))
            try:
                time_until_result(start(scenario, folder), folder)
                assert_same_run(straight[scenario], folder)
                verdict = "same bits"
            except AssertionError as error:
                verdict = f"DIFFERENT {error}"
            counts[scenario].update(
                {"kills": 1, "inside a write": int(writing), "same bits": int(verdict == "same bits")}
            )
            print(f"{number + 1:3}  {scenario:18} {fault:23} {'inside a write' * writing:15} {verdict}", flush=True)
    for scenario, count in counts.items():
        print(f"{scenario}: {', '.join(f'{value} {name}' for name, value in count.items())}")
    sys.exit(any(count["same bits"] < count["kills"] for count in counts.values()))


if __name__ == "__main__":
    main()
