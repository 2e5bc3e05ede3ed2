"""TD-MPC2 against worked values, TorchRL's loss, and problems with known answers."""

import math
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules.models.tdmpc2 import SimplicialNormalization, TdMpc2QEnsemble, _TdMpc2PolicyPrior
from torchrl.objectives import TdMpc2Loss

import voltrl
from voltrl.algorithms.tdmpc2 import TDMPC2, TDMPC2DataModule
from voltrl.algorithms.tdmpc2.layers import SimNorm, mish
from voltrl.algorithms.tdmpc2.module import discount_for
from voltrl.algorithms.tdmpc2.networks import PriorSample, TaskInputs, join
from voltrl.algorithms.tdmpc2.planner import Planner
from voltrl.core import Box, Spec, Task
from voltrl.core.record import step_record
from voltrl.encoders.convolutions import random_shift
from voltrl.errors import UserError
from voltrl.functional.bins import symlog, two_hot_loss, two_hot_value

from support import metrics, result, train

SMALL = {"encoder_width": 16, "width": 16, "latent_size": 16, "num_q": 2, "task_size": 4, "dropout": 0.0}
SMALL |= {"samples": 32, "prior_samples": 4, "elites": 4, "iterations": 2}


def spec_of(observations=24, actions=6, tasks=0, **facts):
    own = Spec(Box((observations,)), Box.unit(actions), **facts)
    return Spec.of_tasks((Task("a task", own),) * tasks) if tasks else own


TWO_TASKS = Spec.of_tasks(
    (Task("wide", spec_of(5, 3, episode_length=500)), Task("narrow", spec_of(2, 1, episode_length=100)))
)


def scrambled(spec, **settings):
    """Without the zero output weights, which would make every value the same."""
    torch.manual_seed(0)
    model = TDMPC2(spec, **SMALL | settings)
    for parameter in model.parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    return model


def random_batch(spec, size=32):
    observations, shape = torch.randn(size, 4, spec.feature_size), (size, 3)
    flags = {"terminated": torch.rand(shape) < 0.3, "truncated": torch.zeros(shape, dtype=torch.bool)}
    steps = {
        "action": torch.rand(*shape, spec.action.size),
        "reward": 3 * torch.randn(shape),
        "step_count": torch.ones(shape),
    }
    return step_record(
        observation=observations[:, :-1],
        next_observation=observations[:, 1:],
        **steps,
        **flags,
        mask=torch.ones(shape).bool(),
    )


def trainable(spec, **settings):
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in TDMPC2(spec, **settings).parameters() if parameter.requires_grad)


@pytest.mark.parametrize(
    ("size", "counts"),
    [
        (1, [1_214_651, 1_426_427, 1_435_067]),
        (5, [4_960_618, 5_241_066, 5_389_930]),
        (19, [18_062_442, 16_031_210, 18_970_218]),
        (48, [47_208_298, 48_242_410, 48_791_146]),
        (317, [312_595_417, 317_316_889, 317_383_129]),
    ],
)
def test_sizes_have_the_reference_s_parameter_counts(size, counts):
    assert [trainable(spec, size=size) for spec in (spec_of(), spec_of(tasks=30), spec_of(39, tasks=80))] == counts


def test_the_termination_head_and_the_pixel_encoder_have_the_reference_s_counts():
    assert trainable(spec_of(terminates=True)) == 5_488_491
    assert trainable(Spec(Box((9, 64, 64), "uint8"), Box.unit(6))) == 4_879_370


@pytest.mark.parametrize(
    ("value", "weights"),
    [
        (0, {50: 1}),
        (1, {53: 0.53426, 54: 0.46574}),
        (-3.5, {42: 0.52039, 43: 0.47961}),
        (1e6, {100: 1}),
        (-1e6, {0: 1}),
    ],
)
def test_two_hot_weights(value, weights):
    logits = torch.zeros(101, requires_grad=True)
    loss = two_hot_loss(logits, torch.tensor([float(value)]))
    loss.backward()
    assert loss.item() == pytest.approx(4.6151, abs=1e-4)
    assert (1 / 101 - logits.grad).tolist() == pytest.approx([weights.get(n, 0) for n in range(101)], abs=1e-4)


def test_worked_values():
    assert two_hot_value(torch.eye(101)[[50, 60]].mean(0).log()).item() == pytest.approx(1.7183, abs=1e-4)
    normed = SimNorm(4)(torch.tensor([1.0, 2, 3, 4, 0, 0, 0, 0]))
    assert normed.tolist() == pytest.approx([0.0321, 0.0871, 0.2369, 0.6439, 0.25, 0.25, 0.25, 0.25], abs=1e-4)
    assert [discount_for(n) for n in (50, 100, 200, 500, 2000)] == pytest.approx([0.95, 0.95, 0.975, 0.99, 0.995])
    for feeds, expected in (([range(101)] * 2, 2.7711), ([[0, 10, 20, 50]], 1.43)):
        model = TDMPC2(spec_of(), **SMALL)
        for values in feeds:
            model.update_scale(torch.tensor(values).float())
        assert model.scale.item() == pytest.approx(expected, abs=1e-4)
    fitted = model.planner.refit(torch.tensor([[1.0, 2, 4]]), torch.tensor([-0.5, 0, 0.5]).reshape(1, 3, 1, 1))
    assert torch.cat([part.flatten() for part in fitted]).tolist() == pytest.approx(
        [0.1402, 0.2312, 0.6285, 0.2441, 0.3641], abs=1e-4
    )


def test_the_prior_s_worked_sample():
    world = TDMPC2(spec_of(actions=2), **SMALL).model
    world.prior[-1].weight.data.zero_()
    world.prior[-1].bias.data = torch.tensor([0.2, -0.3, math.atanh(0.5), math.atanh(2 / 3)])  # log σ = −1 and 0
    with patch("torch.randn_like", return_value=torch.tensor([[[0.5, -1.0]]])):
        sample = world.sample_prior(torch.zeros(1, 1, 16), world.task_inputs(None))
    assert [*sample.action.flatten().tolist(), sample.entropy.item()] == pytest.approx(
        [0.3661, -0.8617, 2.9258], abs=1e-4
    )


def test_our_mish_is_torch_s():
    x = torch.cat([torch.linspace(-12, 12, 999), torch.tensor([-100.0, 100])]).requires_grad_()
    ours, theirs = ([y := function(x), *torch.autograd.grad(y.sum(), x)] for function in (mish, nn.functional.mish))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


def test_a_random_shift_is_a_crop_of_the_padded_image():
    torch.manual_seed(0)
    image = torch.arange(2 * 8 * 9.0).reshape(1, 2, 8, 9)
    padded = nn.functional.pad(image, (3, 3, 3, 3), "replicate")[0]
    crops = {
        tuple(padded[:, row : row + 8, column : column + 9].flatten().tolist())
        for row in range(7)
        for column in range(7)
    }
    assert {tuple(shifted.flatten().tolist()) for shifted in random_shift(image.expand(600, -1, -1, -1), 3)} == crops


def plain(layers):
    """A network of torch's own layers, from (weight, bias) or (weight, bias, norm's weight, norm's bias) for each."""
    modules = []
    for number, (weight, bias, *norm) in enumerate(layers, 1):
        modules.append(nn.Linear(*weight.shape[::-1]))
        modules[-1].load_state_dict({"weight": weight, "bias": bias})
        if norm:
            modules += [nn.LayerNorm(len(bias)), SimplicialNormalization(8) if number == len(layers) else nn.Mish()]
            modules[-2].load_state_dict(dict(zip(("weight", "bias"), norm, strict=True)))
    return nn.Sequential(*modules)


def torchrl_loss(model):
    def members(q):
        parts = (q.weight, q.bias, q.ln_weight, q.ln_bias)
        networks = [plain([[part[n][m] for part in parts if n < len(part)] for n in range(3)]) for m in range(2)]
        return TdMpc2QEnsemble(networks, num_bins=101, vmin=-10, vmax=10)

    def head(name, inputs, output):
        network = plain([list(layer.parameters()) for layer in getattr(model.model, name)])
        return TensorDictModule(lambda *parts: network(torch.cat(parts, -1)), inputs, [output])

    both, ensemble = ["latent", "action"], members(model.model.q)
    ensemble.target_q_params.data.update_(members(model.target_q.network).q_params.data)
    world = SimpleNamespace(
        encoder=head("encoder", ["observation"], "latent"),
        dynamics=head("dynamics", both, ("next", "latent")),
        reward_head=head("reward", both, "reward_logits"),
    )
    reward = head("reward", both, ("next", "reward_logits"))
    world.encode, world.step = world.encoder, lambda step: world.dynamics(reward(step))
    prior = _TdMpc2PolicyPrior(plain([list(layer.parameters()) for layer in model.model.prior]), -10, 2)
    outputs = ["action", "mean", "log_std", "entropy", "scaled_entropy"]
    return TdMpc2Loss(world, TensorDictModule(prior, ["latent"], outputs), ensemble, entropy_coef=model.entropy_weight)


def test_the_losses_are_torchrl_s():
    model = scrambled(spec_of(5, 3), entropy_weight=0.01)
    batch, oracle, noise = random_batch(model.spec), torchrl_loss(model), torch.randn(32, 4, 3)
    endless = batch.clone().set(("next", "terminated"), batch["next", "truncated"])  # ours skips terminal states
    with patch("torch.randn_like", lambda like: noise[:, : like.shape[1]]):
        (ours, latents), (total, theirs) = model.model_losses(batch), oracle.model_loss(batch)
        for name, loss in ours.items():
            assert loss.item() == pytest.approx(theirs[f"loss_{name}"].item(), rel=1e-5)
        assert sum(model.weights[name] * loss for name, loss in ours.items()).item() == pytest.approx(
            total.item(), rel=1e-5
        )
        expected, facts = oracle.actor_loss_from_latents(theirs["actor_latents"])
        assert model.prior_loss(endless, latents.detach()).item() == pytest.approx(expected.item(), rel=1e-4)
    assert model.scale.item() == pytest.approx(facts["pi_scale"].item())


def test_cloning_costs_the_squared_distance_to_each_recorded_action():
    model, batch = TDMPC2(spec_of(5, 2), **SMALL, cloning_weight=0.1, entropy_weight=0), random_batch(spec_of(5, 2), 1)
    batch["action"], batch["mask"] = torch.tensor([[[1.0, 0], [-0.5, 0.5], [1, 1]]]), torch.tensor([[1, 1, 0]]).bool()
    sample = SimpleNamespace(action=torch.full((1, 4, 2), 0.5), entropy=torch.ones(1, 4, 1))
    objective = model.prior_objective(batch, sample, torch.full((1, 4, 1), 2.0))
    assert objective.flatten().tolist() == pytest.approx([1.95, 1.9, 2, 2])  # padding and z_H have no action


@pytest.mark.parametrize("normalizes", [True, False])
def test_normalising_makes_the_latent_independent_of_the_observation_s_units(normalizes):
    observation, latents = torch.randn(512, 3, 5, generator=torch.Generator().manual_seed(0)), []
    for units in (observation, observation * torch.tensor([1.0, 5, 20, 1, 3]) + 2):
        world = scrambled(spec_of(5, 2), normalize_observations=normalizes).model
        world.measure(units)
        latents.append(world.encode(units, world.task_inputs(None)))
    assert torch.allclose(*latents, atol=1e-3) == normalizes


def test_targets_take_each_task_s_discount_and_stop_only_at_the_step_that_terminates():
    model = TDMPC2(TWO_TASKS, **SMALL)
    model.target_q.network.bias[-1].data = 50 * torch.eye(101)[[70, 60]]  # the lower is e² − 1
    terminated, task = torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()[..., None], model.model.task_inputs(torch.arange(2))
    targets, value = model.td_targets(torch.rand(2, 3, 16), torch.ones(2, 3, 1), terminated, task), math.e**2 - 1
    assert targets.flatten().tolist() == pytest.approx([1 + 0.99 * value] * 2 + [1] + [1 + 0.95 * value] * 3, abs=1e-4)


def test_padding_after_a_termination_reaches_no_loss():
    model, losses = scrambled(spec_of(5, 3, terminates=True)), []
    batch = random_batch(model.spec)
    batch["mask"][:, 2], batch["next", "terminated"][:, 1] = False, True
    for padding in (0.0, 9.0):
        torch.manual_seed(0)
        model.scale.fill_(1)
        batch["action"][:, 2] = batch["next", "reward"][:, 2] = batch["next", "observation"][:, 2] = padding
        terms, latents = model.model_losses(batch)
        losses.append([*terms.values(), model.prior_loss(batch, latents)])
    assert losses[0] == losses[1]


def test_one_latent_predicts_for_all_actions_as_its_copies_do():
    model = scrambled(spec_of(5, 3)).model
    task, action = model.task_inputs(None), torch.randn(2, 7, 3)
    latent = model.encode(torch.randn(2, 1, 5), task)
    inputs = join(latent.expand(-1, 7, -1), task, action)
    torch.testing.assert_close(model.predict(latent, action, task), (model.reward(inputs), model.dynamics(inputs)))


class Line:
    """A world in which the latent is a position that the action moves. Each task pays for being near its embedding."""

    def __init__(self, cliff=None):
        self.termination = cliff and (lambda inputs: inputs[..., :1] - cliff)

    def dynamics(self, inputs):
        return inputs[..., :1] + inputs[..., 2:3]

    def reward(self, inputs):
        position = (symlog(20 - 10 * (self.dynamics(inputs) - inputs[..., 1:2]).abs()) + 10) * 5
        return (1 - (torch.arange(101) - position).abs()).clamp(min=1e-20).log()

    def predict(self, latent, action, task):
        inputs = join(latent.expand(-1, action.shape[1], -1), task, action)
        return self.reward(inputs), self.dynamics(inputs)

    def sample_prior(self, latent, task):
        return PriorSample(torch.zeros(*latent.shape[:2], 2), None, None, None, None)

    def value(self, latent, action, task):
        return torch.full_like(latent, 100)


def plan_on_a_line(world, goals):
    torch.manual_seed(0)
    count, planner = len(goals), Planner(3, 8, 512, 32, 8, 0.5, 0.01, 2)
    task = TaskInputs(torch.tensor(goals)[:, None, None], torch.tensor([[[1.0, 0]]]), torch.full((1, 1, 1), 0.9))
    return planner.plan(world, torch.zeros(count, 1, 1), task, torch.zeros(count, 3, 2), explore=False)


def test_the_planner_finds_each_environment_s_best_sequence_within_its_mask():
    action, mean, std = plan_on_a_line(Line(), [0.4, -1.5])
    assert mean[..., 0].flatten().tolist() == pytest.approx([0.4, 0, 0, -1, -0.5, 0], abs=0.1)
    assert action[:, 0].tolist() == pytest.approx([0.4, -1], abs=0.1)
    assert not mean[..., 1].any()
    assert not action[:, 1].any()
    assert 0.01 <= std[..., 0].min() <= std[:, 0, 0].max() < 0.5  # it began at 2


def test_the_planner_stops_short_of_a_termination():
    mean = plan_on_a_line(Line(cliff=0.5), [1.0]).mean
    assert 0.35 < mean[0, :, 0].cumsum(0).max() <= 0.5


def test_the_warm_start_is_the_caller_s_and_ends_with_the_episode():
    policy, observation = scrambled(spec_of(5, 3)).policy(), np.ones((2, 5), np.float32)

    def next_plans(previous, is_init):
        torch.manual_seed(0)
        state = policy.initial_state(2).set("plan", previous)
        return policy.act_batch(observation, np.array(is_init), state, explore=False)[1]["plan"]

    cold, warm = (next_plans(torch.full((2, 3, 3), value), [True, False]) for value in (0.0, 0.9))
    assert torch.equal(cold[0], warm[0])
    assert not torch.equal(cold[1], warm[1])
    only_the_step_just_taken = torch.zeros(2, 3, 3).index_fill(1, torch.tensor([0]), 1)
    assert torch.equal(next_plans(only_the_step_just_taken, [False, False]), cold)


@pytest.mark.parametrize("mpc", [True, False])
def test_a_multi_task_policy_acts_in_each_task_s_own_shapes(mpc):
    policy = scrambled(TWO_TASKS, mpc=mpc).policy()
    padded, _ = policy.act_batch(
        np.ones((2, 5), np.float32), np.ones(2, bool), policy.initial_state(2), explore=True, task=np.arange(2)
    )
    assert (padded["action"] != 0).tolist() == [[True] * 3, [True, False, False]]
    actions = []
    for observation, task in (([1, 2], "narrow"), ([1, 2, 0, 0, 0], 1), ([1, 2, 0, 0, 0], 0)):
        torch.manual_seed(0)
        policy.reset()
        actions.append(policy.act(observation, task=task).tolist())
    assert actions[0] == actions[1] != actions[2][:1]
    assert list(map(len, actions)) == [1, 1, 3]
    for task in (None, 2, "narow"):
        with pytest.raises(UserError, match="for 2 tasks"):
            policy.act([1, 2], task=task)


def test_the_warm_up_is_five_episodes_and_is_followed_by_as_many_updates():
    assert [TDMPC2DataModule(env).warmup_updates for env in ("dmc/cartpole-swingup", "toy_envs:Point-v0")] == [
        2500,
        1000,
    ]
    folder = train(
        "run",
        "experiment=tdmpc2",
        "data.num_envs=1",
        "env.action_repeat=2",
        "trainer.log_every_n_steps=1",
        "env_steps=51",
    )
    assert [int(row["env_steps"]) for row in metrics(folder)] == [40] * 4 + [42, 44, 46, 48, 50]


@pytest.mark.slow
def test_learns_the_best_action_and_value_of_a_bandit():
    settings = [
        "model.width=32",
        "model.lr=0.003",
        "model.horizon=1",
        "model.lr_decay=true",
        "model.samples=64",
        "model.iterations=3",
    ]
    settings += ["data.warmup_steps=400", "data.warmup_updates=800", "data.batch_size=64", "trainer.max_steps=800"]
    folder = train("run", "experiment=tdmpc2", "env.id=toy_envs:Bandit-v0", "data.eval_every=800", *settings)
    assert result(folder)["return_mean"] > 0.85
    policy = voltrl.load_policy(folder / "checkpoints" / "last.ckpt", mpc=False)
    assert policy.act([1]) == pytest.approx([3], abs=0.35)
    task = policy.model.task_inputs(None)
    latent, actions = policy.model.encode(torch.ones(1, 2, 1), task), torch.tensor([[[0.5], [0.0]]])  # 3 and 2
    assert policy.model.value(latent, actions, task).flatten().tolist() == pytest.approx([1, 0], abs=0.25)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.id=CartPole-v1"], "needs continuous actions"),
        (["env.id=mt3"], "learned offline"),
        (["model.size=7"], "one of 1, 5, 19, 48, 317"),
        (["model.latent_size=12"], "multiple of"),
        (["model.elites=99"], r"model\.samples"),
        (["env.id=toy_envs:Bandit-v0", "model.horizon=1", "model.episodic=false"], r"model\.episodic=true"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        train("run", "experiment=tdmpc2", *overrides)
