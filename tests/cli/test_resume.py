import errno
import io
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from voltrl.checkpoint.format import read_checkpoint
from voltrl.cli.main import run
from voltrl.cli.run import fit, outputs
from voltrl.errors import UserError

from jobs import Job, wait_for
from support import (
    POINT,
    assert_same_run,
    callback,
    differences,
    last_checkpoint,
    learned_state,
    metrics,
    replay_rows,
    result,
    snapshot,
    tiny,
    train,
    train_until,
    write_hdf5,
)

# Three environments in mid-episode, and a replay that wraps.
ONLINE = (*POINT, "data.num_envs=3", "data.capacity=30", "callbacks.checkpoints.every_seconds=null")


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return train(tmp_path_factory.mktemp("straight"), *ONLINE)


def test_three_resumes_with_the_folder_moved_in_between(straight):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)}
    for number, (update, name) in enumerate([(3, "SIGTERM"), (20, "SIGINT"), (26, "SIGUSR1")]):
        train_until(update, f"place {number}", *ONLINE, by=name).rename(f"place {number + 1}")
    assert_same_run(straight, train("place 3", *ONLINE))
    assert {number: signal.getsignal(number) for number in handlers} == handlers


def test_resume_under_a_budget_of_environment_steps():
    budget = (*ONLINE, "env_steps=52", "data.updates_per_step=0.75")
    for update in (3, 10, 23):
        train_until(update, "run", *budget)
    assert_same_run(train("straight", *budget), train("run", *budget))
    assert (result("run")["updates"], result("run")["env_steps"]) == (24, 52)


def test_ckpt_path_continues_in_the_run_s_own_folder(straight):
    train_until(13, "run", *ONLINE)
    run(tiny(*ONLINE, "ckpt_path=run/checkpoints/last.ckpt"))
    assert_same_run(straight, "run")


def test_ckpt_path_with_a_new_folder_branches_and_can_itself_be_resumed(straight):
    before = snapshot(train_until(13, "run", *ONLINE))
    train_until(17, "branch", *ONLINE, "ckpt_path=run/checkpoints/last.ckpt")
    train("branch", *ONLINE, "ckpt_path=run/checkpoints/last.ckpt")
    assert snapshot("run") == before
    shutil.rmtree("run")
    assert_same_run(straight, "branch")


def test_a_branch_that_dies_before_its_first_save_starts_again_at_its_origin(straight, capsys):
    train_until(13, "run", *ONLINE)
    with pytest.raises(ZeroDivisionError):
        train("branch", *ONLINE, "ckpt_path=run/checkpoints/last.ckpt", *callback("FailAt", update=15, rank=0))
    capsys.readouterr()
    assert_same_run(straight, train("branch", *ONLINE))
    assert "after update 13" in capsys.readouterr().out


def test_an_earlier_checkpoint_keeps_its_replay_and_never_rewinds_its_folder(straight):
    train_until(4, "run", *ONLINE)
    shutil.copy("run/checkpoints/last.ckpt", "run/checkpoints/early.ckpt")
    before = snapshot(train("run", *ONLINE))
    with pytest.raises(UserError, match="would write over"):
        train("run", *ONLINE, "ckpt_path=run/checkpoints/early.ckpt")
    run(tiny(*ONLINE, "ckpt_path=run/checkpoints/early.ckpt"))
    (branch,) = Path("runs").iterdir()
    assert_same_run(straight, branch)
    assert snapshot("run") == before


def test_replay_files_that_no_checkpoint_needs_are_removed():
    folder = train("run", *ONLINE, "trainer.max_steps=100") / "checkpoints"
    needed = {name for path in folder.glob("*.ckpt") for name in read_checkpoint(path)["run"]["files"]}
    assert {f"replay/{path.name}" for path in (folder / "replay").iterdir()} == needed
    assert len(needed) < 10


def test_dying_before_any_one_file_is_moved_into_place_loses_nothing(monkeypatch):
    """Covers every gap between the writes of a run: shards, best, last, metrics, the curve and the result."""
    monkeypatch.setattr(fit, "draw_curve", outputs.draw_curve)
    short, moves, replace = (*ONLINE, "trainer.max_steps=12"), [], os.replace

    def copy_and_replace(*paths):
        moves.append(shutil.copytree("straight", f"killed{len(moves)}"))  # as a kill would leave the folder
        replace(*paths)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_and_replace)
        straight = train("straight", *short)
    assert len(moves) >= 10
    for folder in moves:
        assert_same_run(straight, train(folder, *short))


@pytest.mark.parametrize("victim", [".pt.partial", "last.ckpt.partial"])
def test_a_full_disk_leaves_the_previous_checkpoint_whole(straight, monkeypatch, victim):
    before, open_file = last_checkpoint(train_until(13, "run", *ONLINE)), Path.open

    class NearlyFull(io.FileIO):
        def write(self, content):
            if self.tell() + len(content) > 1000:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(content)

    def on_a_full_disk(path, mode="r", *arguments, **options):
        is_victim = path.name.endswith(victim) and mode == "wb"
        return NearlyFull(path, "w") if is_victim else open_file(path, mode, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", on_a_full_disk)
        with pytest.raises(UserError, match="No space left on device"):
            train("run", *ONLINE)
    assert last_checkpoint("run")["global_step"] == before["global_step"]
    assert not list(Path("run").rglob("*.partial"))
    assert_same_run(straight, train("run", *ONLINE))


def test_a_live_run_holds_its_folder_and_sigkill_frees_it():
    long = (*POINT, "data.eval_every=100000", "callbacks.checkpoints.every_seconds=0.05")
    with Job(tiny(*long, "run_dir=run", "trainer.max_steps=100000")):
        wait_for(Path("run/checkpoints/last.ckpt").exists)  # only the wall-clock period can write it
        with pytest.raises(UserError, match="Another process is training"):
            train("run", *long)
    budget = f"trainer.max_steps={last_checkpoint('run')['global_step'] + 10}"
    assert_same_run(train("straight", *long, budget), train("run", *long, budget))


@pytest.mark.parametrize(
    ("array", "job"), [({}, "77"), ({"SLURM_ARRAY_JOB_ID": "77", "SLURM_ARRAY_TASK_ID": "3"}, "77_3")]
)
def test_slurm_s_signal_saves_then_requeues_and_the_job_finds_its_folder_again(
    straight, tmp_path, monkeypatch, array, job
):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" $(ls runs/*/checkpoints/last.ckpt) > requeued\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    for name, value in {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job", **array}.items():
        monkeypatch.setenv(name, value)
    signal_once = ["_target_=support.SignalAt", "update=13", "name=SIGUSR1", "ranks=all"]
    same_command = tiny(*ONLINE, *[f"+callbacks.stop.{setting}" for setting in signal_once])
    with pytest.raises(SystemExit) as stop:
        run(same_command)
    (folder,) = Path("runs").iterdir()
    assert stop.value.code == 128 + signal.SIGUSR1
    assert Path("requeued").read_text() == f"requeue {job} {folder}/checkpoints/last.ckpt\n"
    run(same_command)
    assert_same_run(straight, folder)


def test_a_finished_run_says_so_and_is_left_alone(straight, capsys):
    before = snapshot(shutil.copytree(straight, "run"))
    for budget in (30, 20):
        train("run", *ONLINE, f"trainer.max_steps={budget}")
        assert "has finished, at update 30" in capsys.readouterr().out
    assert snapshot("run") == before


def test_a_larger_budget_extends_a_run(straight, capsys):
    train("run", *ONLINE, "trainer.max_steps=20")
    assert_same_run(straight, train("run", *ONLINE, "trainer.max_steps=30"))
    assert "Changed: trainer.max_steps 20 → 30" in capsys.readouterr().out
    assert result(train("run", *ONLINE, "env_steps=70"))["env_steps"] == 70


def test_a_budget_that_is_already_passed_is_refused():
    with pytest.raises(UserError, match=r"at update 13 .*past this budget"):
        train(train_until(13, "run", *ONLINE), *ONLINE, "trainer.max_steps=12")


def test_an_allowed_change_takes_effect_and_is_printed(straight, capsys):
    train(train_until(13, "run", *ONLINE), *ONLINE, "data.eval_every=7")
    assert "Changed: data.eval_every 10 → 7" in capsys.readouterr().out
    assert [int(row["step"]) for row in metrics("run") if "eval/return_mean" in row] == [10, 14, 21, 28, 30]
    assert differences(learned_state(straight), learned_state("run")) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.width=32", "model.width is 32, but was 16"),
        ("model.lr=0.5", "model.lr is 0.5, but was 0.001"),
        ("seed=1", "seed is 1, but was 0"),
        ("+env.kwargs.reward_scale=2", "env.kwargs.reward_scale is 2, but was null"),
        ("init_from=other.ckpt", "init_from is other.ckpt"),
        ("experiment=sac_hopper", "belongs to experiment=sac"),
    ],
)
def test_any_other_change_is_refused_by_name(straight, change, message):
    before = snapshot(shutil.copytree(straight, "run"))
    with pytest.raises(UserError, match=message):
        train("run", *ONLINE, "trainer.max_steps=40", change)
    assert snapshot("run") == before


@pytest.mark.parametrize("name", ["metrics.csv", "provenance.json", "checkpoints/replay/demos.npz", "media/a.png"])
def test_files_that_are_not_a_run_s_are_never_written_over(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("mine")
    with pytest.raises(UserError, match=f"has {name.partition('/')[0]}"):
        train(".", *ONLINE)
    assert Path(name).read_text() == "mine"


def test_a_run_keeps_the_rule_for_its_checkpoints_although_it_is_not_typed_again():
    rule = ("callbacks.checkpoints.mode=min", "callbacks.checkpoints.keep=all")
    train(train("run", *ONLINE, *rule, "trainer.max_steps=20"), *ONLINE, "trainer.max_steps=30")
    returns = [float(row["eval/return_mean"]) for row in metrics("run") if "eval/return_mean" in row]
    assert read_checkpoint("run/checkpoints/best.ckpt")["run"]["best"]["score"] == pytest.approx(min(returns))
    assert len(list(Path("run/checkpoints/weights").iterdir())) == len(set(returns)) == 3


def test_a_dataset_may_move_but_not_change():
    offline = ("experiment=qtransformer_pendulum", "env.max_episode_steps=5")
    train_until(13, "run", *offline, f"data.dataset={write_hdf5('data.hdf5')}")
    Path("moved").mkdir()
    before = snapshot("run")
    with pytest.raises(UserError, match="content differs"):
        train("run", *offline, f"data.dataset={write_hdf5('moved/data.hdf5', rewards=np.ones(8))}")
    assert snapshot("run") == before
    assert result(train("run", *offline, f"data.dataset={write_hdf5('moved/data.hdf5')}"))["updates"] == 30


@pytest.mark.parametrize(
    ("harm", "message"), [(Path.unlink, "replay is missing(.|\n)*init_from"), (lambda p: p.write_text(""), "damaged")]
)
def test_a_lost_replay_is_an_error(harm, message):
    harm(next(train_until(13, "run", *ONLINE).glob("checkpoints/replay/*")))
    with pytest.raises(UserError, match=message):
        train("run", *ONLINE)


@pytest.mark.parametrize("part", ["observation", "reward"])
def test_a_simulator_that_does_not_repeat_itself_gets_its_episode_cut(capsys, part):
    unrepeatable = (*POINT, f"+env.kwargs.unrepeatable={part}", "data.warmup_steps=1")
    train(train_until(3, "run", *unrepeatable), *unrepeatable)
    assert capsys.readouterr().out.count("cut short") == 1
    (rows,) = replay_rows("run")
    assert rows["step_count"][:7].tolist() == [0, 1, 2, 3, 4, 0, 1]
    assert np.count_nonzero(rows["back"]) == 31


def test_init_from_takes_the_weights_and_nothing_else(straight):
    source = straight / "checkpoints" / "last.ckpt"
    tuned = train("run", *ONLINE, f"init_from={source}", "model.lr=1e-30", "trainer.max_steps=1", "seed=5")
    changed = differences(learned_state(straight)["weights"], learned_state(tuned)["weights"])
    assert [name for name in changed if not name.startswith("target") and "weight" in name] == []
    assert (result(tuned)["updates"], result(tuned)["env_steps"]) == (1, 21)
    assert last_checkpoint(tuned)["optimizer_states"][0]["state"][0]["step"] == 1
    with pytest.raises(UserError, match=r"actor.trunk.0.weight has shape \[16, 2\].*\[8, 2\]"):
        train("wider", *ONLINE, f"init_from={source}", "model.width=8")
