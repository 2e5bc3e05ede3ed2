"""`env.workers` changes where the environments run, and nothing else."""

import os
import signal
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import pytorch_lightning as pl
import torch

from voltrl.cli.main import run
from voltrl.core import EnvConfig
from voltrl.envs import make_envs
from voltrl.envs.shard import WorkerError
from voltrl.errors import UserError
from voltrl.system.tree import map_tree

from jobs import Job, is_running, wait_for
from support import assert_same_run, differences, last_checkpoint, result, shell, tiny, train, train_until

FRAGILE = ("experiment=sac", "env.id=user_envs:Fragile-v0", "data.num_envs=2")


def pids():
    return {int(path.name) for path in Path("pids").iterdir()}


class Trouble(pl.Callback):
    kind, only_observes = "die", True

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 25:
            Path("trouble").write_text(self.kind)


@pytest.mark.parametrize(
    "config",
    [
        EnvConfig("toy_envs:Counting-v0", {"observations": "dict", "actions": "discrete"}),
        EnvConfig("toy_envs:Lamp-v0", obs="both", frame_stack=2, action_repeat=3),
        EnvConfig("user_envs:Careless-v0"),
        EnvConfig("user_envs:Reporting-v0"),
        EnvConfig("set", tasks=["toy_envs:Point-v0", "Pendulum-v1"], max_episode_steps=4),
    ],
    ids=lambda config: config.id,
)
def test_any_number_of_workers_gives_the_same_bits_for_any_choice_of_copies(config):
    def play(workers):
        log, running, generator = {}, torch.zeros(5, dtype=bool), torch.Generator().manual_seed(0)
        with make_envs(replace(config, workers=workers), 5) as envs:
            for turn in range(30):
                if count := int((~running).sum()):
                    tasks = [turn % 2] * count if config.tasks else None
                    log[f"reset {turn}"] = envs.reset(~running, range(5 * turn, 5 * turn + count), tasks)
                mask, running = torch.rand(5, generator=generator) < 0.7, torch.ones(5, dtype=bool)
                mask[turn % 5] = True
                torch.manual_seed(turn)
                outcome = envs.step(envs.spec.random_actions(5), mask)
                running = ~(outcome.terminated | outcome.truncated)
                log[f"step {turn}"] = dict(enumerate(outcome[:5])) | {
                    "infos": map_tree(torch.nan_to_num, envs.episode_infos(np.arange(5)))
                }
        return log

    alone = play(0)
    assert differences(alone, play(1)) == differences(alone, play(3)) == []


@pytest.mark.parametrize("experiment", ["sac", "ppo", "tdmpc2", "dreamer", "gac", "qtransformer_pendulum"])
def test_a_run_may_change_its_workers_when_it_resumes(experiment, capsys):
    settings = [f"experiment={experiment}", "trainer.max_steps=12"]
    if experiment not in ("gac", "qtransformer_pendulum"):
        settings += ["env.id=user_envs:Careless-v0", "data.num_envs=4"]
    train_until(7, "changed", *settings, "env.workers=3")
    assert_same_run(train("plain", *settings), train("changed", *settings, "env.workers=2"))
    assert "bit-identical" not in capsys.readouterr().out


def test_collection_and_evaluation_both_leave_the_main_process_and_their_workers_end():
    train("run", *FRAGILE, "env.workers=2")
    assert len(pids()) == 4
    assert os.getpid() not in pids()
    assert not any(map(is_running, pids()))
    run(["eval", "ckpt_path=run/checkpoints/last.ckpt", "run_dir=again", "seed=0", "env.workers=1"])
    assert len(pids()) == 5
    assert result("again")["returns"] == result("run")["returns"]


def test_each_rank_has_its_workers():
    settings = (*FRAGILE, "trainer.devices=2", "env.wrappers=[{entry_point:'gymnasium.wrappers:NormalizeObservation'}]")
    assert_same_run(train("workers", *settings, "env.workers=1"), train("plain", *settings))


def test_an_error_in_a_worker_shows_that_worker_s_traceback():
    Path("trouble").write_text("raise")
    with pytest.raises(WorkerError, match=r'(?s)user_envs.py", line \d+, in solve_contacts.*the solver has blown up'):
        train("run", *FRAGILE, "env.workers=2")
    assert not any(map(is_running, pids()))


def test_a_refusal_in_a_worker_stays_a_message():
    with make_envs(EnvConfig("toy_envs:Spoilt-v0", {"part": "reward", "value": "nan"}, workers=1)) as envs:
        envs.reset(torch.tensor([True]), [0])
        envs.step(torch.zeros(1, 1)), envs.step(torch.zeros(1, 1))
        with pytest.raises(UserError, match="non-finite reward at step 3"):
            envs.step(torch.zeros(1, 1))


def test_a_worker_that_dies_ends_the_run_which_then_resumes_exactly():
    settings = (*FRAGILE, "trainer.max_steps=30", "env.workers=2")
    with pytest.raises(UserError, match=r"(?s)worker process of user_envs:Fragile-v0 was killed by SIGKILL.*resumes"):
        train("died", *settings, "+callbacks.trouble._target_=tests.envs.test_workers.Trouble")
    assert 0 < last_checkpoint("died")["global_step"] < 30
    Path("trouble").unlink()
    assert_same_run(train("died", *settings), train("whole", *settings))


def test_a_stop_that_waits_for_a_hung_worker_says_so_and_ctrl_c_ends_it(monkeypatch):
    said = []

    def say(message, **_):
        said.append(message)
        time.sleep(1)  # a Ctrl-C within a second counts as an echo of the first signal
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def stop_when_it_hangs():
        wait_for(Path("hanging").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    monkeypatch.setattr("voltrl.callbacks.checkpoints.say", say)
    monkeypatch.setattr("voltrl.callbacks.checkpoints._SECONDS_OF_SILENCE", 0.1)
    monkeypatch.setattr("voltrl.envs.workers._CLOSING_SECONDS", 0.1)
    monkeypatch.setattr(Trouble, "kind", "hang")
    threading.Thread(target=stop_when_it_hangs, daemon=True).start()
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        train("run", *FRAGILE, "env.workers=1", f"+callbacks.trouble._target_={__name__}.Trouble")
    assert len(said) == 1
    assert "worker hangs, press Ctrl-C" in said[0]
    assert not any(map(is_running, pids()))


def test_a_signal_to_every_process_saves_the_run_and_no_process_outlives_a_kill():
    """The first is what a scheduler does. For the second, a worker is stuck and has a child process of its own."""
    arguments = tiny(*FRAGILE, "env.workers=2", "+env.kwargs.with_server=true", "run_dir=run", "trainer.max_steps=1e6")
    with Job(arguments) as job:
        wait_for(Path("run/checkpoints/last.ckpt").exists)
        os.killpg(job.pid, signal.SIGTERM)
        assert job.wait() == 143
    saved = last_checkpoint("run")["global_step"]
    with Job(arguments) as job:
        wait_for(lambda: last_checkpoint("run")["global_step"] > saved)
        Path("trouble").write_text("hang")
        wait_for(Path("hanging").exists)
        family = {child.pid for child in psutil.Process(job.pid).children(recursive=True)}
    assert len(family & pids()) == 8
    wait_for(lambda: not any(map(is_running, family)), 20)


def test_a_script_needs_no_guard_and_may_define_its_environment():
    Path("script.py").write_text(
        "import gymnasium, torch, toy_envs\n"
        "from voltrl.core import EnvConfig\n"
        "from voltrl.envs import make_envs\n"
        "class Mine(toy_envs.Bandit): pass\n"
        "gymnasium.register('Mine-v0', '__main__:Mine')\n"
        "envs = make_envs(EnvConfig('Mine-v0', workers=2), 2)\n"
        "print(envs.reset(torch.tensor([True, True]), [0, 1]).tolist())\n"
    )
    ended = shell([sys.executable, "script.py"])  # it does not close them either
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "[[1.0], [1.0]]\n", "")


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        (["env.id=user_envs:Slow-v0", "data.num_envs=8"], 1),
        (["env.id=user_envs:Slow-v0", "data.num_envs=8", "env.workers=2"], 0),
        (["env.id=user_envs:Slow-v0", "data.num_envs=1"], 0),
        (["env.id=toy_envs:Point-v0", "data.num_envs=8"], 0),
    ],
)
def test_a_slow_simulator_gets_one_hint_if_workers_would_help(settings, count, capsys):
    steps = "data.warmup_steps=200" if count else "data.warmup_steps=40"
    train("run", "experiment=sac", "trainer.max_steps=4", "env.max_episode_steps=3", steps, *settings)
    assert capsys.readouterr().out.count("Add env.workers=8") == count
