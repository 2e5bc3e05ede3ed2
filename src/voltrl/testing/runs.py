"""These helpers make tiny runs, and compare what they leave in their folders."""

import json
import os
import signal
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from voltrl import load_policy
from voltrl.checkpoint.format import Checkpoint, read_checkpoint, read_tensors
from voltrl.cli.main import run
from voltrl.core import Policy, Text
from voltrl.data.buffers.segments import read_rows
from voltrl.export import export_policy
from voltrl.system.metrics_file import read_metrics
from voltrl.system.tree import Tree, leaves, map_tree

Folder = str | Path


def tiny(*overrides: str) -> list[str]:
    return ["train", "debug=tiny", "trainer.accelerator=cpu", *overrides]


def train(folder: Folder, *overrides: str) -> Path:
    """Run a tiny training command in this process."""
    run(tiny(f"run_dir={folder}", *overrides))
    return Path(folder)


def train_until(
    update: int, folder: Folder, *overrides: str, by: str = "SIGTERM", ranks: int | str = "all", when: Any = None
) -> Path:
    """Run a tiny training command that gets a signal during the given update. `when` is the callback that sends it."""
    with pytest.raises(SystemExit) as stop:
        train(folder, *overrides, *with_callback(when or SignalAt, update=update, name=by, ranks=ranks))
    assert stop.value.code == 128 + signal.Signals[by]
    assert last_checkpoint(folder)["global_step"] == update
    return Path(folder)


def with_callback(kind: type[pl.Callback], **arguments: Any) -> list[str]:
    """Return the overrides that add this callback."""
    settings = {"_target_": f"{kind.__module__}.{kind.__name__}", **arguments}
    return [f"+callbacks.{kind.__name__}.{key}={value}" for key, value in settings.items()]


def last_checkpoint(folder: Folder) -> Checkpoint:
    return read_checkpoint(Path(folder) / "checkpoints" / "last.ckpt")


def result(folder: Folder) -> dict[str, Any]:
    return json.loads((Path(folder) / "result.json").read_text(encoding="utf-8"))


def metrics(folder: Folder) -> list[dict[str, str]]:
    return read_metrics(Path(folder) / "metrics.csv")


def evaluated_at(folder: Folder) -> list[int]:
    return [int(row["step"]) for row in metrics(folder) if "eval/return_mean" in row]


def replay_rows(folder: Folder, checkpoint: Checkpoint | None = None) -> list[Tree]:
    """Return the rows that each rank of an online run has saved."""
    checkpoint, directory = checkpoint or last_checkpoint(folder), Path(folder) / "checkpoints"
    states = [state for state in checkpoint.values() if isinstance(state, dict) and "ranks" in state]
    return [
        map_tree(lambda *columns: np.concatenate(columns), *read_rows(rank["replay"], directory))
        for state in states
        for rank in state["ranks"]
        if "replay" in rank
    ]


def saved_rollouts(folder: Folder, checkpoint: Checkpoint | None = None) -> list[Tree]:
    """Return the rollouts that each rank of an on-policy run has saved, by number, and the rest of its data's state."""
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


def learned_state(folder: Folder) -> Tree:
    """Return everything that training changes: weights, optimisers, and replay or rollouts."""
    checkpoint = last_checkpoint(folder)
    return {
        "weights": dict(checkpoint["state_dict"]),
        "optimizers": dict(enumerate(checkpoint["optimizer_states"])),
        "replay": dict(enumerate(replay_rows(folder, checkpoint))),
        "rollouts": dict(enumerate(saved_rollouts(folder, checkpoint))),
        "counters": (checkpoint["global_step"], checkpoint["run"]["env_steps"]),
    }


def differences(first: Tree, second: Tree) -> list[str]:
    """Return the names of the leaves that are not equal bit for bit."""
    first, second = dict(leaves(first)), dict(leaves(second))
    assert first.keys() == second.keys()
    is_array = (torch.Tensor, np.ndarray)
    return [
        name
        for name, value in first.items()
        if not (np.array_equal(value, second[name]) if isinstance(value, is_array) else value == second[name])
    ]


def assert_same_run(first: Folder, second: Folder) -> None:
    assert differences(learned_state(first), learned_state(second)) == []
    assert (Path(first) / "metrics.csv").read_bytes() == (Path(second) / "metrics.csv").read_bytes()
    assert {**result(first), "wall_seconds": 0} == {**result(second), "wall_seconds": 0}
    best = [read_checkpoint(Path(folder) / "checkpoints" / "best.ckpt")["state_dict"] for folder in (first, second)]
    assert differences(*map(dict, best)) == []


def assert_exports(folder: Path, suffix: str) -> None:
    """A `.pt2` file must also act as the policy does."""
    policy = load_policy(folder / "checkpoints" / "last.ckpt")
    torch.manual_seed(0)
    for weight in policy.parameters():  # or a planner's candidates nearly tie, and rounding chooses among them
        weight.add_(0.1 * torch.randn_like(weight))
    task = 0 if policy.spec.tasks else None
    inputs = export_policy(policy, f"policy.{suffix}", task=task)["inputs"]
    assert {array["shape"][0] for array in inputs.values()} == {"batch"}
    if suffix == "pt2":
        _assert_exported_acts_alike(policy, inputs, task)


def _assert_exported_acts_alike(policy: Policy, inputs: dict[str, Any], task: int | None) -> None:
    """Use a batch of two, which is not the size that was traced."""
    spec = policy.reads if task is None else policy.spec.tasks[task].spec
    given = {name: torch.ones(2, *of["shape"][1:], dtype=getattr(torch, of["dtype"])) for name, of in inputs.items()}
    names = iter(given)

    def observed(space: Any) -> Any:
        name = next(names)
        if not isinstance(space, Text):
            return given[name].numpy()
        given[name] = torch.from_numpy(policy.embed(["left", "right"]))
        return ["left", "right"]

    observation, exported = map_tree(observed, spec.observation), torch.export.load("policy.pt2").module()
    torch.manual_seed(0)
    expected = policy.act(observation, task=task)
    torch.manual_seed(0)
    np.testing.assert_allclose(exported(*given.values())[0], expected, atol=1e-4)


class SignalAfter(pl.Callback):
    """Sends the process a real signal at the end of an update. Unlike `SignalAt`, it lets a run be compiled."""

    only_observes = True

    def __init__(self, update: int, name: str, ranks: int | str) -> None:
        self.update, self.name, self.ranks = update, name, ranks

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == self.update and self.ranks in ("all", trainer.global_rank):
            os.kill(os.getpid(), signal.Signals[self.name])


class SignalAt(SignalAfter):
    """Sends it in the middle of the update."""

    only_observes = True

    on_before_backward = SignalAfter.on_train_batch_end  # type: ignore[assignment]
    on_train_batch_end = pl.Callback.on_train_batch_end


class Probe(pl.Callback):
    """Counts the updates, and leaves each rank's last batch and final weights in `probe{rank}.pt`."""

    only_observes = True

    updates = 0

    def on_train_batch_end(self, trainer: pl.Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        self.updates, self.batch = self.updates + 1, batch

    def on_train_end(self, trainer: pl.Trainer, module: Any) -> None:
        seen = {"updates": self.updates, "batch": self.batch.cpu().to_dict(), "weights": dict(module.state_dict())}
        torch.save(seen, Path(trainer.default_root_dir) / f"probe{trainer.global_rank}.pt")


def probes(folder: Folder) -> list[dict[str, Any]]:
    return [torch.load(path, map_location="cpu") for path in sorted(Path(folder).glob("probe*.pt"))]
