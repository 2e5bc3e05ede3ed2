import inspect
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import psutil
import pytest
from pytorch_lightning.plugins import TorchCheckpointIO

from voltrl.cli.main import run
from voltrl.cli.run.devices import bare_trainer
from voltrl.cli.run.launch import RankError, started_ranks
from voltrl.data import OfflineDataModule
from voltrl.errors import UserError

from jobs import Job, is_running, wait_for
from support import (
    POINT,
    assert_same_run,
    callback,
    command,
    differences,
    last_checkpoint,
    metrics,
    probes,
    replay_rows,
    result,
    shell,
    tiny,
    train,
    train_until,
)

TWO = (*POINT, "trainer.devices=2")
ENDLESS = tiny(*TWO, "run_dir=run", "trainer.max_steps=100000")


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return train(tmp_path_factory.mktemp("straight"), *TWO)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_together(*jobs):
    with ExitStack() as stack:
        return [job.wait() for job in [*map(stack.enter_context, jobs)]]


def test_ranks_play_different_episodes(straight):
    first, second = replay_rows(straight)
    assert not np.array_equal(
        first["observation"][first["back"] == 0][:2], second["observation"][second["back"] == 0][:2]
    )


def test_a_signal_to_one_rank_stops_all_at_the_same_update(straight):
    train_until(13, "run", *TWO, *callback("SlowToClose"), ranks=1)
    assert Path("closed").exists()
    assert_same_run(straight, train("run", *TWO))


def test_ctrl_c_saves_the_run_and_ends_every_process():
    """These ranks are new Python processes, as a user's are."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(*ENDLESS), start_new_session=True, **pipes) as job:
        try:
            next(line for line in job.stdout if line.startswith("20/"))
            os.killpg(job.pid, signal.SIGINT)
            output, errors = job.communicate(timeout=60)  # returns once no rank holds the pipes
        finally:
            job.kill()
    assert (job.returncode, "Traceback" in errors) == (130, False)
    assert f"Update {last_checkpoint('run')['global_step']:,} is saved" in output


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_the_parent_ends_every_process(number):
    with Job(ENDLESS) as job:
        wait_for(lambda: "\n20/" in job.stdout)
        ranks = [child.pid for child in psutil.Process(job.pid).children()]
        os.kill(job.pid, number)
        status = job.wait()
    wait_for(lambda: not any(map(is_running, ranks)), 60)
    assert len(ranks) >= 2
    assert "Traceback" not in job.stderr
    if number == signal.SIGTERM:
        assert status == 143
        assert f"Update {last_checkpoint('run')['global_step']:,} is saved" in job.stdout


def test_a_bug_on_one_rank_ends_the_job_with_that_rank_s_error():
    with pytest.raises(RankError, match=r"rank 1 failed(.|\n)*ZeroDivisionError: the bug that this test planted"):
        train("run", *TWO, *callback("FailAt", update=13, rank=1))
    assert last_checkpoint("run")["global_step"] >= 10


def test_a_rank_that_is_killed_is_named():
    with pytest.raises(UserError, match="Rank 1 was killed by SIGKILL"):
        train("run", *TWO, *callback("SignalAt", update=13, name="SIGKILL", ranks=1))


def test_a_mistake_is_reported_once_not_by_each_rank():
    job = Job(tiny(*TWO, "model.lr=1e30"))
    assert job.wait() == 2
    assert job.stderr.count("loss is") == 1
    assert len(job.stderr.splitlines()) == 2


def steps_in(folder):
    """Each stored step as (observation, action, next observation)."""
    steps = []
    for rows in replay_rows(folder):
        at = np.flatnonzero(rows["back"])
        parts = rows["observation"][at - rows["back"][at]], rows["action"][at], rows["observation"][at]
        steps += [tuple(step) for step in np.concatenate(parts, 1).tolist()]
    return steps


def test_changing_the_number_of_devices_loses_and_doubles_no_step():
    stored = steps_in(train_until(5, "run", *POINT))
    for devices, update in ((3, 12), (2, 19), (1, 25)):
        stop = callback("SignalAt", update=update, name="SIGTERM", ranks="all")
        job = Job(tiny(*POINT, "run_dir=run", f"trainer.devices={devices}", *stop))
        assert (job.wait(), last_checkpoint("run")["global_step"]) == (143, update)
        earlier, stored = stored, steps_in("run")
        assert set(earlier) < set(stored)
        assert len(set(stored)) == len(stored) == last_checkpoint("run")["run"]["env_steps"]
        assert "no longer bit-identical" in job.stdout
        assert ("batch_size is rounded up from 16 to 18" in job.stdout) == (devices == 3)
    steps = [int(row["step"]) for row in metrics(train("run", *POINT))]
    assert steps == sorted({*range(4, 30, 4), 10, 20, 30})


def test_four_devices_with_fewer_episodes_than_ranks_and_an_uneven_budget(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    folder = train("run", *POINT, "trainer.devices=4", "env_steps=43", "trainer.precision=16-mixed", *callback("Probe"))
    assert (result(folder)["env_steps"], result(folder)["updates"], result(folder)["episodes"]) == (43, 23, 2)
    assert len(steps_in(folder)) == 43
    assert last_checkpoint(folder)["run"]["layout"]["threads"] <= max(1, os.cpu_count() // 4)
    assert [differences(probes(folder)[0]["weights"], probe["weights"]) for probe in probes(folder)] == [[]] * 4


@pytest.mark.slow
def test_two_nodes_under_torchrun_give_the_bits_of_two_devices(straight):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun += [f"--master-port={free_port()}"]
    job = ["-m", "voltrl", *tiny(*POINT, "trainer.num_nodes=2")]
    with ThreadPoolExecutor(2) as pool:
        nodes = pool.map(shell, [[*torchrun, f"--node-rank={node}", *job] for node in range(2)])
    assert [node.returncode for node in nodes] == [0, 0]
    (folder,) = Path("runs").iterdir()
    assert_same_run(straight, folder)


def test_two_nodes_started_as_torchrun_starts_them_give_the_same_bits(straight):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "TORCHELASTIC_RUN_ID": "none"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    nodes = [Job(tiny(*POINT, "trainer.num_nodes=2"), **shared, RANK=node, GROUP_RANK=node) for node in "01"]
    assert run_together(*nodes) == [0, 0]
    (folder,) = Path("runs").iterdir()
    assert_same_run(straight, folder)


@pytest.mark.parametrize(
    "allocation",
    [
        pytest.param({"SLURM_JOB_NAME": "job", "SLURM_NTASKS_PER_NODE": "2"}, id="sbatch"),
        pytest.param({"SLURM_JOB_NAME": "interactive", "SLURM_NNODES": "4"}, id="salloc", marks=pytest.mark.slow),
    ],
)
def test_tasks_started_as_srun_starts_them_give_the_same_bits(straight, allocation):
    job = {"SLURM_JOB_ID": "5", "SLURM_NODEID": "0", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2", **allocation}
    job |= {"SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": str(free_port())}
    tasks = [Job(tiny(*TWO), **job, SLURM_PROCID=task, SLURM_LOCALID=task) for task in "01"]
    assert run_together(*tasks) == [0, 0]
    (folder,) = Path("runs").iterdir()
    assert_same_run(straight, folder)


def test_tasks_with_different_settings_do_not_become_one_run():
    job = {"SLURM_JOB_ID": "5", "SLURM_NODEID": "0", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"}
    job |= {"SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_JOB_NAME": "job", "MASTER_PORT": str(free_port())}
    tasks = [Job(tiny(*TWO, f"seed={n}"), **job, SLURM_PROCID=n, SLURM_LOCALID=n) for n in "01"]
    assert run_together(*tasks) == [2, 2]
    assert "different values of seed.\nFor a run in each process" in tasks[0].stderr
    assert not Path("runs").exists()


def test_ranks_outlive_the_signal_that_slurm_sends_for_submitit(straight):
    assert_same_run(straight, train("run", *TWO, *callback("SignalAt", update=3, name="SIGUSR2", ranks="all")))


def test_a_sweep_on_two_devices_gives_one_complete_folder_a_job():
    run([*tiny(*TWO, "seed=0,1"), "-m"])
    assert sorted(result(folder)["seed"] for folder in Path("runs").iterdir() if folder.is_dir()) == [0, 1]


def test_a_user_s_plugin_joins_ours():
    plugin = {"_target_": "pytorch_lightning.plugins.environments.LightningEnvironment"}
    node = {"_target_": "pytorch_lightning.Trainer", "accelerator": "cpu", "precision": "16-mixed", "plugins": [plugin]}
    assert bare_trainer(node).precision_plugin.scaler is not None
    with pytest.raises(UserError, match="multiple values for ClusterEnvironment"):
        bare_trainer({**node, "plugins": [plugin, plugin]})


def test_a_user_s_plugin_replaces_ours_of_its_kind(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "1")
    cluster = "{_target_:pytorch_lightning.plugins.environments.LightningEnvironment}"
    precision = "{_target_:pytorch_lightning.plugins.MixedPrecision,precision:bf16-mixed,device:cpu}"
    plugins = f"+trainer.plugins=[{cluster},{precision}]"
    folder = train("run", *POINT, "trainer.max_steps=1", plugins)
    assert last_checkpoint(folder)["run"]["layout"]["precision"] == "bf16-mixed"
    with pytest.raises(UserError, match="16-mixed disagrees with the plugin's bf16-mixed"):
        train("other", *POINT, "trainer.precision=16-mixed", plugins)


def test_a_user_s_checkpoint_plugin_writes_the_user_s_checkpoints(monkeypatch, capsys):
    written = []
    monkeypatch.setattr(
        TorchCheckpointIO, "save_checkpoint", lambda _, __, path, *___, **____: written.append(Path(path).name)
    )
    theirs = "+callbacks.theirs={_target_:pytorch_lightning.callbacks.ModelCheckpoint,filename:mine}"
    plugin = "+trainer.plugins=[{_target_:pytorch_lightning.plugins.AsyncCheckpointIO}]"
    assert result(train("run", *POINT, "trainer.max_steps=1", theirs, plugin))["updates"] == 1
    assert written == ["mine.ckpt"]
    assert "AsyncCheckpointIO is not used for last.ckpt" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("step", "message"),
    [({"SLURM_STEP_NUM_NODES": "2"}, "2 tasks on 2 nodes"), ({"SLURM_STEP_TASKS_PER_NODE": "3,1"}, "3,1 tasks")],
)
def test_srun_s_tasks_must_lie_as_the_config_says(monkeypatch, step, message):
    for name, value in {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", **step}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SLURM_NODEID", "0")
    with pytest.raises(UserError, match=message):
        train("run", *TWO)


def test_a_command_in_srun_s_shell_starts_its_own_ranks(monkeypatch):
    for name, value in {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PTY_PORT": "1", "SLURM_TASK_PID": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "isatty", lambda _: True)
    assert started_ranks() is None
    monkeypatch.setattr(os, "isatty", lambda _: False)  # the tasks of a further srun inherit the variable
    assert started_ranks() == 2


def test_between_updates_ranks_exchange_only_counts_and_only_on_the_host():
    train(
        "run",
        *TWO,
        "env.action_repeat=2",
        "trainer.log_every_n_steps=10",
        *callback("Collectives"),
        "callbacks.checkpoints.every_seconds=null",
    )
    assert set(Path("collectives").read_text().splitlines()) == {"all_reduce between hosts"}


def test_a_dataset_for_the_replay_is_prepared_where_ranks_wait_without_a_time_limit(monkeypatch):
    callers, prepare = [], OfflineDataModule.prepare_data
    monkeypatch.setattr(
        OfflineDataModule,
        "prepare_data",
        lambda data: (callers.extend(f.function for f in inspect.stack()), prepare(data)),
    )
    run(["collect", "policy=random", "env.id=toy_envs:Point-v0", "steps=30", "out=p.hdf5"])
    train_until(3, "run", *POINT, "+data.dataset=p.hdf5")
    assert "_call_lightning_datamodule_hook" in callers
    assert not {"on_first_rank", "train_dataloader"} & set(callers)
    callers.clear()
    train("run", *POINT, "+data.dataset=p.hdf5")
    assert callers == []


def test_compiled_graphs_are_released_before_the_ranks_part():
    train("run", *TWO, "trainer.max_steps=2", "compile=eager", *callback("ReleasesGraphs"))
    assert Path("events").read_text().split() == ["reset", "destroy_process_group"]


def test_a_launcher_that_disagrees_with_the_config_is_refused(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="started 2 processes"):
        train("run", *POINT)
