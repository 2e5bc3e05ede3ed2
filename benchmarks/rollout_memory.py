"""Peak memory of `experiment=dcpg_paper` with its buffer full.

    python benchmarks/rollout_memory.py

A whole cycle with IMPALA takes a CPU hours, so there are three runs, each in a process of its own and each ending on an
evaluation and a save. IMPALA trains on one rollout beside a buffer that was filled in advance. The small encoder then
collects a real cycle and stops within its auxiliary phase, and the third run resumes that one. It needs 7 GB of disk.
"""

import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from voltrl.cli.main import run
from voltrl.data import RolloutDataModule

RUNS = {
    "IMPALA, policy phase": ("impala", "data._target_=rollout_memory.FilledBuffer", "trainer.max_steps=2"),
    "Small encoder, into the auxiliary phase": ("conv", "model.encoder=conv", "trainer.max_steps=260"),
    "The same, resumed": ("conv", "model.encoder=conv", "trainer.max_steps=264"),
}


class FilledBuffer(RolloutDataModule):
    def train_dataloader(self) -> Any:
        batches = super().train_dataloader()
        for number in range(self.schedule.kept):
            self._buffer[number]["observation"].fill(1)
        return batches


def peak_gigabytes(*overrides: str) -> float:
    run(["train", "experiment=dcpg_paper", "trainer.accelerator=cpu", "~callbacks.progress", *overrides])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        for title, (name, *overrides) in RUNS.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peaks[title] = pool.submit(peak_gigabytes, f"run_dir={folder}/{name}", *overrides).result()
    print(*(f"{title}: {peak:.2f} GB" for title, peak in peaks.items()), sep="\n")


if __name__ == "__main__":
    main()
