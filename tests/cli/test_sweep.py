import json
import os
import re
import shlex
import signal
import subprocess
from multiprocessing import forkserver
from pathlib import Path

import psutil
import pytest
import torch

from voltrl.cli.main import run
from voltrl.cli.run import job_server, sweep
from voltrl.cli.run.launch import take_gpus
from voltrl.errors import UserError
from voltrl.system.temporary import environment
from voltrl.system.threads import keeping_thread_count

from jobs import is_running, wait_for
from support import (
    POINT,
    assert_same_run,
    callback,
    command,
    last_checkpoint,
    report_table,
    result,
    shell,
    snapshot,
    tiny,
    train,
)

SHORT = (*POINT, "trainer.max_steps=6")


def folders(root):
    return sorted(path.parent for path in Path(root).glob("*/config.yaml"))


def test_a_rerun_skips_what_finished_and_resumes_what_failed_while_the_others_went_on():
    failing = [*callback("FailAt", update=5, rank="${seed}"), "data.eval_every=3"]  # only seed 0's rank exists
    with pytest.raises(UserError, match=r"(?s)1 job failed.*seed_0.*the bug that this test planted"):
        run([*tiny(*SHORT, "seed=0,1", "run_dir=my sweep", *failing), "-m"])
    first, second = folders("my sweep")
    assert (last_checkpoint(first)["global_step"], result(second)["updates"]) == (3, 6)
    finished = snapshot(second)
    run([*tiny(*SHORT, "seed=2,1,0", "run_dir=my sweep", "data.eval_every=3"), "-m"])
    assert [result(folder)["seed"] for folder in folders("my sweep")] == [0, 1, 2]
    assert snapshot(second) == finished
    assert_same_run(first, train("straight", *SHORT, "data.eval_every=3"))
    starts = json.loads((first / "provenance.json").read_text())["starts"]
    assert [start["after_updates"] for start in starts] == [0, 3]
    run(shlex.split(starts[1]["command"])[1:])
    assert not Path("runs").exists()
    assert not Path("my sweep/config.yaml").exists()


def test_a_job_that_is_killed_or_refused_stops_no_other():
    killing = callback("SignalAt", update=2, name="SIGKILL", ranks="${seed}")
    with pytest.raises(UserError, match=r"(?s)3 jobs failed.*lr must be greater.*SIGKILL"):
        run([*tiny(*SHORT, "seed=0,1", "model.lr=-1,1e-3", *killing), "-m"])
    assert [result(path.parent)["seed"] for path in Path("runs").glob("*/result.json")] == [1]


def test_a_job_whose_config_does_not_resolve_stops_no_other():
    with pytest.raises(UserError, match=r"(?s)1 job failed.*seed: Interpolation key 'nothing' not found"):
        run([*tiny(*SHORT, "seed=${nothing},1"), "-m"])
    assert [result(folder)["seed"] for folder in folders("runs")] == [1]


def test_a_job_finds_its_folder_under_its_released_name_and_when_a_default_is_spelled_out():
    run([*tiny(*SHORT, "seed=0,1", "model.lr=1e-3", "run_dir=sweep"), "-m"])
    assert folders("sweep") == [Path("sweep/sac-seed_0-b9aa91"), Path("sweep/sac-seed_1-0bd347")]
    folders("sweep")[0].rename("sweep/sac-debug_tiny-id_toy_envs_Point-v0-lr_0.001-seed_0-b9aa91")
    before = [*map(snapshot, folders("sweep"))]
    for words in (
        ["seed=0,1", "model.lr=1e-3"],
        ["seed=0,1"],
        [],
        ["seed=1,0", "+data.burst=1", "model=sac", "trainer.precision=32", "model.layers=2"],
    ):
        run([*tiny(*SHORT, *words, "run_dir=sweep"), "-m"])
    assert [*map(snapshot, folders("sweep"))] == before
    run([*tiny(*SHORT, "model.layers=1,2", "+data.burst=1,2", "run_dir=sweep"), "-m"])
    assert len(folders("sweep")) == 5


def test_a_sweep_over_budgets_does_not_take_a_run_that_has_been_extended():
    for budgets in ("2", "6", "2,6"):
        run([*tiny(*POINT, "seed=range(1,2)", f"trainer.max_steps={budgets}"), "-m"])
    assert {result(folder)["updates"] for folder in folders("runs")} == {2, 6}


def test_a_signal_that_comes_as_a_job_finishes_ends_the_sweep():
    with pytest.raises(SystemExit) as stop:
        run([*tiny(*SHORT, "seed=0,1", *callback("SignalAtEnd", process=os.getpid())), "-m"])
    assert (stop.value.code, [result(folder)["seed"] for folder in folders("runs")]) == (143, [0])


USER_S_MODULE = """
import atexit, os, signal
import numpy, pytorch_lightning, torch

print("imported")
atexit.register(print, "exited")
notes = open("notes.txt", "a")

class Note(pytorch_lightning.Callback):
    def on_train_start(self, *_):
        print(os.getppid(), torch.get_num_threads(), UNSEEDED, file=notes)

    def on_train_batch_end(self, trainer, *_):
        if trainer.datamodule.seed == 2:
            os.killpg(0, signal.SIGINT)

UNSEEDED = numpy.random.rand()
"""
needs_fork = pytest.mark.skipif(not job_server.CAN_FORK, reason="jobs share their imports only on Linux")


@needs_fork
def test_jobs_that_share_their_imports_run_as_they_would_alone_and_ctrl_c_stops_them():
    Path("mine.py").write_text(USER_S_MODULE)
    words = command(*tiny(*SHORT, "seed=0,1,2,3", "+callbacks.note._target_=mine.Note"), "-m")
    sweeping = shell(words, env={**os.environ, "OMP_NUM_THREADS": "2"}, start_new_session=True)
    assert (sweeping.returncode, "Traceback" in sweeping.stderr) == (130, False)
    assert re.findall("(?m)^(imported|exited)$", sweeping.stdout) == ["imported", "exited"] * 3
    servers, threads, draws = map(set, zip(*map(str.split, Path("notes.txt").read_text().splitlines()), strict=True))
    assert (len(servers), threads, len(draws)) == (1, {str(min(2, psutil.cpu_count(logical=False)))}, 3)
    wait_for(lambda: not is_running(int(*servers)))
    _, second, stopped = folders("runs")
    assert last_checkpoint(stopped)["global_step"] == 1
    with keeping_thread_count():
        torch.set_num_threads(int(*threads))
        assert_same_run(second, train("alone", *SHORT, "seed=1"))


@needs_fork
def test_a_job_with_other_variables_than_the_first_imports_the_libraries_itself(monkeypatch):
    monkeypatch.setattr(job_server, "CAN_FORK", True)
    monkeypatch.setattr(job_server, "_imported_under", [])
    monkeypatch.setattr(job_server, "launch", lambda *_, start_method=None: start_method)
    monkeypatch.setattr(forkserver, "ensure_running", lambda: None)
    monkeypatch.setattr(forkserver, "set_forkserver_preload", lambda _: None)
    assert [job_server.launch_job(print, (), 1, 1) for _ in range(2)] == ["forkserver"] * 2
    with environment(OMP_NUM_THREADS="3"):
        assert job_server.launch_job(print, (), 1, 1) is None


def test_a_sweep_does_not_take_a_single_run_for_one_of_its_jobs():
    run(tiny(*SHORT))
    run([*tiny(*SHORT, "seed=0"), "-m"])
    assert len(folders("runs")) == 2


def test_jobs_side_by_side_take_different_gpus_and_say_whose_each_line_is():
    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "run_dir=my sweep")
    words = tiny(*SHORT, "seed=0,1", *launcher, *callback("VisibleGPUs", jobs=2))
    done = shell(command(*words, "-m"), env={**os.environ, "CUDA_VISIBLE_DEVICES": "4,6,7", "TTY_COMPATIBLE": "1"})
    assert done.returncode == 0
    assert {path.read_text() for path in Path().glob("gpus-*")} == {"4", "6"}
    assert sorted(re.findall(r"(?m)^\[seed=(\d)\] Algorithm.*seed (\d)$", done.stdout)) == [("0", "0"), ("1", "1")]
    assert "[seed=1] 6/6 updates" in done.stdout  # a plain line, although this is a terminal
    count, _, advice = done.stdout.splitlines()[-1].partition(". For a report, run: ")
    assert count == "2 jobs have finished"
    run(shlex.split(advice)[1:])
    assert [row["Seeds"] for row in report_table("results", "report")] == ["2"]
    assert_same_run(folders("my sweep")[1], train("alone", *SHORT, "seed=1"))


@pytest.mark.parametrize(("slot", "count", "gpus"), [(1, 2, "2,3"), (2, 2, "0,1"), (5, 1, "1"), (1, 5, "0,1,2,3")])
def test_a_slot_s_gpus(monkeypatch, slot, count, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    take_gpus(slot, count)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == gpus


def test_folders_that_the_user_names_are_kept_if_they_tell_the_jobs_apart():
    run([*tiny(*SHORT, "seed=range(3,4)", "run_dir=mine/seed${seed}"), "-m"])
    assert folders("mine") == [Path("mine/seed3")]
    run([*tiny(*SHORT, "trainer.log_every_n_steps=2,3", "run_dir=other/seed${seed}"), "-m"])
    assert len(folders("other/seed0")) == 2
    with pytest.raises(UserError, match="holds one run"):
        run([*tiny(*SHORT, "seed=0,1", "run_dir=mine/seed3"), "-m"])


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param(["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], marks=pytest.mark.slow),
        pytest.param(["hydra/launcher=submitit_local"], marks=pytest.mark.slow),
        pytest.param(["hydra/launcher=joblib", "trainer.devices=2"], marks=pytest.mark.slow),
        ["hydra/launcher=submitit_local", "trainer.devices=2"],
    ],
    ids=" ".join,
)
def test_a_launcher_runs_the_jobs_elsewhere_and_reports_their_failures(launcher):
    with pytest.raises(UserError, match=r"(?s)1 job failed.*max_steps must be at least 1"):
        run([*tiny(*POINT, "trainer.max_steps=0,6", "run_dir=sweep", *launcher), "-m"])
    (folder,) = folders("sweep")
    assert_same_run(folder, train("straight", *SHORT, *[word for word in launcher if "devices" in word]))


def test_submitit_s_signal_stops_the_run_before_it_requeues():
    events = []
    handlers = {signal.SIGUSR2: "requeue", signal.SIGTERM: "stop"}
    earlier = {n: signal.signal(n, lambda *_, name=name: events.append(name)) for n, name in handlers.items()}
    try:
        with sweep._saving_before_a_requeue():
            os.kill(os.getpid(), signal.SIGUSR2)
            events.append("saved")
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    assert events == ["stop", "saved", "requeue"]


def test_a_run_records_its_commit_changes_versions_hardware_and_command():
    def git(*words):
        return subprocess.run(
            ["git", "-c", "user.name=t", "-c", "user.email=t@localhost", *words],
            check=True,
            capture_output=True,
            text=True,
        ).stdout

    Path("loss.py").write_text("weight = 1\n")
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git(*words)
    Path("loss.py").write_text("weight = 2  # API_KEY=abcdef\n")
    Path("untracked.py").touch()
    folder = train("a run", *POINT, "trainer.max_steps=1")
    (start,) = json.loads((folder / "provenance.json").read_text())["starts"]
    state = start["git"]["working_folder"]
    assert state["commit"] == git("rev-parse", "HEAD").strip()
    assert {"loss.py", "untracked.py"} <= set(state["changed"])
    assert not any(b"abcdef" in content for content in snapshot(folder).values())
    assert start["packages"]["torch"] == result(folder)["versions"]["torch"]
    assert (start["hardware"]["cores"], start["hardware"]["threads"]) == (os.cpu_count(), 1)
    before = snapshot(folder)
    run(shlex.split(start["command"])[1:])
    assert snapshot(folder) == before
    assert not Path("runs").exists()
