"""From a task set's YAML file to its data, a model and a table."""

from pathlib import Path

import numpy as np
import pytest

import voltrl
from voltrl.cli.main import run
from voltrl.cli.run.outputs import show_tasks
from voltrl.data import OfflineDataModule
from voltrl.errors import UserError
from voltrl.system import console

import layouts
from support import POINT, last_checkpoint, metrics, read, result, train

TASKS = """
tasks:
  - {id: Pendulum-v1, max_episode_steps: 6, reference_returns: [-100, 0]}
  - {id: metaworld/reach, max_episode_steps: 8}
  - {id: dmc/cartpole-balance, max_episode_steps: 10}
"""


def test_a_set_of_one_s_own(capsys):
    Path("mine.yaml").write_text(TASKS)
    run(["collect", "policy=random", "env.id=mine.yaml", "steps=61", "out=mine.hdf5"])
    Path("mine.yaml").unlink()  # the data and the run each hold the set
    episodes = OfflineDataModule("mine.hdf5").episodes
    assert episodes.lengths.tolist() == [6, 6, 6, 2] + [4] * 5 + [5, 5, 5, 5, 1]
    assert episodes.tasks.tolist() == [0] * 4 + [1] * 5 + [2] * 5
    assert (episodes.actions[[0, 20, 40]] != 0).sum(1).tolist() == [1, 4, 1]
    assert not episodes.observations[:20, 3:].any()
    folder = train(
        "run", "experiment=tdmpc2_multitask", "data.dataset=mine.hdf5", "trainer.max_steps=5", "model.lr=0.3"
    )
    outcome = result(folder)
    pendulum, reach, cartpole = outcome["tasks"].values()
    assert [task["length_mean"] for task in (pendulum, reach, cartpole)] == [6, 4, 5]
    assert (outcome["episodes"], reach["success"], "success" in cartpole) == (6, 0, False)
    assert outcome["score"] == pytest.approx((pendulum["return_mean"] + 100 + 0 + cartpole["return_mean"] / 10) / 3)
    assert float(metrics(folder)[-1]["eval/return_mean/metaworld/reach"]) == reach["return_mean"]
    assert any("metaworld/reach" in line and "0%" in line for line in capsys.readouterr().out.splitlines())
    assert last_checkpoint(folder)["state_dict"]["model.embedding"].norm(dim=1).max() == pytest.approx(1)
    policy = voltrl.load_policy(folder / "checkpoints" / "last.ckpt", mpc=False)
    assert 1 < abs(policy.act(np.ones((500, 3)), task="Pendulum-v1", explore=True)).max() <= 2  # in its own units


def test_each_row_of_the_table_names_its_job_in_a_parallel_sweep(capsys, monkeypatch):
    monkeypatch.setattr(console, "_prefix", "[seed=1] ")
    show_tasks({"[bold]reach": {"return_mean": 2.0, "return_std": 0.5, "score": None}})
    heading, _, row = capsys.readouterr().out.strip().splitlines()
    assert heading.split() == ["[seed=1]", "Task", "Return", "Success", "Score"]
    assert row.split() == ["[seed=1]", "[bold]reach", "2.0", "±", "0.5"]


def test_collect_takes_one_checkpoint_for_each_task():
    files = [
        train(name, *POINT, f"env.id={name}", "trainer.max_steps=1") / "checkpoints" / "last.ckpt"
        for name in ("toy_envs:Point-v0", "Pendulum-v1")
    ]
    Path("two.yaml").write_text("tasks: [toy_envs:Point-v0, Pendulum-v1]")
    command = ["collect", "env.id=two.yaml", "steps=20", "out=two.hdf5", "explore=false"]
    with pytest.raises(UserError, match="has 2 for these 1"):
        run([*command, f"ckpt_path=['{files[0]}']"])
    run([*command, f"ckpt_path=['{files[0]}','{files[1]}']"])
    episodes = read("two.hdf5")
    np.testing.assert_allclose(
        episodes.actions[:10], voltrl.load_policy(files[0]).act(episodes.observations[:10, :2]), atol=1e-6
    )
    np.testing.assert_allclose(
        2 * episodes.actions[10:], voltrl.load_policy(files[1]).act(episodes.observations[10:]), atol=1e-6
    )


def chunks(tasks, observations=5, used=3):
    episodes = layouts.make_episodes([5] * len(tasks), shape=(observations,))
    for episode in episodes:
        episode["observations"][:, used:] = episode["actions"][:, 1:] = 0
    return layouts.tdmpc2(Path("chunks"), episodes, tasks)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (lambda: chunks([0, 3]), "task id 3 in episode 1, and mt3 has only the ids 0 to 2"),
        (lambda: chunks([0, 1], observations=24), r"observations \[24\].*observations \[5\]"),
        (lambda: chunks([0, 2], used=5), "Task 2 of mt3 is dmc/pendulum-spin, with 3 observation values.* uses 5"),
        (lambda: layouts.d4rl("plain.hdf5", layouts.make_episodes([5], shape=(5,))), "has no task ids"),
    ],
)
def test_data_that_does_not_fit_the_set_is_refused_before_training(dataset, message):
    with pytest.raises(UserError, match=message):
        train("run", "experiment=tdmpc2_multitask", f"data.dataset={dataset()}")
    assert not Path("run").exists()


def test_tasks_without_data_get_a_warning_and_data_without_a_set_gives_its_own_tasks():
    assert "1 of the 3 tasks have no episodes (dmc/point_mass-easy)" in read(chunks([0, 2]), "mt3").notes[-1]
    assert [task.spec.action.size for task in OfflineDataModule("chunks", None).spec.tasks] == [1, 2, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("tasks: [Pendulum-v1, CartPole-v1]", "CartPole-v1 in set.yaml .* continuous actions"),
        ("tasks: [{id: Pendulum-v1, repeat: 2}]", "no setting repeat"),
        ("tasks: [{id: Pendulum-v1, action_repeat: two}]", "action_repeat"),
        ("tasks: [dmc/walker-wlak]", "Did you mean dmc/walker-walk"),
        ("tasks: []", "has no tasks"),
        ("task: [a]", "list named tasks"),
        ("tasks: [", "Cannot read the task set"),
    ],
)
def test_mistakes_in_a_set_are_named(content, message):
    Path("set.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        run(["collect", "policy=random", "env.id=set.yaml", "steps=9", "out=data.hdf5"])
