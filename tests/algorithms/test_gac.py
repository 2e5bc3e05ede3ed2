import math
import shutil

import h5py
import numpy as np
import pytest
import torch
from tensordict import TensorDict

import voltrl
from voltrl.algorithms.gac import GAC, GACDataModule, Reward
from voltrl.algorithms.gac.measures import Steps, action_error, summary
from voltrl.algorithms.sac import SAC
from voltrl.checkpoint import save_policy
from voltrl.checkpoint.format import read_tensors
from voltrl.cli.main import run
from voltrl.core import Box, Policy, Spec
from voltrl.core.record import step_record
from voltrl.errors import UserError

import shortcuts
from support import (
    callback,
    differences,
    last_checkpoint,
    metrics,
    probes,
    quiet_trainer,
    replay_rows,
    result,
    train,
    train_until,
    write_hdf5,
)

POINT = ("experiment=gac", "env.id=toy_envs:Point-v0", "data.dataset=point.hdf5", "callbacks.imitation=null")
POINT += ("data.allow_terminations=true",)


def spec_of(state_size, action_size):
    return Spec(Box((state_size,)), Box.unit(action_size))


def worked_reward(reward):
    first, _, second = reward.network.output
    first.weight.data, second.weight.data = torch.tensor([[0.5, 0.25], [-1, 0.25]]), torch.tensor([[2.0, -1]])
    second.bias.data.fill_(-1)
    return reward


class StateOnly(torch.nn.Module):
    """A user's network: it ignores the action, has dropout and a frozen layer, and gives `[B]`."""

    def __init__(self, state_size, action_size, hidden=3):
        super().__init__()
        frozen = torch.nn.Linear(state_size, hidden).requires_grad_(False)
        self.layers = torch.nn.Sequential(frozen, torch.nn.LayerNorm(hidden), torch.nn.Dropout(0.5))
        self.scale = torch.nn.Parameter(torch.tensor(0.7))

    def forward(self, state, action):
        return (self.scale * self.layers(state)).tanh().sum(1)


class Branching(StateOnly):
    """One that `vmap` cannot batch."""

    def forward(self, state, action):
        return torch.stack([reward if reward > 0 else 2 * reward for reward in super().forward(state, action)])


@pytest.fixture
def point():
    run(["collect", "policy=random", "env.id=toy_envs:Point-v0", "steps=100", "out=point.hdf5"])
    return POINT


@pytest.fixture(scope="module")
def pendulum(tmp_path_factory):
    settings = ("experiment=gac", "trainer.max_steps=20", "video=true", "callbacks.video=null")
    with shortcuts.figures():
        return train(tmp_path_factory.mktemp("gac"), *settings)


@pytest.mark.parametrize(
    ("sizes", "theta", "q_gradient"),
    [((15, 4), 1345, 2_450_753), ((17, 6), 1601, 2_717_249), ((24, 6), 2049, 3_183_617), ((78, 12), 5889, 7_181_057)],
)
def test_parameter_counts(sizes, theta, q_gradient, monkeypatch):
    monkeypatch.setattr(torch.nn.init, "orthogonal_", lambda weight: weight)
    model = GAC(spec_of(*sizes), width=1024)
    assert (model.reward.size, sum(weight.numel() for weight in model.q_gradient.parameters())) == (theta, q_gradient)


def test_worked_gradient():
    reward, pair = worked_reward(Reward(spec_of(1, 1), kwargs={"width": 2})), torch.tensor([[[1.0]], [[2.0]]])
    assert reward(*pair).item() == pytest.approx(0.7311, abs=1e-4)
    assert reward.gradients(*pair)[0].tolist() == pytest.approx(
        [0.3932, 0.7864, 0, 0, 0.3932, 0, 0.1966, 0, 0.1966], abs=1e-4
    )


@torch.no_grad()
def test_gradients_are_the_closed_form():
    torch.manual_seed(0)
    reward, x = Reward(spec_of(5, 2)), torch.randn(33, 7)
    first, _, second = reward.network.output
    first.bias.normal_()
    z = first(x)
    r = second(z.relu()).sigmoid()
    k = r * (1 - r)
    v = k * second.weight * (z > 0)
    expected = torch.cat([(v[:, :, None] * x[:, None]).flatten(1), v, k * z.relu(), k], 1)
    torch.testing.assert_close(reward.gradients(x[:, :5], x[:, 5:]), expected)


@pytest.mark.parametrize("network", ["StateOnly", "Branching"])
def test_a_user_s_network_gets_its_own_gradients(network):
    reward = Reward(spec_of(4, 2), f"{__name__}:{network}", {"hidden": 5}).train()
    state, action, theta = torch.randn(6, 4), torch.randn(6, 2), list(reward.theta().values())
    rows = [torch.autograd.grad(r, theta, retain_graph=True) for r in reward(state, action)[:, 0]]
    expected = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    assert expected.shape == (6, 11)
    torch.testing.assert_close(reward.gradients(state, action), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward_network": "os:system"}, "not a torch.Module class"),
        ({"reward_network": "no_such_module:Reward"}, "PYTHONPATH"),
        ({"reward_kwargs": {"depth": 2}}, "reward_kwargs"),
        ({"reward_network": "torch.nn:Bilinear", "reward_kwargs": {"out_features": 3}}, "one reward for each"),
        ({"reward_stop": -1}, "reward_stop"),
    ],
)
def test_wrong_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        GAC(spec_of(2, 1), **settings)


def test_each_kind_of_step_bootstraps_from_its_own_next_action_and_tag():
    """With Ḡ = 10·a′ + the tag's second value, and a G of 0, the loss is the mean square of the targets."""
    model = GAC(spec_of(1, 1), reward_width=2, discount=0.5)
    worked_reward(model.reward)
    model.q_gradient.forward = lambda state, *_: torch.zeros(len(state), 9)
    model.target_q_gradient.forward = lambda state, action, is_expert: 10 * action + is_expert
    model.actor.sample = lambda state: (torch.full((len(state), 1), 0.4), None)
    gradient = torch.tensor([0.3932, 0.7864, 0, 0, 0.3932, 0, 0.1966, 0, 0.1966])
    for is_expert, terminated, truncated, later in [(0, 0, 0, 2), (1, 0, 0, 4), (1, 0, 1, 4), (1, 1, 0, 0)]:
        steps = step_record(
            observation=torch.ones(1, 1),
            action=torch.full((1, 1), 2.0),
            step_count=torch.zeros(1),
            next_observation=torch.zeros(1, 1),
            reward=torch.zeros(1),
            terminated=torch.tensor([bool(terminated)]),
            truncated=torch.tensor([bool(truncated)]),
            next_action=torch.full((1, 1), 0.7),
            from_dataset=torch.tensor([[bool(is_expert)]]),
        )
        assert model.q_gradient_loss(steps).item() == pytest.approx((gradient + later).square().mean().item(), abs=1e-3)


def test_a_pair_that_loops_to_itself_sums_to_a_hundred_gradients():
    model = GAC(spec_of(1, 1), reward_width=2, width=4, target_rate=1)
    worked_reward(model.reward)
    one, no = torch.ones(1, 1), torch.tensor([False])
    steps = step_record(
        observation=one,
        action=2 * one,
        step_count=one[0],
        next_observation=one,
        reward=one[0],
        terminated=no,
        truncated=no,
    ).update({"next_action": 2 * one, "from_dataset": ~no[None]})
    bias = model.q_gradient.trunk[-1].bias
    for _ in range(700):  # each step solves the regression exactly
        bias.data -= 9 / 2 * torch.autograd.grad(model.q_gradient_loss(steps), bias)[0]
        model.target_q_gradient.track(model.q_gradient)
    torch.testing.assert_close(
        model.q_gradient(one, 2 * one, True), 100 * model.reward.gradients(one, 2 * one), atol=0.1, rtol=0
    )


def test_the_expert_s_q_gradient_approaches_that_of_its_discounted_reward():
    torch.manual_seed(0)
    states, actions = torch.randn(6, 2), torch.rand(6, 1) * 2 - 1
    demonstration = {"observations": states.numpy(), "actions": actions.numpy(), "rewards": np.zeros(6)}
    demonstration |= {"terminals": np.arange(6) == 5, "timeouts": np.zeros(6, bool)}
    settings = {"warmup_steps": 20, "updates_per_step": 100, "batch_size": 32, "dataset_fraction": 0.9}
    data = GACDataModule("toy_envs:Point-v0", dataset=demonstration, allow_terminations=True, **settings)
    model = GAC(data.spec, width=64, lr=3e-3, discount=0.8, target_rate=0.2, head_start=10**6, reward_width=4)
    total = (0.8 ** torch.arange(6) * model.reward(states, actions)[:, 0]).sum()
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(total, list(model.reward.parameters()))])

    def error():
        return ((model.q_gradient(states[:1], actions[:1], True)[0] - expected).norm() / expected.norm()).item()

    assert error() > 0.5
    quiet_trainer(max_steps=400).fit(model, data)
    assert error() < 0.05


def test_a_reward_step_favours_the_expert_s_pair():
    torch.manual_seed(0)
    model = GAC(spec_of(3, 2), width=4)
    (ours, theirs), action = torch.randn(2, 1, 3), torch.tensor([[0.3, -0.2]])
    model.q_gradient.forward = lambda state, action, _: model.reward.gradients(state, action)  # exact for one step
    model.actor.sample = lambda state: (-action, None)
    starts = TensorDict(learner_state=ours, expert_state=theirs, expert_action=action, batch_size=[1])
    gap = model.reward(theirs, action) - model.reward(ours, -action)
    model.reward_loss(starts).backward()
    expected = model.reward.gradients(ours, -action) - model.reward.gradients(theirs, action)
    torch.testing.assert_close(torch.cat([weight.grad.flatten() for weight in model.reward.parameters()]), expected[0])
    model.optimizations()["reward"].optimizer.step()
    assert model.reward(theirs, action) - model.reward(ours, -action) > gap


def test_the_schedule(point):
    """Tiny: a head start of 4, a reward step at every second update, and the stop after 24."""
    folder = train("run", *point, "model.q_gradient_steps=3", "data.eval_every=6")
    steps = [int(state["state"][0]["step"]) for state in last_checkpoint(folder)["optimizer_states"]]
    assert steps == [27, 27, 27, 3 * 24, 11]  # critic, actor, temperature, G, reward
    weights = {n: read_tensors(folder / f"rewards/reward-{n:08}.pt")["voltrl_reward"]["weights"] for n in (18, 24, 30)}
    assert differences(weights[18], weights[24])
    assert not differences(weights[24], weights[30])


def test_the_true_reward_changes_no_bit(point):
    first = train("first", *point, *callback("Probe"), "model.reward_stop=null")
    with h5py.File("point.hdf5", "r+") as file:
        file["rewards"][:] = np.random.default_rng(0).normal(size=100)
    second = train("second", *point, "+env.kwargs.unrepeatable=reward", "model.reward_stop=null")
    assert (replay_rows(first)[0]["reward"] != replay_rows(second)[0]["reward"]).mean() > 0.8
    assert differences(*(dict(last_checkpoint(folder)["state_dict"]) for folder in (first, second))) == []
    assert "reward" not in probes(first)[0]["batch"]["mixed"]["0"]["next"]


def test_batches_hold_the_next_action_taken_and_starts_outlive_the_replay():
    run(["collect", "policy=random", "env.id=toy_envs:Counting-v0", "steps=60", "out=counting.hdf5"])
    settings = {"warmup_steps": 100, "capacity": 6, "batch_size": 2000, "dataset_fraction": 0.75}
    data = GACDataModule("toy_envs:Counting-v0", dataset="counting.hdf5", allow_terminations=True, **settings)
    quiet_trainer(max_steps=1).fit(GAC(data.spec, width=4, head_start=0, reward_every=1), data)
    batch, episodes = data.next_batch(), data.offline.episodes
    taken = dict(zip(map(tuple, episodes.observations), data.spec.action.encode(episodes.actions), strict=True))
    expert = batch["mixed", "0"][batch["mixed", "0", "from_dataset"][:, 0]]
    going_on = expert[~expert["next", "terminated"][:, 0]]
    assert 0 < len(going_on) < len(expert) == 1500
    assert len(set(map(tuple, expert["observation"].tolist()))) == 60 - (~episodes.terminated).sum()
    assert np.array_equal(
        going_on["next_action"], [taken[tuple(row)] for row in going_on["next", "observation"].tolist()]
    )
    starts = batch["starts"]
    assert not starts["learner_state"][:, 1].any()
    assert len(starts["learner_state"][:, 0].unique()) > 12
    assert np.array_equal(starts["expert_action"], [taken[tag, 0] for tag in starts["expert_state"][:, 0].tolist()])


def test_a_task_that_terminates_is_refused(point):
    with pytest.raises(UserError, match="allow_terminations=true"):
        train("point", *point[:-1], "trainer.max_steps=2")


def test_demonstrations_of_another_task_are_refused_with_both_shapes():
    with pytest.raises(UserError, match=r"data has observations \[5\].*environment has observations \[3\]"):
        train("run", "experiment=gac", f"data.dataset={write_hdf5('other.hdf5', observation_size=5)}")
    with pytest.raises(UserError, match=r"Set data\.dataset"):
        train("run", "experiment=gac", "data.dataset=null")


def test_a_resumed_run_refuses_other_demonstrations(point):
    train_until(7, "run", *point)
    run(
        [
            "collect",
            "policy=random",
            "env.id=toy_envs:Point-v0",
            "steps=100",
            "out=point.hdf5",
            "seed=1",
            "overwrite=true",
        ]
    )
    with pytest.raises(UserError, match="content differs"):
        train("run", *point)


def test_the_bellman_score_is_g_less_its_mean_under_the_policy():
    spec = Spec(Box((2,)), Box((1,), low=(0.0,), high=(4.0,)))
    model = GAC(spec, width=4)
    model.q_gradient.forward = lambda state, action, is_expert: torch.cat([state, action**2 + 100 * is_expert], 1)
    model.actor.sample = lambda state: (torch.rand(len(state), 1), None)  # E a² = 1/3
    torch.manual_seed(0)
    score = model.bellman_score([[5, 6], [7, 8]], [[4], [2]], samples=2000)
    np.testing.assert_allclose(score, [[0, 0, 2 / 3], [0, 0, -1 / 3]], atol=0.03)
    assert model.bellman_score([5, 6], [4]).shape == (3,)


def test_the_measures_on_worked_episodes():
    class Counts(Policy):
        def initial_state(self, count):
            return TensorDict(count=torch.zeros(count, 1), batch_size=[count])

        def forward(self, step, state, *, explore):
            return TensorDict(action=state["count"], batch_size=[len(step)]), state + 1

    long = Steps(np.zeros((3, 1), np.float32), np.float32([[0], [1], [4]]), np.array([1.0, 2, 3]))
    short = Steps(np.zeros((1, 1), np.float32), np.float32([[-2]]), np.array([0.0]))
    assert action_error(Counts(spec_of(1, 1)), [long, short]) == (4 + 4) / 4
    figures = summary(
        {"learner": [long], "expert": [short]}, {"learner": [np.array([1.0, 3, 2])], "expert": [np.ones(1)]}
    )
    assert figures == pytest.approx(
        {"learner_return": 6, "learner_learned_return": 6, "expert_learned_return": 1, "reward_correlation": 0.5}
    )


def test_an_evaluation_reports_on_learner_and_expert(pendulum):
    figures = result(pendulum)["imitation"]
    assert figures["learner_return"] == pytest.approx(result(pendulum)["return_mean"])
    assert figures["expert_return"] > -400 > -900 > figures["random_return"]
    for who in ("learner", "expert", "random"):
        assert 0 < figures[f"{who}_learned_return"] < 200
    assert figures["reward_on_expert"] == pytest.approx(figures["expert_learned_return"] / 200, abs=0.02)
    assert min(figures["action_error_on_expert_states"], figures["action_error_on_learner_states"]) > 0.01
    assert {name: float(metrics(pendulum)[-1][f"imitation/{name}"]) for name in figures} == figures
    for name in ("reward-00000010.png", "reward-00000020.png", "expert.mp4"):
        assert (pendulum / "media" / name).stat().st_size > 1000


def test_the_expert_is_optional_and_changes_no_bit(pendulum):
    alone = train(
        "alone", "experiment=gac", "trainer.max_steps=20", "data.eval_every=20", "callbacks.imitation.expert=null"
    )
    assert differences(*(dict(last_checkpoint(folder)["state_dict"]) for folder in (pendulum, alone))) == []
    assert result(alone)["imitation"]["expert_return"] == pytest.approx(result(alone)["data_return"])
    assert "action_error_on_learner_states" not in result(alone)["imitation"]


def test_the_saved_reward_is_the_model_s_in_the_environment_s_units(pendulum):
    model, observations = voltrl.load_model(pendulum / "checkpoints/last.ckpt"), torch.randn(2, 3)
    expected = model.reward(observations, torch.tensor([[1.0], [-0.25]])).detach()[:, 0]
    for name in ("reward.pt", "rewards/reward-00000020.pt", "checkpoints/last.ckpt"):
        reward = voltrl.load_reward(pendulum / name)
        np.testing.assert_allclose(reward.of(observations.numpy(), [[2], [-0.5]]), expected, rtol=1e-6)
    assert reward.of(observations[0].numpy(), [2]) == pytest.approx(expected[0].item())
    save_policy(pendulum / "checkpoints/last.ckpt", "policy.ckpt")
    for wrong, message in [
        (lambda: reward.of(observations.numpy(), [2]), "as many actions"),
        (lambda: voltrl.load_reward("policy.ckpt"), "no learned reward"),
        (lambda: voltrl.load_reward(pendulum / "reward.pt", "toy_envs:Point-v0"), "other spaces"),
        (lambda: voltrl.load_policy(pendulum / "reward.pt"), "load_reward"),
        (lambda: train("run", "experiment=sac", f"init_from={pendulum / 'reward.pt'}"), "GAC"),
    ]:
        with pytest.raises(UserError, match=message):
            wrong()


def test_a_new_policy_trains_on_the_saved_reward_in_other_dynamics(pendulum):
    shutil.copy(pendulum / "reward.pt", "saved.pt")
    transfer = ["experiment=gac", "model.reward_stop=0", "+env.kwargs.g=5", "trainer.max_steps=10"]
    train_until(5, "run", *transfer, "init_from=saved.pt")
    weights = last_checkpoint(train("run", *transfer, "ckpt_path=run/checkpoints/last.ckpt"))["state_dict"]
    changed = differences(dict(weights), dict(last_checkpoint(pendulum)["state_dict"]))
    assert {name.split(".")[0] for name in changed} >= {"actor", "critic"}
    assert not [name for name in changed if name.startswith("reward.")]


def test_a_user_s_network_is_saved_and_brings_its_task_along(point, capsys):
    own = [f"model.reward_network={__name__}:StateOnly", "+model.reward_kwargs.hidden=5", "env.action_repeat=2"]
    train("first", *point, *own, "++data.strict=false", "model.reward_stop=3", "trainer.max_steps=5")
    assert "still random" in capsys.readouterr().out
    assert voltrl.load_reward("first/reward.pt").gradients(torch.ones(3, 2), torch.ones(3, 1)).shape == (3, 11)
    transfer = ("init_from=first/reward.pt", "model.reward_stop=0", "data.allow_terminations=true")
    folder = train("second", "experiment=gac", *transfer, "trainer.max_steps=1")
    assert "still random" in capsys.readouterr().out
    assert (result(folder)["env"], result(folder)["env_steps"]) == ("toy_envs:Point-v0", pytest.approx(42, abs=1))


def test_the_reference_s_reward_files_load():
    weights = {"output.0.weight": torch.tensor([[0, 0, 0.5, 0.25], [0, 0, -1, 0.25]]), "output.0.bias": torch.zeros(2)}
    weights |= {"output.2.weight": torch.tensor([[2.0, -1]]), "output.2.bias": torch.tensor([-1.0])}
    torch.save({"step": 980000, "reward_params": {"irl_reward": weights}}, "reward_step_980000.pt")
    expected = 1 / (1 + math.exp(-0.5))  # the torque 2 is the action 1
    assert voltrl.load_reward("reward_step_980000.pt", "Pendulum-v1").of([0, 0, 1], [2]) == pytest.approx(expected)
    for env, message in ((None, "Name its task"), ("toy_envs:Point-v0", "reward of 4 observation and action values")):
        with pytest.raises(UserError, match=message):
            voltrl.load_reward("reward_step_980000.pt", env)
    train("run", "experiment=gac", "init_from=reward_step_980000.pt", "model.reward_stop=0", "trainer.max_steps=1")
    assert voltrl.load_reward("run/reward.pt").of([0, 0, 1], [2]) == pytest.approx(expected)


def test_the_reference_s_expert_files_load():
    expert = SAC(Spec(Box((3,)), Box((1,), low=(-2.0,), high=(2.0,))), width=8)
    critic = {f"Q{int(name[8]) + 1}{name[9:]}": weight for name, weight in expert.critic.state_dict().items()}
    agent = {"actor": expert.actor.state_dict(), "critic": critic, "log_alpha": torch.tensor(-3.0, dtype=torch.float64)}
    torch.save({"step": 1, "agent_params": agent}, "expert.pt")
    assert voltrl.load_policy("expert.pt", env="Pendulum-v1").act([1, 2, 3]) == expert.policy().act([1, 2, 3])
    with pytest.raises(UserError, match="another task"):
        voltrl.load_policy("expert.pt", env="toy_envs:Point-v0")
