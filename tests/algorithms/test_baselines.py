"""Cloning, IQL, TD3+BC, FQL and DQN. `benchmarks/claims.py` shows that they learn."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.data import Bounded
from torchrl.modules import IndependentNormal, ProbabilisticActor
from torchrl.objectives import IQLLoss, TD3BCLoss

import voltrl
from voltrl.algorithms.bc import BC, BCDataModule
from voltrl.algorithms.dqn import DQN
from voltrl.algorithms.fql import FQL
from voltrl.algorithms.iql import IQL
from voltrl.algorithms.td3bc import TD3BC
from voltrl.cli.config.compose import run_with_config
from voltrl.cli.main import run
from voltrl.core import Box, Discrete, Spec
from voltrl.core.record import step_record
from voltrl.errors import UserError

from support import ROOT, last_checkpoint, metrics, read, replay_rows, result, train

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")

SPEC = Spec(Box((3,)), Box.unit(2))
SLALOM = "data.dataset=slalom-scripted-local"


class Function(nn.Module):
    """Holds `part`, so that TorchRL finds its weights, and computes `function(part, ...)`."""

    def __init__(self, part, function):
        super().__init__()
        self.part, self.function = part, function

    def forward(self, *inputs):
        return self.function(self.part, *inputs)


def random_steps(count=64):
    return step_record(
        observation=torch.randn(count, 3),
        next_observation=torch.randn(count, 3),
        action=torch.rand(count, 2) * 2 - 1,
        step_count=torch.zeros(count, dtype=torch.long),
        reward=torch.randn(count),
        terminated=torch.arange(count) % 3 == 0,
        truncated=torch.arange(count) % 3 == 1,
    )


def their_critics(model):
    wrapped = [Function(member, lambda net, *pair: net(torch.cat(pair, -1))) for member in model.critic.members]
    return [TensorDictModule(each, ["observation", "action"], ["state_action_value"]) for each in wrapped]


@torch.no_grad()
def shrink(*weights):
    """Targets begin as copies. Once they differ, a loss that takes the wrong one of the two shows."""
    for weight in weights:
        weight.mul_(0.8)


def test_iql_s_losses_match_torchrl():
    torch.manual_seed(0)
    model, batch = IQL(SPEC, width=16, discount=0.9, inverse_temperature=9, reward_scale=1), random_steps()
    nn.init.normal_(model.actor.log_std)
    nn.init.constant_(model.value[-1].bias, -0.8)
    moments = Function(model.actor, lambda actor, state: (actor(state).mode, actor(state).std.expand(len(state), 2)))
    actor = ProbabilisticActor(
        TensorDictModule(moments, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=IndependentNormal,
    )
    value = TensorDictModule(model.value, ["observation"], ["state_value"])
    theirs = IQLLoss(actor, their_critics(model), value, loss_function="l2", temperature=9, expectile=0.7)
    theirs.make_value_estimator(gamma=0.9)
    shrink(*model.target_critic.parameters(), *theirs.target_qvalue_network_params.values(True, True))
    expected, state, action = theirs(batch.clone()), batch["observation"], batch["action"]
    action_value = model.target_critic(state, action).amin(0)
    assert 0 < (9 * (action_value - model.value(state)) > np.log(100)).sum() < 64  # the cap on the weights is tested
    torch.testing.assert_close(model.value_loss(state, action_value), expected["loss_value"])
    torch.testing.assert_close(model.critic_loss(state, batch), expected["loss_qvalue"])
    torch.testing.assert_close(model.actor_loss(state, action, action_value), expected["loss_actor"])


def test_td3bc_s_losses_match_torchrl():
    torch.manual_seed(0)
    model, batch = TD3BC(SPEC, width=16, discount=0.9, target_noise=0.6), random_steps()
    actor, bounds = TensorDictModule(model.actor, ["observation"], ["action"]), Bounded(-1, 1, (2,))
    theirs = TD3BCLoss(actor, their_critics(model), action_spec=bounds, loss_function="l2", policy_noise=0.6)
    theirs.make_value_estimator(gamma=0.9)
    shrink(*model.target_critic.parameters(), *theirs.target_qvalue_network_params.values(True, True))
    shrink(*model.target_actor.parameters(), *theirs.target_actor_network_params.values(True, True))
    losses = []
    for critic_loss in (partial(model.critic_loss, batch["observation"]), lambda steps: theirs.qvalue_loss(steps)[0]):
        torch.manual_seed(1)
        losses.append(critic_loss(batch.clone()))
    torch.testing.assert_close(*losses)
    ours = model.actor_loss(batch["observation"], batch["action"])
    torch.testing.assert_close(ours, theirs.actor_loss(batch.clone())[0])


def test_fql_s_flow_is_trained_and_followed_on_the_same_straight_line():
    """If the data has one action, the ideal velocity is (a − x)/(1 − t). It has no loss, and leads to that action."""
    torch.manual_seed(0)
    model, state, goal = FQL(SPEC, width=8, layers=1).double(), torch.zeros(50, 3), torch.tensor([0.3, -0.6]).double()
    model.flow = Function(None, lambda _, state, action, time: (goal - action) / (1 - time))
    assert model.flow_loss(state, goal.expand(50, 1, 2), torch.ones(50, 1)) < 1e-12
    assert model.flow_loss(state, -goal.expand(50, 1, 2), torch.ones(50, 1)) > 1
    torch.testing.assert_close(model.flow_action(state, torch.randn(50, 2).double()), goal.expand(50, 2))


@pytest.mark.parametrize(("settings", "target"), [({}, 3), ({"target_value": "min"}, 2)])
@pytest.mark.parametrize("normalize_q", [False, True])
def test_fql_s_worked_losses(settings, target, normalize_q):
    model, batch = FQL(SPEC, width=8, discount=0.5, alpha=4, normalize_q=normalize_q, **settings), random_steps(3)
    batch["next", "reward"] = torch.ones(3, 1)
    model.critic = model.target_critic = Function(
        None, lambda *_: torch.tensor([2.0, 4])[:, None, None].expand(2, 3, 1)
    )
    model.actor, model.flow = Function(None, lambda _, state, z: z + 0.5), Function(None, lambda _, s, x, t: 0 * x)
    targets = np.array([[1], [1 + target / 2], [1 + target / 2]])  # only the first step terminates
    assert model.critic_loss(batch["observation"], batch) == pytest.approx(((targets - [2, 4]) ** 2).mean())
    expected = 4 * 0.25 - 3 / (3 if normalize_q else 1)
    assert model.actor_loss(batch["observation"], torch.zeros(3, 2)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("double", "allowed", "next_value"),
    [(True, [1, 1, 1], 2), (False, [1, 1, 1], 8), (True, [0, 1, 1], 4), (False, [1, 1, 0], 4)],
)
def test_dqn_s_target_values_the_best_allowed_action(double, allowed, next_value):
    model = DQN(Spec(Box((1,)), Discrete(3)).with_mask(), width=4, discount=0.5, double=double)
    model.network = Function(None, lambda *_: torch.tensor([[9.0, 0.5, 0]] * 2))
    model.target_network = Function(None, lambda *_: torch.tensor([[2.0, 4, 8]] * 2))
    observation = {"observation": torch.zeros(2, 1), "action_mask": torch.ones(2, 3).bool()}
    batch = step_record(
        observation=observation,
        next_observation=observation | {"action_mask": torch.tensor([allowed, [0, 0, 0]]).bool()},
        action=torch.tensor([2, 1]),
        step_count=torch.zeros(2, dtype=torch.long),
        reward=torch.ones(2),
        terminated=torch.tensor([False, True]),
        truncated=torch.tensor([True, False]),
    )
    linear, quadratic = (1 + next_value / 2) - 0.5, 0.5**2 / 2  # Huber's two branches
    assert model.q_loss(batch).item() == pytest.approx((linear + quadratic) / 2)


def test_the_duelling_value_is_the_mean_over_actions():
    network, states = DQN(Spec(Box((3,)), Discrete(4)), width=8).network, torch.randn(5, 3)
    torch.testing.assert_close(network(states).mean(-1, keepdim=True), network.value(network.trunk(states)))


@pytest.mark.parametrize(("epsilon", "actions"), [(0.0, 1), (1.0, 2)])
def test_dqn_explores_among_the_allowed_actions_only(epsilon, actions):
    policy = DQN(Spec(Box((1,)), Discrete(4)).with_mask(), width=4, initial_epsilon=epsilon).policy()
    states, mask = np.zeros((200, 1), np.float32), np.tile([False, True, False, True], (200, 1))
    taken = set(policy.act(states, explore=True, action_mask=mask).tolist())
    assert (len(taken), taken - {1, 3}) == (actions, set())
    assert len(set(policy.act(states, action_mask=mask).tolist())) == 1


def test_dqn_s_epsilon_falls_in_a_line_and_its_target_is_a_periodic_copy():
    folder = train("run", "experiment=dqn", "env.id=Taxi-v4", "trainer.log_every_n_steps=1", "env.max_episode_steps=9")
    epsilons = [float(row["train/epsilon"]) for row in metrics(folder) if "train/epsilon" in row]
    assert epsilons == pytest.approx(np.interp(range(1, 31), [0, 20], [1, 0.05]))
    (rows,) = replay_rows(folder)
    steps = np.flatnonzero(rows["back"])
    assert rows["observation"]["action_mask"][steps - rows["back"][steps], rows["action"][steps]].all()
    for updates, is_copy in ((30, False), (32, True)):
        settings = ("experiment=dqn", "env.id=Taxi-v4", "env.max_episode_steps=9", f"trainer.max_steps={updates}")
        weights = last_checkpoint(train("run", *settings))["state_dict"]
        assert weights["network.value.0.bias"].equal(weights["target_network.network.value.0.bias"]) == is_copy


def test_cloning_learns_choices_and_the_best_episodes_alone():
    """Episodes of one step earn their action. Most take action 0, and the best quarter takes action 2."""
    actions = np.array([0, 0, 0, 2] * 10)
    arrays = {"observations": np.ones((40, 2), np.float32), "terminals": np.ones(40, bool)}
    np.savez("steps.npz", **arrays, actions=actions, rewards=actions.astype(np.float32))
    settings = ["experiment=bc", "data.dataset=steps.npz", "env.id=null", "data.actions=discrete", "model.lr=0.05"]
    for fraction, action in ((1, 0), (0.25, 2)):
        folder = train(f"{fraction}", *settings, "data.generated_steps=null", f"data.best_fraction={fraction}")
        assert voltrl.load_policy(folder / "checkpoints/last.ckpt").act(np.ones(2, np.float32)) == action
    with pytest.raises(UserError, match="none is the best"):
        _ = BCDataModule({**arrays, "actions": actions, "rewards": np.zeros(40)}, None, best_fraction=0.5).episodes


def test_cloning_s_worked_loss():
    model, batch = BC(SPEC, width=4), random_steps()
    nn.init.zeros_(model.actor.network[-1].weight)
    torch.testing.assert_close(model.cloning_loss(batch), batch["action"].square().mean())


@pytest.mark.parametrize("name", ["iql", "td3bc", "fql"])
def test_fine_tuning_keeps_the_task_the_weights_and_the_scales(name):
    start = train("start", f"experiment={name}", SLALOM, "model.width=12", "trainer.max_steps=4")
    weights = "init_from=start/checkpoints/last.ckpt"
    tuned = train("tuned", f"experiment={name}_finetune", weights, "model.lr=1e-6", "data.generated_steps=50")
    assert (result(tuned)["env"], result(tuned)["env_steps"]) == ("voltrl/Slalom-v0", 50)
    before, after = (last_checkpoint(folder)["state_dict"] for folder in (start, tuned))
    states = read("slalom-scripted-local", generated_steps=1000).observations
    np.testing.assert_allclose(before["encoder.scale.mean"], states.mean(0), atol=1e-6)
    assert before["encoder.scale.std"].equal(after["encoder.scale.std"])
    assert 0 < max((before[key] - after[key]).abs().max() for key in before if key.startswith("critic")) < 1e-3
    if name == "iql":
        assert after["measured_scale"] == 1000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["experiment=dqn", "env.id=Pendulum-v1"], "DQN needs an action that is one choice"),
        (["experiment=iql", "data=sac", "~data.dataset"], "IQL needs model.reward_scale"),
        (["experiment=bc", "data.best_fraction=10"], "best_fraction must be between 0 and 1"),
    ],
)
def test_mistakes_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        train("run", *settings)


def test_a_user_s_config_wins_over_a_bundled_one_of_the_same_name(capsys):
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy(ROOT / "pyproject.toml", ".")  # as in a clone
    own = train("own", "experiment=iql", SLALOM, "--config-dir=examples", "trainer.max_steps=1")
    assert "experiment/iql.yaml, in place of voltrl's own file" in capsys.readouterr().out
    bundled = train("bundled", "experiment=iql", SLALOM, "trainer.max_steps=1")
    names = [last_checkpoint(folder)["voltrl"]["algorithm"] for folder in (own, bundled)]
    assert names == ["examples.iql.IQL", "voltrl.algorithms.iql.module.IQL"]
    with pytest.raises(UserError, match="There is no experiment") as refusal:
        run(["train", "--config-dir", "examples", "experiment=iqll"])
    assert str(refusal.value).count("\n  iql ") == 1


def test_a_user_s_model_config_gets_none_of_our_tiny_sizes_and_their_train_yaml_is_not_ours():
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/dqn.yaml").write_text("_target_: their.DQN\nsize: 3\n")
    Path("mine/train.yaml").write_text("epochs: 3\n")
    seen = []
    run_with_config("train", ["--config-dir=mine", "model=dqn", "debug=tiny"], lambda config, _: seen.append(config))
    assert (seen[0]["model"], "epochs" in seen[0]) == ({"_target_": "their.DQN", "size": 3}, False)
