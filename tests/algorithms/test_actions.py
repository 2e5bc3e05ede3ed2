"""Actions of several parts, and action masks."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import distributions

import voltrl
from voltrl.algorithms.dreamer import DreamerV1
from voltrl.algorithms.ppo import PPO
from voltrl.algorithms.qtransformer import QTransformer
from voltrl.algorithms.sac import SAC
from voltrl.algorithms.tdmpc2 import TDMPC2
from voltrl.cli.main import run
from voltrl.core import Box, Composite, Discrete, MultiDiscrete, Spec
from voltrl.core.record import step_record
from voltrl.errors import UserError
from voltrl.export import export_policy
from voltrl.functional.distributions import Joint, MaskedCategorical, Normal

from support import assert_same_run, result, train, train_until

GRIPPER = ("env.id=rich_envs:Gripper-v0", "model.text_encoder=words")
ARM = Composite({"grip": Discrete(2, start=1), "arm": Box((1,), low=(0.0,), high=(4.0,))})
RUNS = {
    "ppo": ["model.recurrent=true"],
    "ddcpg": ["trainer.max_steps=40", "data.eval_every=40"],  # through an auxiliary phase
    "daac": [],
    "dreamer": [],
    "qtransformer_bc": ["data.dataset=logs.hdf5"],
    "qtransformer_finetune": ["data.dataset=logs.hdf5"],
}


def test_our_row_has_the_amounts_first_and_counts_choices_from_zero():
    given = {"grip": np.array([2, 1]), "arm": np.array([[3.0], [0.0]])}
    assert ARM.flatten(given).tolist() == [[2, 3], [1, 0]]
    assert ARM.encode(given).tolist() == ARM.encode(ARM.flatten(given)).tolist() == [[0.5, 1], [-1, 0]]
    assert {name: part.tolist() for name, part in ARM.decode(ARM.encode(given)).items()} == {
        "grip": [2, 1],
        "arm": [[3], [0]],
    }


def test_the_joint_distribution_is_the_product_of_torch_s():
    torch.manual_seed(0)
    allowed = torch.tensor([True, True, True, False, True])

    def both():
        mean, log_std, logits = torch.randn(2), torch.randn(2), torch.randn(5)
        theirs = [distributions.Independent(distributions.Normal(mean, log_std.exp()), 1)]
        theirs += [distributions.Categorical(logits=logits[chosen]) for chosen in ([0, 1], [2, 4])]
        return Joint(Normal(mean, log_std), logits, (2, 3), allowed), theirs

    (ours, theirs), (other, others), action = both(), both(), torch.tensor([0.3, -2, 0, 2])
    parts = action[:2], torch.tensor(0), torch.tensor(1)
    torch.testing.assert_close(ours.log_prob(action), sum(map(lambda d, x: d.log_prob(x), theirs, parts)))
    torch.testing.assert_close(ours.entropy(), sum(each.entropy() for each in theirs))
    torch.testing.assert_close(ours.kl(other), sum(map(distributions.kl_divergence, theirs, others)))


def test_a_masked_option_is_never_drawn_whatever_the_noise(monkeypatch):
    choice = MaskedCategorical(torch.tensor([90.0, 0, 1]).expand(20_000, -1), torch.tensor([False, True, True]))
    torch.manual_seed(0)
    np.testing.assert_allclose(choice.sample().bincount() / 20_000, [0, 0.269, 0.731], atol=0.01)
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda self: self.copy_(torch.tensor([0, np.inf, np.inf])))
    assert choice.sample().min() > 0


def test_qtransformer_s_targets_take_the_best_bin_that_exists_and_is_allowed():
    spec = Spec(Box((1,)), Composite(MultiDiscrete((2,), (3, 2), (0, 0)))).with_mask()
    model = QTransformer(spec, width=8, heads=2, discount=0.5, monte_carlo_floor=False)
    head = model.target_network.network.head
    head.weight.zero_()
    head.bias.copy_(torch.tensor([0.2, 0.4, 0.8]).logit())

    def observation(*masks):
        return {"observation": torch.zeros(2, 1, 1), "action_mask": torch.tensor(masks, dtype=torch.bool)[:, None]}

    no = torch.zeros(2, 1, dtype=torch.bool)
    batch = step_record(
        observation=observation([1, 1, 1, 1, 1], [1, 1, 1, 1, 0]),
        next_observation=observation([1, 1, 1, 1, 1], [1, 1, 0, 1, 1]),
        **{"action": torch.zeros(2, 1, 2), "step_count": no.long(), "reward": no.float(), "mask": ~no},
        **{"terminated": no, "truncated": no},
    )
    batch = TensorDict(batch.to_dict(), [2, 1])
    targets = model.targets(batch, model.history_at(batch), model.logged_bins(batch))
    torch.testing.assert_close(targets, torch.tensor([[0.4, 0.5 * 0.8], [0.2, 0.5 * 0.4]]))


@pytest.mark.parametrize("name", RUNS)
def test_training_resuming_acting_and_export_obey_the_mask(name):
    """The environment refuses a masked action, and any that is outside its space."""
    run(["collect", "policy=random", GRIPPER[0], "steps=50", "out=logs.hdf5"])
    settings = [f"experiment={name}", *GRIPPER, "trainer.max_steps=6", *RUNS[name]]
    train_until(3, "run", *settings)
    assert_same_run(train("straight", *settings), train("run", *settings))
    policy, broken = voltrl.load_policy("run/checkpoints/last.ckpt"), np.arange(30) % 3
    masks = np.concatenate([np.ones((30, 4), bool), np.arange(3) == broken[:, None]], 1)  # each allows one tool
    observation = np.zeros(30, int), np.ones((30, 2), int), ["go left"] * 30
    assert policy.act(observation, action_mask=masks, explore=True)["tool"].tolist() == (1 + broken).tolist()
    if name in ("ppo", "qtransformer_bc"):
        signature = export_policy(policy, "policy.pt2")
        inputs = {
            key: torch.zeros(30, *of["shape"][1:], dtype=getattr(torch, of["dtype"]))
            for key, of in signature["inputs"].items()
        }
        inputs["observation_action_mask"] = torch.from_numpy(masks)
        outputs = dict(
            zip(signature["outputs"], torch.export.load("policy.pt2").module()(*inputs.values()), strict=True)
        )
        assert outputs["action_tool"].tolist() == (1 + broken).tolist()
        assert (outputs["action_arm"].shape, outputs["action_lamps"].shape) == ((30, 1), (30, 2))


def test_act_checks_its_mask():
    policy = QTransformer(Spec(Discrete(4), Discrete(3)).with_mask(), width=8, heads=2).policy()
    assert [policy.act(1, action_mask=np.eye(3, dtype=np.int8)[n]) for n in range(3)] == [0, 1, 2]
    for mask, message in [
        ([0, 0, 0], "allows no action"),
        ([1, 1], "has 3 flags"),
        (None, "trained with action masks"),
    ]:
        with pytest.raises(UserError, match=message):
            policy.act(1, action_mask=mask)
    with pytest.raises(UserError, match="without action masks"):
        SAC(Spec(Box((1,)), Box.unit(1))).policy().act([0], action_mask=[1])


def test_act_takes_a_mask_that_is_nested_as_the_actions_are():
    action = Composite({"arm": Box.unit(1), "keys": MultiDiscrete((2,), (2, 3), (0, 0)), "tool": Discrete(2)})
    policy = QTransformer(Spec(Discrete(4), action).with_mask(), width=8, heads=2).policy()
    for tool in (0, 1):
        chosen = policy.act(1, action_mask={"tool": np.eye(2)[tool], "keys": ([0, 1], [0, 0, 1]), "arm": None})
        assert (chosen["tool"], chosen["keys"].tolist()) == (tool, [1, 2])
        assert policy.act(1, action_mask={"tool": np.eye(2)[tool], "keys": None})["tool"] == tool
    for mask, message in [
        ({"tool": [1, 1, 1], "keys": ([1], [1, 1, 1])}, "has 2 flags"),  # the total is right
        ({"tools": [1, 1], "keys": None}, r"has the keys \['keys', 'tool'\]"),
        ({"tool": [0, -np.inf], "keys": None}, "1 or True"),
        ([[1, 1], [1]], "has 7 flags"),
    ]:
        with pytest.raises(UserError, match=message):
            policy.act(1, action_mask=mask)


def test_qtransformer_obeys_the_mask_at_the_lowest_temperature():
    policy = QTransformer(Spec(Discrete(4), Discrete(3)).with_mask(), width=8, heads=2, exploration=1e-30).policy()
    assert [policy.act(1, action_mask=np.eye(3)[n], explore=True) for n in range(3)] == [0, 1, 2]


def test_the_conservative_term_counts_a_gripper_as_much_as_a_joint():
    tokens = QTransformer(Spec(Box((1,)), ARM), bins=11, width=8, heads=2).tokens
    assert tokens.mean_of_others(torch.tensor([[10 * 0.2, 1 * 0.6]])).item() == pytest.approx(0.4)


def test_a_ppo_loss_that_forgets_the_mask_is_refused():
    network = PPO(Spec(Box((1,)), Discrete(3)).with_mask()).network
    with pytest.raises(UserError, match=r"self\.allowed\(batch\)"):
        network.actor.policy(torch.zeros(1, network.actor.output.in_features))


@pytest.mark.parametrize("kind", [SAC, TDMPC2, DreamerV1])
def test_a_continuous_method_takes_a_dict_of_boxes_and_names_another_method_for_choices(kind):
    boxes = Composite({"arm": Box.unit(2), "wrist": Box((1,), low=(5.0,), high=(6.0,))})
    small = {"mpc": False, "size": 1} if kind is TDMPC2 else {}
    action = kind(Spec(Box((1,)), boxes), width=8, **small).policy().act([0])
    assert (action["arm"].shape, 5 <= action["wrist"].item() <= 6) == ((2,), True)
    with pytest.raises(UserError, match=r"(?s)needs continuous actions.*experiment=(ppo|dreamer)"):
        kind(Spec(Box((1,)), ARM))


def test_ppo_learns_each_part_of_the_action_from_the_text():
    """The best return is 10. A policy that ignores the text can get at most 5."""
    settings = ["data.num_envs=8", "data.length=20", "data.batch_size=40", "model.lr=0.01", "model.discount=0"]
    settings += [
        "model.greedy=true",
        "trainer.max_steps=200",
        "data.eval_every=200",
        "callbacks.evaluation.episodes=20",
    ]
    assert result(train("run", "experiment=ppo", *GRIPPER, *settings))["return_mean"] > 8.5
