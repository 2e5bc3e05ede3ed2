"""Helpers that several test modules use."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import yaml

from voltrl.cli.main import run
from voltrl.data import OfflineDataModule
from voltrl.testing.conformance import needs_gpu, needs_two_gpus  # noqa: F401
from voltrl.testing.runs import (  # noqa: F401
    Probe,
    SignalAfter,
    SignalAt,
    assert_same_run,
    differences,
    last_checkpoint,
    learned_state,
    metrics,
    probes,
    replay_rows,
    result,
    saved_rollouts,
    tiny,
    train,
    train_until,
    with_callback,
)

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
POINT = ("experiment=sac", "env.id=toy_envs:Point-v0")
HOSTILE = "=1+<script>alert(1)</script>_$x^{$%&|\\input é".replace("/", "∕")

needs_real_files = pytest.mark.skipif(not SHARED.is_dir(), reason="needs files that other tools wrote")


def command(*arguments):
    return [sys.executable, "-m", "voltrl", *map(str, arguments)]


def shell(arguments, **options):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=300, **options)


def callback(class_name, **arguments):
    """The overrides that add one of this module's callbacks."""
    return with_callback(globals()[class_name], **arguments)


def quiet_trainer(**options):
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return pl.Trainer(**{"accelerator": "cpu", "devices": 1, "max_epochs": -1, **off, **options})


def write_run(name, returns, seed=0, experiment="sac", env="A-v0", finished=True, ends=None, commit=None, **sections):
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    config = {"experiment": experiment, "seed": seed, "run_id": name, "env": {"id": env}, "data": {"env_steps": 9}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config | sections))
    rows = "".join(f"{10 * n},{100 * n},{value}\n" for n, value in enumerate(returns, 1))
    (folder / "metrics.csv").write_text(f"step,env_steps,eval/return_mean\n{rows}")
    outcome = {"return_mean": returns[-1], "episodes": 7, "updates": 10 * len(returns), "wall_seconds": 120}
    if finished:
        (folder / "result.json").write_text(json.dumps({**outcome, "reference_returns": ends}))
    if commit:
        (folder / "provenance.json").write_text(
            json.dumps({"starts": [{"git": {"voltrl": {"commit": commit, "changes": None}}}]})
        )


def report_table(name, out="out"):
    with open(f"{out}/tables/{name}.csv", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def write_hdf5(path, rows=8, observation_size=3, **arrays):
    """A D4RL-style file for Pendulum whose observations are the row numbers. An array given as None is left out."""
    defaults = {
        "observations": np.arange(rows, dtype=np.float32)[:, None].repeat(observation_size, 1),
        "actions": np.zeros((rows, 1), np.float32),
        "rewards": np.arange(rows, dtype=np.float32),
        "terminals": np.zeros(rows, bool),
        "timeouts": np.zeros(rows, bool),
    }
    with h5py.File(path, "w") as file:
        for name, array in {**defaults, **arrays}.items():
            if array is not None:
                file[name] = array
    return Path(path)


def read(dataset, env=None, **settings):
    return OfflineDataModule(dataset, env, **settings).episodes


def described(capsys, dataset, *overrides):
    run(["describe", f"dataset={dataset}", "json=true", *overrides])
    return json.loads(capsys.readouterr().out.splitlines()[-1])


class SignalAtEnd(pl.Callback):
    """Sends SIGTERM to a sweep's process after a job's last evaluation."""

    only_observes = True

    def __init__(self, process):
        self.process = process

    def on_train_epoch_end(self, *_):
        os.kill(self.process, signal.SIGTERM)
        time.sleep(1)  # until the sweep has passed it on


class StallAt(pl.Callback):
    """After this update the episodes of toy_envs:Stalling-v0 never end, and one rank gets SIGTERM."""

    only_observes = True

    def __init__(self, update, rank):
        self.update, self.rank = update, rank

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.update:
            trainer.strategy.barrier()
            Path("stalling").touch()
            if trainer.global_rank == self.rank:
                os.kill(os.getpid(), signal.SIGTERM)


class FailAt(pl.Callback):
    """Raises a bug's exception on one rank."""

    only_observes = True

    def __init__(self, update, rank):
        self.update, self.rank = update, rank

    def on_before_backward(self, trainer, *_):
        if (trainer.global_step, trainer.global_rank) == (self.update, self.rank):
            raise ZeroDivisionError("the bug that this test planted")


class SlowToClose(pl.Callback):
    """Like a logger that has an upload to finish."""

    only_observes = True

    def on_exception(self, trainer, *_):
        if trainer.is_global_zero:
            time.sleep(2.5)  # longer than the ranks get after a failure
            Path("closed").touch()


class Collectives(pl.Callback):
    """Writes the collectives that rank 0 calls between updates 2 and 9, outside `training_step`, to `collectives`."""

    only_observes = True

    def on_train_start(self, trainer, module):
        self.is_between = False
        for name in ("all_reduce", "all_gather_object", "broadcast", "barrier") if trainer.is_global_zero else ():
            setattr(torch.distributed, name, partial(self.note, name, getattr(torch.distributed, name)))

    def note(self, name, collective, *arguments, **options):
        if self.is_between:
            has_own_group = any(isinstance(each, torch.distributed.ProcessGroup) for each in arguments)
            with open("collectives", "a") as file:
                print(name, "between hosts" if has_own_group else "between devices", file=file)
        return collective(*arguments, **options)

    def on_train_batch_start(self, *_):
        self.is_between = False

    def on_train_batch_end(self, trainer, *_):
        self.is_between = 2 <= trainer.global_step < 9


class ReleasesGraphs(pl.Callback):
    """Writes to `events` when rank 0 drops its compiled graphs, and when it leaves the other ranks."""

    only_observes = True

    def on_train_start(self, trainer, module):
        watched = ((torch.compiler, "reset"), (torch.distributed, "destroy_process_group"))
        for owner, name in watched if trainer.is_global_zero else ():
            setattr(owner, name, partial(self.note, name, getattr(owner, name)))

    def note(self, name, function):
        with open("events", "a") as file:
            print(name, file=file)
        function()


class VisibleGPUs(pl.Callback):
    """Writes the job's GPUs to `gpus-SEED`, and waits until `jobs` such files show that all run side by side."""

    only_observes = True

    def __init__(self, jobs):
        self.jobs = jobs

    def on_train_start(self, trainer, module):
        Path(f"gpus-{trainer.datamodule.seed}").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        deadline = time.monotonic() + 120
        while len(list(Path().glob("gpus-*"))) < self.jobs and time.monotonic() < deadline:
            time.sleep(0.05)


class Status(pl.Callback):
    """Writes what `voltrl status` prints to `status.txt`, while the model of this width trains."""

    only_observes = True

    def __init__(self, width):
        self.width = width

    def on_train_end(self, trainer, module):
        if module.width == self.width:
            Path("status.txt").write_text(shell(command("status")).stdout)


class LoggerKinds(pl.Callback):
    """Writes the class of `trainer.logger` to `logger{rank}`."""

    only_observes = True

    def on_fit_start(self, trainer, module):
        Path(f"logger{trainer.global_rank}").write_text(type(trainer.logger).__name__)
