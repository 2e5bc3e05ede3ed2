"""Every family's commands on a fake GPU, which finds tensors on the wrong device and updates that wait for it."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

from voltrl.cli.main import run
from voltrl.errors import UserError

from fake_cuda import fake_gpu
from support import POINT, ROOT, last_checkpoint, read, result, shell, train, train_until

TOY, CUDA = "env.id=toy_envs:Point-v0", "trainer.accelerator=cuda"
SHORT = ("trainer.max_steps=8", "data.eval_every=4", "env.max_episode_steps=8")
PENDULUM = "data.dataset=pendulum-random-local"
FAMILIES = {
    "sac": [TOY, "data.storage=device"],
    "gac": ["model.head_start=2", "model.reward_every=2"],
    "qtransformer": [PENDULUM],
    "qtransformer_finetune": [PENDULUM, "env.max_episode_steps=200", "callbacks.evaluation.max_length=4"],
    "tdmpc2": [TOY, "model.num_q=3", "data.storage=device"],
    "tdmpc2_multitask": [],
    "dreamer": [TOY, "data.length=3", "model.horizon=2", "data.storage=device"],
    "dreamer_v1": [TOY, "data.length=3", "model.horizon=2"],
    "dreamer_pixels": ["env.max_episode_steps=16", "data.length=3", "model.horizon=2"],
    "ppo_hopper": [TOY],
    **{name: ["data.dataset=slalom-scripted-local"] for name in ("bc", "iql", "td3bc", "fql")},
    "dqn": ["data.storage=device"],
    "ddcpg": ["trainer.max_steps=20", "callbacks.values.stiffness_states=2"],
}


@pytest.fixture
def gpu():
    if torch.cuda.is_available():
        pytest.skip("the real one runs tests/test_conformance.py")
    with fake_gpu() as mode:
        Waits.mode, Waits.in_updates = mode, []
        yield mode


class Waits(pl.Callback):
    """Notes what waits for the GPU within `training_step`."""

    only_observes = True

    def on_train_batch_start(self, trainer, module, batch, index):
        assert module.device.type == "cuda"
        self.mode.waits.clear()

    def on_train_batch_end(self, *_):
        self.in_updates.extend(self.mode.waits)


class LaterWaits(Waits):
    only_observes = True

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step > 1:
            super().on_train_batch_end()


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda x: x + torch.ones(3), RuntimeError),
        (lambda x: torch.cat([x[:1], torch.ones(1)]), RuntimeError),
        (lambda x: torch.ones(5)[x.long()], RuntimeError),
        (lambda x: torch.nn.Linear(3, 1)(x), RuntimeError),
        (lambda x: (x * 2).numpy(), TypeError),
        (lambda x: x.cpu()[:1].expand(3).pin_memory(), RuntimeError),
    ],
)
def test_the_fake_refuses_what_cuda_refuses(gpu, mistake, error):
    values = torch.ones(3, device="cuda")
    assert torch.nn.Linear(3, 1).cuda()(values * torch.tensor(2.0)).device.type == "cuda"
    assert (values.sum().item(), gpu.waits) == (3, ["copy to cuda", "copy to cuda", "item"])
    with pytest.raises(error):
        mistake(values)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_resumes_and_acts_on_a_gpu_and_no_update_waits_for_it(gpu, name):
    words = [f"experiment={name}", *SHORT, *FAMILIES[name], CUDA, f"+callbacks.waits._target_={__name__}.Waits"]
    folder = train(train_until(3, "run", *words), *words)
    assert last_checkpoint(folder)["run"]["layout"]["accelerator"] == "cuda"
    assert Waits.in_updates == []
    gpu.waits.clear()
    run(["eval", "ckpt_path=run/checkpoints/last.ckpt", "device=cuda", "run_dir=evaluated", "seed=0"])
    assert "copy to cpu" in gpu.waits  # the actions came from the GPU
    assert result("evaluated")["returns"] == result(folder)["returns"]


def test_priorities_and_hindsight_goals_work_on_a_gpu(gpu):
    options = ["data.storage=device", "data.n_step=2", "data.prioritized=true"]
    assert result(train("run", "experiment=dqn_her", *SHORT, *options, CUDA))["updates"] == 8


@pytest.mark.parametrize("name", ["sac", "ppo_hopper"])
def test_a_compiled_update_does_not_wait_for_the_gpu_once_it_is_recorded(gpu, name, capsys):
    words = [f"experiment={name}", *SHORT, *FAMILIES[name], CUDA, f"+callbacks.waits._target_={__name__}.LaterWaits"]
    assert last_checkpoint(train("run", *words, "compile=eager"))["voltrl"]["compilation"]["update"]["graphs"]
    assert "runs eagerly" not in capsys.readouterr().out
    assert Waits.in_updates == []


def test_auto_is_eager_on_a_gpu_and_says_what_to_try(gpu, monkeypatch, capsys):
    monkeypatch.setattr("voltrl.algorithms.sac.SAC.compile_pays_from", 1)
    assert not last_checkpoint(train("run", *POINT, *SHORT, CUDA, "compile=auto"))["run"]["layout"]["compile"]
    assert "Add compile=true to try it" in capsys.readouterr().out


def test_collect_acts_on_the_gpu(gpu):
    checkpoint = train("run", *POINT, "trainer.max_steps=1") / "checkpoints" / "last.ckpt"
    for device in ("cpu", "cuda"):
        gpu.waits.clear()
        run(["collect", f"ckpt_path={checkpoint}", "steps=20", f"out={device}.hdf5", f"device={device}"])
        assert bool(gpu.waits) == (device == "cuda")
    assert np.array_equal(read("cpu.hdf5").actions, read("cuda.hdf5").actions)


@pytest.mark.parametrize("name", ["sac", "tdmpc2", "dreamer", "dreamer_v1", "ppo_hopper", "qtransformer", "gac"])
def test_a_diverging_loss_is_named_on_a_gpu_too(gpu, name):
    """There it is checked only when it is logged, so its NaNs get as far as the actions and the bins' indices."""
    rarely = ["trainer.log_every_n_steps=1000", "trainer.max_steps=40", "callbacks.checkpoints.every_seconds=null"]
    with pytest.raises(UserError, match=r"The \w+ loss is (nan|-?inf) at update"):
        train("run", f"experiment={name}", *FAMILIES[name], CUDA, "model.lr=1e30", "data.eval_every=40", *rarely)
    assert not Path("run/checkpoints/last.ckpt").exists()


@pytest.mark.slow
def test_the_check_for_real_gpus_runs_on_the_cpu_too_and_fails_on_an_eager_step(tmp_path, monkeypatch):
    (cache := tmp_path / "open_to_all").mkdir()
    cache.chmod(0o777)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache))
    done = shell([sys.executable, ROOT / "benchmarks" / "gpu.py", "sac", "--accelerator=cpu", "--seconds=0"])
    assert re.search(r"\| `sac` \| same bits \| [\d.]+ \| [\d.]+ \| FAILED \| FAILED \|", done.stdout)
    assert (done.returncode, "runs eagerly" in done.stderr) == (1, True)
