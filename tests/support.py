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

from voltrl.checkpoint.format import read_checkpoint, read_tensors
from voltrl.cli.main import run
from voltrl.data import OfflineDataModule
from voltrl.data.buffers.segments import read_rows
from voltrl.system.metrics_file import read_metrics
from voltrl.system.tree import leaves, map_tree

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared" / "data"
POINT = ("experiment=sac", "env.id=toy_envs:Point-v0")
HOSTILE = "=1+<script>alert(1)</script>_$x^{$%&|\\input é".replace("/", "∕")

needs_real_files = pytest.mark.skipif(not SHARED.is_dir(), reason="needs files that other tools wrote")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def tiny(*overrides):
    return ["train", "debug=tiny", "trainer.accelerator=cpu", *overrides]


def train(folder, *overrides):
    """Run a tiny training command in this process."""
    run(tiny(f"run_dir={folder}", *overrides))
    return Path(folder)


def train_until(update, folder, *overrides, by="SIGTERM", ranks="all", when="SignalAt"):
    """Run a tiny training command that gets a signal during the given update."""
    with pytest.raises(SystemExit) as stop:
        train(folder, *overrides, *callback(when, update=update, name=by, ranks=ranks))
    assert stop.value.code == 128 + signal.Signals[by]
    assert last_checkpoint(folder)["global_step"] == update
    return Path(folder)


def command(*arguments):
    return [sys.executable, "-m", "voltrl", *map(str, arguments)]


def shell(arguments, **options):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=300, **options)


def callback(class_name, **arguments):
    """The overrides that add one of this module's callbacks."""
    settings = {"_target_": f"support.{class_name}", **arguments}
    return [f"+callbacks.{class_name}.{key}={value}" for key, value in settings.items()]


def quiet_trainer(**options):
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return pl.Trainer(**{"accelerator": "cpu", "devices": 1, "max_epochs": -1, **off, **options})


def last_checkpoint(folder):
    return read_checkpoint(Path(folder) / "checkpoints" / "last.ckpt")


def result(folder):
    return json.loads((Path(folder) / "result.json").read_text())


def metrics(folder):
    return read_metrics(Path(folder) / "metrics.csv")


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


def replay_rows(folder, checkpoint=None):
    """The rows that each rank of an online run has saved."""
    checkpoint, directory = checkpoint or last_checkpoint(folder), Path(folder) / "checkpoints"
    states = [state for state in checkpoint.values() if isinstance(state, dict) and "ranks" in state]
    return [
        map_tree(lambda *columns: np.concatenate(columns), *read_rows(rank["replay"], directory))
        for state in states
        for rank in state["ranks"]
        if "replay" in rank
    ]


def saved_rollouts(folder, checkpoint=None):
    """The rollouts that each rank of an on-policy run has saved, by number, and the rest of its data's state."""
    checkpoint, directory = checkpoint or last_checkpoint(folder), Path(folder) / "checkpoints"
    state = checkpoint.get("RolloutDataModule", {"ranks": []})
    return [
        {
            "rollouts": {number: read_tensors(directory / name) for number, name in rank["buffer"]["rollouts"].items()},
            "annotations": rank["buffer"]["annotations"],
            "reward_sum": rank["collector"]["reward_sum"],
        }
        for rank in state["ranks"]
    ]


def learned_state(folder):
    """Everything that training changes: weights, optimisers, and replay or rollouts."""
    checkpoint = last_checkpoint(folder)
    return {
        "weights": dict(checkpoint["state_dict"]),
        "optimizers": dict(enumerate(checkpoint["optimizer_states"])),
        "replay": dict(enumerate(replay_rows(folder, checkpoint))),
        "rollouts": dict(enumerate(saved_rollouts(folder, checkpoint))),
        "counters": (checkpoint["global_step"], checkpoint["run"]["env_steps"]),
    }


def differences(first, second):
    """The names of the leaves that are not equal bit for bit."""
    first, second = dict(leaves(first)), dict(leaves(second))
    assert first.keys() == second.keys()
    is_array = (torch.Tensor, np.ndarray)
    return [
        name
        for name, value in first.items()
        if not (np.array_equal(value, second[name]) if isinstance(value, is_array) else value == second[name])
    ]


def assert_same_run(first, second):
    assert differences(learned_state(first), learned_state(second)) == []
    assert (Path(first) / "metrics.csv").read_text() == (Path(second) / "metrics.csv").read_text()
    assert {**result(first), "wall_seconds": 0} == {**result(second), "wall_seconds": 0}
    best = [read_checkpoint(Path(folder) / "checkpoints" / "best.ckpt")["state_dict"] for folder in (first, second)]
    assert differences(*map(dict, best)) == []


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


class SignalAfter(pl.Callback):
    """Sends the process a real signal at the end of an update. Unlike `SignalAt`, it lets a run be compiled."""

    only_observes = True

    def __init__(self, update, name, ranks):
        self.update, self.name, self.ranks = update, name, ranks

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.update and self.ranks in ("all", trainer.global_rank):
            os.kill(os.getpid(), signal.Signals[self.name])


class SignalAt(SignalAfter):
    """Sends it in the middle of the update."""

    only_observes = True

    on_before_backward, on_train_batch_end = SignalAfter.on_train_batch_end, pl.Callback.on_train_batch_end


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


class Probe(pl.Callback):
    """Counts the updates, and leaves each rank's last batch and final weights in `probe{rank}.pt`."""

    only_observes = True

    updates = 0

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.updates, self.batch = self.updates + 1, batch

    def on_train_end(self, trainer, module):
        seen = {"updates": self.updates, "batch": self.batch.cpu().to_dict(), "weights": dict(module.state_dict())}
        torch.save(seen, Path(trainer.default_root_dir) / f"probe{trainer.global_rank}.pt")


def probes(folder):
    return [torch.load(path, map_location="cpu") for path in sorted(Path(folder).glob("probe*.pt"))]
