"""Sizes and nesting beyond the stated limits, or beyond the machine, are refused by name."""

import json
import pickle
import resource
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
import torch

import voltrl
from voltrl.cli.main import run
from voltrl.errors import UserError
from voltrl.system import memory

from support import POINT, last_checkpoint, read, train, write_hdf5

RANDOM = "collect policy=random env.id=Pendulum-v1 out=a.hdf5"


@pytest.mark.parametrize(
    ("words", "setting"),
    [
        ("sac", "data.batch_size=1e9"),
        ("sac", "model.width=1e6"),
        ("sac", "model.layers=1e9"),
        ("sac", "data.num_envs=1e6"),
        ("sac", "callbacks.evaluation.episodes=1e10"),
        ("sac callbacks.evaluation.episodes=1e6", "callbacks.evaluation.num_envs=1e10"),
        ("sac", "env.action_repeat=1e12"),
        ("sac", "data.warmup_steps=1e12"),
        ("sac", "+data.burst=1e12"),
        ("tdmpc2", "model.iterations=1e9"),
        ("sac", "trainer.devices=100000"),
        ("sac video=true", "callbacks.video.size=1e6"),
        ("sac env.obs=pixels", "env.image_size=1e6"),
        ("sac env.obs=pixels", "env.frame_stack=1e9"),
        ("ppo", "data.num_envs=1e6"),
        ("ppo", "data.batch_size=1e9"),
        ("qtransformer", "data.generated_steps=1e12"),
        ("qtransformer", "model.history=1e9"),
        ("qtransformer", "model.n_step=1e9"),
        ("qtransformer", "model.bins=1e9"),
        ("tdmpc2", "model.samples=1e10"),
        ("tdmpc2", "model.horizon=1e9"),
        ("tdmpc2", "model.num_q=1e9"),
        ("dreamer", "data.length=1e9"),
        ("dreamer", "model.horizon=1e9"),
        ("dreamer", "model.latents=1e9"),
        ("gac", "model.q_gradient_steps=1e9"),
    ],
)
def test_a_size_above_its_limit_is_refused(words, setting):
    with pytest.raises(UserError, match=f"{setting.partition('=')[0].lstrip('+')}=.* is above the limit"):
        train("run", *f"experiment={words}".split(), setting)
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{RANDOM} steps=1e12", "steps=1000000000000 is above the limit"),
        (f"{RANDOM} steps=1e10 env.obs=pixels", r"steps=10000000000 needs .* of disk"),
        ("train -m experiment=sac seed=range(0,1000000000000)", "seed makes more than 10,000 jobs"),
        ("eval -m ckpt_path=a seed=range(0,1000000000000)", "seed makes more than 10,000 jobs"),
        ("train experiment=sac data.updates_per_step=1e-7", "between 1e-05 and 1e.06"),
        ("train experiment=dreamer data.train_ratio=1e12", "data.train_ratio / .* must be between"),
        ("train -m experiment=sac seed=range(200) model.width=range(200)", "more than 10,000 jobs"),
        (f"train experiment=sac +env.kwargs.a={'[' * 5000}{']' * 5000}", "env.kwargs.a is nested more than 32"),
        (f"train experiment=sac +env.kwargs{'.a' * 5000}=1", "is nested more than 32"),
        (f"train experiment=sac seed={'${' * 5000}a{'}' * 5000}", "seed is nested more than 32"),
    ],
    ids=lambda value: value[:50],
)
def test_so_are_other_commands(words, message):
    with pytest.raises(UserError, match=message):
        run(words.split())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.width=20000"], r"The model needs more than .*\n.*model\.width=20000"),
        (["data.batch_size=1e7", "model.width=256"], r"10,000,000 steps needs .*\nLower data\.batch_size"),
    ],
)
def test_a_size_within_its_limit_must_still_fit_the_job_s_memory(monkeypatch, settings, message):
    monkeypatch.setattr(memory, "_cgroup_limits", lambda: [psutil.Process().memory_info().rss + 10**9])
    with pytest.raises(UserError, match=message):
        train("run", *POINT, *settings)


def test_so_must_the_copies_of_an_environment(monkeypatch):
    monkeypatch.setattr(memory, "_cgroup_limits", lambda: [psutil.Process().memory_info().rss + 10**10])
    monkeypatch.setattr("toy_envs.Point.__init__", lambda env: setattr(env, "world", np.ones(4_000_000)))
    with pytest.raises(UserError, match=r"60,000 copies of toy_envs:Point-v0 needs .*\nLower data\.num_envs"):
        train("run", *POINT, "data.num_envs=60000", "data.capacity=300000")


def test_a_checkpoint_cannot_ask_for_more_than_fits(monkeypatch):
    checkpoint = last_checkpoint(train("run", *POINT, "trainer.max_steps=1"))
    checkpoint["voltrl"]["arguments"]["width"] = 60_000
    torch.save(checkpoint, "large.ckpt")
    monkeypatch.setattr(memory, "available_memory", lambda: 10**9)
    with pytest.raises(UserError, match="The model needs more"):
        voltrl.load_policy("large.ckpt")


@pytest.mark.parametrize(("storage", "message"), [("memory", "MB of RAM is free"), ("disk", "`ulimit -v` leaves")])
def test_ulimit_counts(storage, message):
    earlier = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 9 * 10**8, earlier[1]))
    try:
        with pytest.raises(UserError, match=f"the full replay needs .*{message}"):
            train("run", *POINT, "data.capacity=6e7", f"data.storage={storage}")
    finally:
        resource.setrlimit(resource.RLIMIT_AS, earlier)


def test_memory_that_runs_out_all_the_same_is_explained(monkeypatch):
    monkeypatch.setattr("voltrl.algorithms.sac.SAC.critic_loss", lambda *_: torch.empty(2**50))
    with pytest.raises(UserError, match=r"Memory ran out(.|\n)*Lower data\.batch_size"):
        train("run", *POINT)


def doubled(levels, leaf, pair=lambda x: {"a": x, "b": x}):
    for _ in range(levels):
        leaf = pair(leaf)
    return leaf


def write_pickle(observations):
    arrays = {"observations": observations, "actions": np.zeros((2, 1)), "rewards": np.zeros(2)}
    Path("data").write_bytes(pickle.dumps(arrays))


def write_deep_pickle():
    Path("data").write_bytes(b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".")


def write_npz():
    np.savez(
        "data.npz", **{"observations" + "/a" * 5000: np.zeros((2, 1))}, actions=np.zeros((2, 1)), rewards=np.zeros(2)
    )
    Path("data.npz").rename("data")


def write_linked_hdf5(levels):
    with h5py.File(write_hdf5("data", observations=None), "a") as file:
        file["0/x"] = np.zeros((8, 1))
        for level in range(1, levels):
            file[f"{level}/a"] = file[f"{level}/b"] = file[str(level - 1)]
        file["observations"] = file[str(levels - 1)] if levels > 1 else file["/"]


def write_minari(**facts):
    run([*RANDOM.split(), "steps=5", "format=minari", "out=./data"])
    path = Path("data/data/metadata.json")
    text = json.dumps(json.loads(path.read_text()) | facts)
    path.write_text(text.replace('"deep"', "[" * 100_000 + "]" * 100_000))


@pytest.mark.parametrize(
    "write",
    [
        lambda: write_pickle(doubled(40, np.zeros((2, 1)))),
        lambda: write_pickle(doubled(30, np.zeros((2, 1)))),
        lambda: write_pickle(doubled(15, np.zeros((2, 1)))),
        lambda: write_pickle(doubled(30, 0.0, lambda x: [x, x])),
        lambda: torch.save({"observations": doubled(30, torch.zeros(2, 1))}, "data"),
        lambda: write_pickle(doubled(15, np.zeros(100_000), lambda x: [x, x])),
        lambda: write_pickle({doubled(22, 1, lambda x: (x, x)): np.zeros((2, 1))}),
        write_deep_pickle,
        write_npz,
        lambda: write_linked_hdf5(1),
        lambda: write_linked_hdf5(30),
        lambda: write_minari(remark="deep"),
        lambda: write_minari(observation_space="[" * 100_000),
        lambda: write_minari(voltrl="[" * 100_000),
    ],
)
def test_a_dataset_that_is_nested_too_far_is_refused(write):
    write()
    with pytest.raises(UserError, match=r"data.* nested .*limit"):
        read("data")


def test_rows_that_share_one_list_are_not_too_many():
    rows = 20_000
    Path("data").write_bytes(
        pickle.dumps(
            {
                "obs": [[1.0] * 17] * rows,
                "actions": [[0.0]] * rows,
                "rewards": [0.0] * rows,
                "timeouts": [False] * (rows - 1) + [True],
                "terminals": [False] * rows,
            }
        )
    )
    assert read("data", strict=False).observations.shape == (rows, 17)


LAUGHS = "a0: &a0 [1]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    "text", [f"tasks: {'[' * 100_000}", "tasks: &a [*a]", LAUGHS], ids=["deep", "cycle", "anchors"]
)
def test_so_is_a_task_set_and_a_config(text):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text(f"# @package _global_\n{text}")
    for words in (
        [*RANDOM.split(), "steps=5", "env.id=mine/experiment/own.yaml"],
        ["train", "-cd=mine", "experiment=own"],
    ):
        with pytest.raises(UserError, match=r"own\.yaml .*nested .*limit"):
            run(words)


def test_and_a_checkpoint():
    torch.save({"voltrl": {"format": 1, "arguments": doubled(40, 1)}}, "deep.ckpt")
    with pytest.raises(UserError, match=r"deep\.ckpt has nested parts"):
        voltrl.load_policy("deep.ckpt")
