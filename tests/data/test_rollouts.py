import numpy as np
import pytest
import torch
from tensordict import TensorDict

from voltrl.algorithms.dcpg import DCPG
from voltrl.algorithms.ppo import PPO
from voltrl.core import EnvConfig
from voltrl.data import RolloutDataModule
from voltrl.data.buffers.rollouts import step_bytes
from voltrl.data.minibatches import Schedule
from voltrl.errors import UserError
from voltrl.system.tree import leaves

from support import (
    assert_same_run,
    callback,
    differences,
    last_checkpoint,
    metrics,
    probes,
    quiet_trainer,
    result,
    saved_rollouts,
    train,
    train_until,
)

COUNTING = "toy_envs:Counting-v0"
PHASIC = ("experiment=dcpg", "env.id=toy_envs:Point-v0")


class Watching(DCPG):
    """Keeps what it is given. Its value of an observation is the number of steps taken, plus 1."""

    def __init__(self, spec):
        super().__init__(spec, width=4, lr=0.05, normalize_observations=True)
        self.network.critic.register_forward_hook(lambda _, __, value: 0 * value + self.latest[:, 1] + 1)
        self.network.inputs.register_forward_pre_hook(lambda _, inputs: setattr(self, "latest", inputs[0].vector))
        self.rollouts, self.batches = [], []

    def prepare(self, rollout, observations):
        self.rollouts.append(TensorDict({**rollout, "observation": observations.transpose(0, 1).clone()}))
        return super().prepare(rollout, observations)

    def training_step(self, batch):
        self.batches.append(batch.clone().set("live_policy", self.annotate(batch["observation"])["frozen_policy"]))
        super().training_step(batch)
        self.network.actor.output.bias.data += 0.1  # nothing else would move the policy in the auxiliary phase


def watch(env=COUNTING, **settings):
    sizes = {"num_envs": 3, "length": 10, "epochs": 2, "batch_size": 15, "aux_every": 2, "aux_epochs": 2}
    data = RolloutDataModule(env, **{**sizes, "aux_batch_size": 20, "aux_length": 5, "env_steps": 150, **settings})
    model = Watching(data.spec)
    quiet_trainer().fit(model, data)
    return model, data


@pytest.fixture(scope="module")
def watched():
    return watch()[0]


def steps_in(batches):
    return sorted(tuple(step) for batch in batches for step in batch["observation"].flatten(0, -2).tolist())


def test_a_rollout_has_true_final_values_and_no_reset_steps(watched):
    steps = {name: torch.cat([rollout[name] for rollout in watched.rollouts]) for name in watched.rollouts[0].keys()}  # noqa: SIM118
    tag, count = steps["observation"].unbind(-1)
    assert torch.equal(steps["reward"].float(), count + 1)
    assert torch.equal(steps["terminated"], (tag % 2 == 0) & (count + 1 == 2 + tag % 5))
    assert torch.equal(steps["truncated"], count == 7)
    assert steps["terminated"].any()
    assert steps["truncated"].any()
    assert torch.equal(steps["value"], count + 1)
    assert torch.equal(steps["next_value"][~steps["terminated"]], count[~steps["terminated"]] + 2)
    sums = [sum(0.99 ** (taken - n) * n for n in range(1, taken + 1)) for taken in (count + 1).int().flatten().tolist()]
    np.testing.assert_allclose(steps["reward_sum"].flatten(), sums)


def test_each_epoch_is_a_new_shuffle_of_exactly_its_steps(watched):
    cycle = ["policy"] * 8 + ["auxiliary"] * 6
    assert [batch["phase"] for batch in watched.batches] == 2 * cycle + ["policy"] * 4
    second_cycle, rollouts = watched.batches[14:28], watched.rollouts[2:4]
    epochs = [(0, 2, [0]), (2, 4, [0]), (4, 6, [1]), (6, 8, [1]), (8, 11, [0, 1]), (11, 14, [0, 1])]
    for start, stop, sources in epochs:
        assert steps_in(second_cycle[start:stop]) == steps_in([rollouts[n] for n in sources])
    assert len({tuple(steps_in([batch])) for batch in second_cycle}) == 14


def test_a_longer_period_can_train_on_the_latest_rollout_alone():
    model, _ = watch(aux_every=3, aux_rollouts=1, aux_batch_size=30, aux_epochs=1, aux_length=1)
    (auxiliary,) = [batch for batch in model.batches if batch["phase"] == "auxiliary"]
    assert steps_in([auxiliary]) == steps_in([model.rollouts[2]])


def test_continues_marks_the_rows_whose_next_row_is_their_next_step(watched):
    for batch in watched.batches:
        follows = (batch["observation"].diff(dim=0) == torch.tensor([0, 1])).all(-1)
        assert not batch["continues"][-1]
        assert follows[batch["continues"][:-1]].all()
        if batch["phase"] == "auxiliary":
            within_a_run = torch.arange(19) % 5 < 4
            assert torch.equal(batch["continues"][:-1][within_a_run], follows[within_a_run])


def test_old_outputs_are_those_of_the_phase_s_start(watched):
    first, later = watched.batches[22], watched.batches[27]
    torch.testing.assert_close(first["frozen_policy"], first["live_policy"])
    assert not torch.allclose(later["frozen_policy"], later["live_policy"], atol=1e-3)
    batch = watched.batches[18]  # a new rollout, whose draws were not clipped
    log_prob = watched.network.actor.distribution(batch["live_policy"]).log_prob(batch["action"])
    torch.testing.assert_close(batch["log_prob"], log_prob)
    assert batch["action"].abs().max() > 1
    assert [round(m.count.item()) for m in (watched.network.inputs.moments, watched.observation_moments)] == [120, 150]


def test_the_published_schedule_and_buffer():
    schedule = Schedule(64, 256, 1, 2048, aux_every=32, aux_batch_size=1024)
    assert (schedule.auxiliary.minibatches, schedule.auxiliary.updates) == (512, 3072)
    assert schedule.updates_after(1525) == 1525 * 8 + 47 * 3072
    columns = schedule.rows(schedule.position(32 * 8), seed=0).reshape(4, 256)
    assert np.array_equal(columns % 256, np.tile(np.arange(256), (4, 1)))
    assert 6.0 < 32 * 64 * 256 * step_bytes(RolloutDataModule("procgen/bigfish").spec) / 2**30 < 6.02


def test_evaluation_follows_whole_cycles():
    data = RolloutDataModule(COUNTING, num_envs=2, length=4, epochs=1, batch_size=4, aux_every=3, eval_rollouts=4)
    assert data.eval_every == 2 * (3 * 2 + 6 * 6)


@pytest.mark.parametrize("repeat", [1, 3])
def test_the_budget_is_met_in_the_simulator_s_steps(repeat, monkeypatch):
    import toy_envs

    taken, step = [], toy_envs.Counting.step
    monkeypatch.setattr(toy_envs.Counting, "step", lambda env, action: (taken.append(1), step(env, action))[1])
    model, data = watch(EnvConfig(COUNTING, action_repeat=repeat), env_steps=200)
    assert 200 - repeat < data.env_steps == len(taken) <= 200
    assert len(model.rollouts) == 200 // (30 * repeat)


def test_a_larger_budget_goes_on_by_whole_rollouts():
    settings = (*PHASIC, "model.lr_decay=true", "trainer.log_every_n_steps=1")
    assert result(train("run", *settings, "env_steps=90"))["updates"] == 8
    with pytest.raises(UserError, match="no room for a rollout.*\nRaise it to 122 or more"):  # noqa: RUF043
        train("run", *settings, "env_steps=100")
    outcome = result(train("run", *settings, "env_steps=130"))
    assert (outcome["env_steps"], outcome["updates"]) == (130, 10)
    assert float(metrics("run")[-1]["train/policy_lr"]) == pytest.approx(5e-4 * (1 + np.cos(0.9 * np.pi)) / 2)


def test_a_budget_too_small_for_an_auxiliary_phase_is_refused_and_an_early_stop_is_warned_of(capsys):
    with pytest.raises(UserError, match="the critic would never train"):
        train("short", *PHASIC, "env_steps=63")
    train("enough", *PHASIC, "env_steps=64")
    assert "never train" not in capsys.readouterr().out
    train("stopped", *PHASIC, "trainer.max_steps=1")
    assert "the critic would never train" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.batch_size=24"], "data.batch_size is 24, which does not divide a rollout's steps .*: 32"),
        (["data.aux_batch_size=24"], "data.aux_batch_size is 24, which does not divide .* 2 rollouts .*: 64"),
        (["data.aux_length=3"], "data.aux_length is 3, which does not divide data.length"),
        (["data.aux_batch_size=2"], "data.aux_length .* is 4, which does not divide data.aux_batch_size"),
        (["data.aux_rollouts=3"], "more than data.aux_every=2"),
        (["data.aux_every=null"], "DCPG trains the critic in the auxiliary phase"),
        (["model=ppo"], "PPO has no auxiliary phase"),
        (["model=ddcpg", "data.aux_length=1"], "DDCPG learns from consecutive steps"),
        (["env_steps=31"], "no room for a rollout, which takes 32 steps"),
        (["data.aux_every=1e11"], "buffer of rollouts needs .* GB.*\n.*data.aux_rollouts.*data.storage=disk"),
        (["data.aux_every=1e13", "data.storage=disk"], "larger disk"),
        (["+env.kwargs.reward_scale=nan"], "non-finite reward"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        train("run", *PHASIC, *overrides)


def test_devices_that_do_not_divide_are_refused(monkeypatch):
    monkeypatch.setattr("voltrl.system.distributed.world_size", lambda: 3)
    with pytest.raises(UserError, match=r"devices is 3, which does not divide data\.num_envs: 4"):
        Schedule(4, 6, 1, 12).check_ranks()


def test_a_checkpoint_keeps_only_the_rollouts_still_needed_and_writes_each_once():
    names = {}
    for update, needed in {3: [0, 1], 6: [0, 1], 8: [], 9: [2]}.items():
        folder = train_until(update, "run", *PHASIC, "data.storage=disk")
        assert list(saved_rollouts(folder)[0]["rollouts"]) == needed
        names[update] = {path.name for path in folder.glob("checkpoints/replay/*")}
        assert len(names[update]) == len(needed)
    assert names[3] == names[6]
    assert_same_run(train("straight", *PHASIC), train("run", *PHASIC, "data.storage=disk"))


def test_lightning_s_own_checkpoint_resumes_exactly():
    def fit(max_steps, **options):
        torch.manual_seed(0)
        data = RolloutDataModule(COUNTING, num_envs=2, length=4, epochs=2, batch_size=4)
        model, trainer = PPO(data.spec, width=4), quiet_trainer(max_steps=max_steps)
        trainer.fit(model, data, **options)
        trainer.save_checkpoint(f"{max_steps}.ckpt")
        return dict(model.state_dict())

    fit(7)
    assert differences(fit(13, ckpt_path="7.ckpt"), fit(13)) == []


def test_ranks_share_normalisers_and_another_number_of_them_keeps_every_step():
    def rows(folder):
        parts = [
            torch.cat([rollout["observation"], rank["annotations"]["frozen_policy"][:, number]], -1).flatten(0, 1)
            for rank in saved_rollouts(folder)
            for number, rollout in rank["rollouts"].items()
        ]
        return sorted(torch.cat(parts).tolist())

    settings = (*PHASIC, "model.normalize_observations=true")
    two = train("run", *settings, "trainer.devices=2", "trainer.max_steps=5", *callback("Probe"))
    before, weights = rows(two), last_checkpoint(two)["state_dict"]
    assert differences(*(probe["weights"] for probe in probes(two))) == []
    observations = torch.tensor(before, dtype=torch.float64)[:, :2]
    torch.testing.assert_close(weights["observation_moments.mean"], observations.mean(0), atol=1e-4, rtol=0)
    assert round(weights["reward_moments.count"].item()) == len(before) == 64
    advantages = [column for name, column in leaves(dict(enumerate(saved_rollouts(two)))) if "0/advantage" in name]
    assert abs(advantages[0].mean()) > 1e-3
    assert torch.cat(advantages).mean().item() == pytest.approx(0, abs=1e-5)
    assert rows(train("run", *settings, "trainer.max_steps=6")) == before
