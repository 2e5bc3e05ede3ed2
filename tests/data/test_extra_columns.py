"""Whatever a policy returns beside its action reaches the batches, in a replay and in a rollout."""

import itertools
import re
import shutil

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback

from voltrl.algorithms.ppo import PPO
from voltrl.algorithms.sac import SAC, SACDataModule
from voltrl.callbacks import Checkpoints
from voltrl.data import RolloutDataModule

from support import differences, quiet_trainer

TASK = "toy_envs:Point-v0"
KINDS = {
    SAC: lambda: SACDataModule(TASK, warmup_steps=6, batch_size=16, num_envs=2, eval_every=5),
    PPO: lambda: RolloutDataModule(TASK, num_envs=2, length=16, batch_size=8, epochs=2, eval_every=5),
}


def batches_of(
    kind, updates, ckpt_path=None, name="seen", more=lambda count: {"count": torch.full([count], 7)}, data=None
):
    torch.manual_seed(0)
    data, batches = data or KINDS[kind](), []
    model = kind(data.spec, width=8)
    policy = model.policy()
    forward, model.policy = policy.forward, lambda: policy

    def with_extras(step, state, *, explore):
        output, state = forward(step, state, explore=explore)
        return {**output, name: step["observation"] + 1, "more": more(len(step))}, state

    policy.forward = with_extras
    watch = LambdaCallback(
        on_train_batch_start=lambda trainer, module, batch, index: batches.append(batch.exclude("phase"))
    )
    if ckpt_path is None:
        shutil.rmtree("checkpoints", ignore_errors=True)
    trainer = quiet_trainer(max_steps=updates, callbacks=[watch, Checkpoints()], enable_checkpointing=True)
    trainer.fit(model, data, ckpt_path=ckpt_path)
    return batches


@pytest.mark.parametrize("kind", KINDS)
def test_extras_stay_with_their_step_and_survive_a_resume(kind):
    straight = batches_of(kind, 12)
    steps = torch.cat(straight)
    chosen = steps["from_policy"].flatten() if kind is SAC else torch.ones(len(steps), dtype=torch.bool)
    assert chosen.any()
    assert torch.equal(steps["seen"][chosen], steps["observation"][chosen] + 1)
    assert torch.equal(steps["more", "count"], 7 * chosen)  # the random warm-up's steps have zeros
    batches_of(kind, 5)
    resumed = batches_of(kind, 12, "checkpoints/last.ckpt")
    assert differences(torch.cat(straight[5:]).to_dict(), torch.cat(resumed).to_dict()) == []


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_warm_up_updates_have_zeros_for_the_extras(storage):
    def batches(updates, ckpt_path=None):
        data = SACDataModule(TASK, warmup_steps=6, warmup_updates=3, batch_size=16, storage=storage)
        return batches_of(SAC, updates, ckpt_path, data=data)

    first = batches(2)[0]
    assert first["seen"].equal(torch.zeros(16, 2))
    assert first["more", "count"].equal(torch.zeros(16, dtype=torch.int64))
    assert not first["from_policy"].any()
    later = torch.cat(batches(8, "checkpoints/last.ckpt"))
    assert later["from_policy"].any()
    assert torch.equal(later["more", "count"], 7 * later["from_policy"].flatten())


@pytest.mark.parametrize("kind", KINDS)
def test_an_extra_cannot_replace_a_column_of_the_buffer(kind, capsys):
    batches_of(kind, 3, name="reward")
    assert capsys.readouterr().out.count("output reward is not stored") == 1


@pytest.mark.parametrize("kind", KINDS)
def test_outputs_that_are_no_columns_are_named_and_left_out(kind, capsys):
    weight, calls = torch.nn.Parameter(torch.ones(1)), itertools.count(1)

    def more(count):
        return {"view": weight.expand(count), "scalar": torch.tensor(1.0), "growing": torch.ones(count, next(calls))}

    batch = batches_of(kind, 6, more=more)[-1]
    assert batch["more", "view"].any()
    assert "scalar" not in batch["more"]
    assert re.findall(r"output (\S+) is not stored", capsys.readouterr().out) == ["more/scalar", "more/growing"]


def test_a_subclass_sees_an_episode_s_first_row_and_then_each_step_s():
    data, written = SACDataModule(TASK, warmup_steps=0, batch_size=2), []
    data.after_rows = lambda rows: written.extend(rows["step_count"])
    quiet_trainer(max_steps=3).fit(SAC(data.spec, width=8), data)
    assert written == [0, 1, 2, 3]


def test_a_rollout_keeps_each_step_s_value_of_a_tensor_that_the_policy_reuses():
    counter = torch.zeros(2)
    steps = torch.cat(batches_of(PPO, 4, more=lambda count: {"count": counter.add_(1)}))
    assert sorted(steps["more", "count"].tolist()) == sorted([*range(1, 17)] * 2)
