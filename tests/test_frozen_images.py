"""The first release flattened most images, divided all bytes by 255, and ignored masks. Its runs must stay that way."""

import json
import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import voltrl
from voltrl.algorithms.sac import SAC, SACDataModule
from voltrl.cli.main import run

from support import ROOT, last_checkpoint, quiet_trainer, result, train


@pytest.fixture
def expected():
    shutil.copytree(ROOT / "tests" / "frozen" / "format1" / "images", ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def actions_of(path, case):
    env = gymnasium.make(case.get("overrides", ["", "env.id=rich_envs:Cameras-v0"])[1].removeprefix("env.id="))
    policy = voltrl.load_policy(path)
    torch.manual_seed(0)
    return [policy.act(env.reset(seed=seed)[0]) for seed in range(3)]


def test_policies_act_as_they_did(expected):
    for name, case in expected.items():
        path = f"{name}/checkpoints/last.ckpt" if "overrides" in case else f"{name}.ckpt"
        np.testing.assert_allclose(actions_of(path, case), case["actions"], atol=1e-6, err_msg=name)


@pytest.mark.parametrize("name", ["sac", "taxi"])
def test_runs_are_evaluated_resumed_and_fine_tuned_with_their_old_reading(expected, name):
    overrides, old = expected[name]["overrides"], last_checkpoint(name)["state_dict"]
    run(["eval", f"ckpt_path={name}/checkpoints/last.ckpt", "run_dir=evaluated", "seed=0"])
    assert result("evaluated")["return_mean"] == pytest.approx(result(name)["return_mean"], abs=1e-5)
    tuned = train("tuned", *overrides, f"init_from={name}/checkpoints/last.ckpt", "trainer.max_steps=1")
    for folder in (tuned, train(name, *overrides, "trainer.max_steps=8")):
        assert [tensor.shape for tensor in last_checkpoint(folder)["state_dict"].values()] == [
            tensor.shape for tensor in old.values()
        ]
        parts = voltrl.load_policy(folder / "checkpoints" / "last.ckpt").spec.parts
        assert name == "taxi" or (parts["camera"].kind, parts["grid"].scaled_from) == ("vector", ((0,), (255,)))


def test_a_script_resumes_with_the_old_network(expected):
    data = SACDataModule("rich_envs:Cameras-v0", warmup_steps=4, capacity=10_000, batch_size=16, eval_every=10)
    model = SAC(data.spec, width=4, lr=1e-3)
    assert model.encoder.images
    quiet_trainer(max_steps=6).fit(model, data, ckpt_path="sac/checkpoints/last.ckpt")
    assert (model.global_step, model.encoder.size) == (6, 16 * 16 * 4 + 9)
