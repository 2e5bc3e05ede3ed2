"""Dreamer's losses against worked values, where their gradients go, and problems with known answers."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import voltrl
from voltrl.algorithms.dreamer import DreamerDataModule, DreamerV1, DreamerV3, V1Parts, V3Parts, heads
from voltrl.algorithms.dreamer.base import Filtered
from voltrl.algorithms.dreamer.latents import CategoricalLatent, GaussianLatent
from voltrl.core import Box, EnvConfig, Spec
from voltrl.core.record import step_record
from voltrl.data.collector import Collector
from voltrl.envs import make_envs

from support import quiet_trainer, train

SPEC = Spec({"image": Box((3, 16, 16), "uint8"), "vector": Box((3,))}, Box.unit(2))
SMALL = {"state_size": 16, "width": 16, "depth": 8, "latents": 4, "horizon": 3}
PARTS = ("encoder", "core", "to_prior", "to_posterior", "decoder", "reward", "continuation", "actor", "critic")
FILTER = {"encoder", "core", "to_posterior"}


def close(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), atol=1e-4, rtol=1e-5)


def agent_of(algorithm, **settings):
    """Without the zero output weights, which would stop gradients."""
    torch.manual_seed(0)
    agent = algorithm(SPEC, **SMALL | ({"size": "1m"} if algorithm is DreamerV3 else {"rssm_width": 16}) | settings)
    for weight in agent.parameters():
        weight.data.add_(0.2 * torch.randn_like(weight))
    return agent


def random_batch(size=3, length=5):
    observations = {
        "image": torch.randint(256, (size, length, 3, 16, 16)).byte(),
        "vector": torch.randn(size, length, 3),
    }
    flags = {name: torch.zeros(size, length, dtype=torch.bool) for name in ("terminated", "truncated")}
    steps = {"action": torch.rand(size, length, 2), "reward": torch.randn(size, length), "mask": ~flags["truncated"]}
    batch = step_record(
        observation=observations, next_observation=observations, step_count=torch.ones(size, length), **steps, **flags
    )
    batch.batch_size = [size]
    return batch


def filtered(agent, batch):
    torch.manual_seed(1)
    return agent.filter(batch)


def reached(agent, loss):
    """The parts whose weights get a gradient."""
    named = {name: weight for name, weight in agent.named_parameters() if weight.requires_grad}
    grads = torch.autograd.grad(loss, list(named.values()), retain_graph=True, allow_unused=True)
    names = [name for name, grad in zip(named, grads, strict=True) if grad is not None and grad.any()]
    return {part for part in PARTS for name in names if part in name.split(".")}


def scripted(agent, **predictions):
    """Makes each head predict these values, by time. The features are then the times."""
    for name, values in predictions.items():
        head = agent.critic if name == "critic" else getattr(agent.model, name)
        head.forward = lambda times, values=values: SimpleNamespace(
            mean=torch.tensor(values, dtype=torch.float32)[times], loss=lambda target, *_: target
        )
    return agent


@pytest.mark.parametrize(
    ("continues", "returns", "weights"),
    [([1, 1, 1], [33.23156, 33.74435, 32.7], [1, 0.99, 0.9801]), ([1, 0, 1], [3.376, 2, 32.7], [1, 0.99, 0])],
)
def test_v1_s_returns_stop_at_a_termination(continues, returns, weights):
    agent = scripted(agent_of(DreamerV1), reward=[1, 2, 3], continuation=continues, critic=[5, 10, 20, 30])
    close(
        torch.stack(agent.imagined_returns(torch.arange(4), agent.imagined_reward(torch.arange(-1, 3), None))),
        [returns, weights],
    )


@pytest.mark.parametrize(
    ("last", "terminal", "returns"),
    [(False, False, [33.23156, 33.74435, 32.7]), (True, True, [3.376, 2, 0]), (True, False, [21.9979, 21.8, 0])],
)
def test_v3_s_replay_returns_tell_a_termination_from_a_time_limit(last, terminal, returns):
    """The critic's loss is scripted to be its target, and an episode's last row has none."""
    agent, weight = agent_of(DreamerV3, discount=0.99), torch.ones(3, requires_grad=True)
    agent.critic.forward = lambda _: SimpleNamespace(loss=lambda target, _: 3 * weight * target)
    is_terminal, is_last = (torch.tensor([False, False, flag, False]) for flag in (terminal, last))
    rows = Filtered(None, torch.arange(4), None, None, {}, torch.arange(4.0), is_terminal, is_last)
    loss = agent.replay_critic_loss(rows, torch.tensor([5.0, 10, 20, 30]), torch.zeros(4))
    close(torch.autograd.grad(loss, weight)[0], returns)


def test_v3_s_imagination():
    predictions = {"reward": [0, 1, 2, 3], "continuation": [0.9, 0.9, 0.5, 0.9], "critic": [5, 10, 20, 30]}
    agent, policy = scripted(agent_of(DreamerV3), **predictions), heads.BoundedNormal(torch.zeros(3, 2))
    policy.std = torch.ones(3, 1)
    agent.actor.forward, agent.slow_critic.forward = lambda _: policy, agent.critic.forward
    losses, returns, _ = agent.imagination_losses(torch.arange(4), torch.zeros(3, 1))
    close(returns, [15.77125, 16.75, 30])
    close(losses["critic"], (0.9 * 15.77125 + 0.81 * 16.75 + 0.405 * 30) / 3)
    # The advantages are 10.77125, 6.75 and 10, the log-probability is −0.91894, and the entropy 1.41894.
    close(losses["actor"], (8.90792 + 5.02395 + 3.72153) / 3)


def test_v3_s_return_scale():
    agent = agent_of(DreamerV3)
    for low, high, scale in ((0.5, 9.5, 9), (0.995, 18.905, 17.91)):
        close(agent.return_scale(torch.arange(1001.0)), scale)
        close(agent.return_range, [low, high])
    assert agent_of(DreamerV3).return_scale(torch.arange(10.0)) == 1


@pytest.mark.parametrize(("algorithm", "weight", "label"), [(DreamerV1, 0.5, 1), (DreamerV3, 1, 1 - 1 / 333)])
def test_prediction_losses(algorithm, weight, label):
    agent, batch = agent_of(algorithm), random_batch()
    batch["next", "terminated"][0, 1] = batch["next", "truncated"][1, 2] = True
    rows = agent.filter(batch)
    losses, decoded = agent.model_losses(rows), agent.model.decoder(rows.features.transpose(0, 1))
    vector = batch["next", "observation", "vector"]
    vector = vector if algorithm is DreamerV1 else vector.sign() * (1 + vector.abs()).log()
    errors = decoded["image"] - batch["next", "observation", "image"] / 255, decoded["vector"] - vector
    close(losses["reconstruction"], weight * sum(error.square().sum() for error in errors) / 15)
    goes_on, labels = agent.model.continuation(rows.features).mean, torch.full((5, 3), float(label))
    labels[1, 0] = 0
    close(losses["continuation"], -(labels * goes_on.log() + (1 - labels) * (1 - goes_on).log()).mean())


def test_the_kl_floor_is_on_v1_s_mean_and_on_each_step_of_v3():
    for algorithm, names, expected in ((DreamerV1, ["kl"], 3.5), (DreamerV3, ["dynamics", "representation"], 4)):
        agent = agent_of(algorithm)
        rows = agent.filter(random_batch())
        agent.model.rssm.latent = SimpleNamespace(kl=lambda *_: torch.tensor([0.0, 7.0]))
        assert {agent.model_losses(rows)[name].item() for name in names} == {expected}
    agent = agent_of(DreamerV1, free_nats=1e3)
    assert agent.model_losses(agent.filter(random_batch()))["kl"] == 1e3


def test_where_v3_s_gradients_go():
    agent = agent_of(DreamerV3, free_nats=0)
    rows = agent.filter(random_batch(length=1))
    losses = agent.model_losses(rows)
    assert reached(agent, losses["dynamics"]) == {"core", "to_prior"}
    assert reached(agent, losses["representation"]) == FILTER
    assert reached(agent, losses["reward"]) == FILTER | {"reward"}
    assert reached(agent, losses["continuation"]) == FILTER | {"continuation"}
    given = {}
    agent.total, agent.optimize = lambda losses, weights: given.update(losses, weights=weights), lambda *_: None
    slow, critic = agent.slow_critic.network.network[-1].weight.clone(), agent.critic.network[-1].weight
    agent.training_step(random_batch())
    assert reached(agent, given["actor"]) == {"actor"}
    assert reached(agent, given["critic"]) == {"critic"}
    assert reached(agent, given["replay_critic"]) == FILTER | {"critic"}
    assert {k: v for k, v in given["weights"].items() if v != 1} == {"representation": 0.1, "replay_critic": 0.3}
    close(agent.slow_critic.network.network[-1].weight, 0.98 * slow + 0.02 * critic.detach())


def test_where_v1_s_gradients_go():
    agent, given = agent_of(DreamerV1), {}
    agent.optimize = given.__setitem__
    agent.training_step(random_batch())
    assert list(given) == ["model", "actor", "critic"]
    assert reached(agent, given["model"]) == set(PARTS) - {"actor", "critic"}
    assert reached(agent, given["actor"]) == {"actor", "core", "to_prior", "reward", "continuation", "critic"}
    assert reached(agent, given["critic"]) == {"critic"}


@pytest.mark.parametrize("algorithm", [DreamerV1, DreamerV3])
def test_a_state_has_seen_the_action_that_led_to_it_and_nothing_of_an_earlier_episode(algorithm):
    agent, batch = agent_of(algorithm), random_batch(size=1)
    batch["mask"][0, 3] = False
    batch["context"] = agent.model.rssm.pack(agent.model.rssm.initial(1))
    before = filtered(agent, batch).states.h

    def changed_by(key, step):
        other = batch.clone()
        other[key][0, step] += 0.5
        return (filtered(agent, other).states.h != before).any(-1)[:, 0].nonzero()[:, 0].tolist()

    assert [changed_by("action", step) for step in (0, 1, 3, 4)] == [[0, 1, 2], [1, 2], [], [4]]
    assert changed_by(("context", "h"), 0) == [0, 1, 2]
    assert filtered(agent, batch).is_last[:, 0].tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("algorithm", [DreamerV1, DreamerV3])
def test_mixed_precision_keeps_distributions_and_losses_in_float32(algorithm):
    agent, given, inner = agent_of(algorithm), {}, []
    agent.optimize, agent.record = given.__setitem__, lambda **values: given.update(values)
    agent.actor.network[0].register_forward_hook(lambda _, __, output: inner.append(output.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        agent.training_step(random_batch())
        rows = agent.filter(random_batch())
        scalars = [head(rows.features).mean for head in (agent.critic, agent.actor, agent.model.reward)]
    assert set(inner) == {torch.bfloat16}
    assert {x.dtype for x in (*given.values(), *scalars, *rows.states, rows.prior, rows.posterior)} == {torch.float32}


class CategoricalParts(V1Parts):
    def latent(self):
        return CategoricalLatent(3, self.latents)


class GaussianParts(V3Parts):
    def latent(self):
        return GaussianLatent(self.latents)

    def critic(self):
        return self.head(heads.UnitGaussian, 2, 1)


@pytest.mark.parametrize(
    ("algorithm", "parts", "size"), [(DreamerV1, CategoricalParts, 12), (DreamerV3, GaussianParts, 4)]
)
def test_parts_swap_between_the_versions(algorithm, parts, size):
    data = DreamerDataModule("toy_envs:Point-v0", length=4, batch_size=2, num_envs=1)
    agent = type("Hybrid", (algorithm,), {"parts_class": parts})(data.spec, **SMALL)
    before = agent.model.rssm.to_posterior[-1].weight.clone()
    quiet_trainer(max_steps=3).fit(agent, data)
    assert agent.policy().initial_state(1)["z"].shape == (1, size)
    assert not torch.equal(before, agent.model.rssm.to_posterior[-1].weight)


def test_v1_s_exploration_noise_is_for_collection_alone_and_the_state_has_the_noisy_action():
    policy = agent_of(DreamerV1, exploration_std=0.3).policy()
    policy.actor.forward = lambda features: heads.TanhNormal(torch.tensor([0, 0, -30.0, -30]).expand(len(features), 4))
    observation = {"image": np.zeros((500, 3, 16, 16), np.uint8), "vector": np.zeros((500, 3), np.float32)}
    for explore, std in ((True, 0.3), (False, 0)):
        output, state = policy.act_batch(observation, np.ones(500, bool), policy.initial_state(500), explore=explore)
        assert output["action"].std() == pytest.approx(std, abs=0.02)
        assert np.array_equal(output["action"], state["action"])


def test_a_loaded_policy_remembers_until_it_is_reset():
    policy = voltrl.load_policy(train("run", "experiment=dreamer_v1", "trainer.max_steps=1") / "checkpoints/last.ckpt")

    def action_after(*observations):
        torch.manual_seed(0)
        policy.reset()
        return [policy.act(np.float32(observation), explore=True) for observation in observations][-1]

    assert action_after([1, 0, 0], [0, 1, 0]) != action_after([0, 0, 5], [0, 1, 0])
    assert action_after([1, 0, 0], [0, 1, 0]) == action_after([1, 0, 0], [0, 1, 0])


@pytest.mark.parametrize(
    ("algorithm", "recall"),
    [
        pytest.param(DreamerV1, True, id="V1-memory"),
        pytest.param(DreamerV1, False, id="V1-last action"),
        pytest.param(DreamerV3, True, id="V3-memory", marks=pytest.mark.slow),
        pytest.param(DreamerV3, False, id="V3-last action", marks=pytest.mark.slow),
    ],
)
def test_learns_what_needs_memory_or_the_exact_step(algorithm, recall):
    env = EnvConfig("toy_envs:Signs-v0", {"recall": recall, "discrete": algorithm is DreamerV3})
    schedule = {"train_ratio": 64, "warmup_steps": 600, "random_warmup": True}
    data = DreamerDataModule(env, length=4, batch_size=32, num_envs=8, **schedule)
    own = {
        DreamerV1: {"rssm_width": 32, "actor_lr": 1e-3, "critic_lr": 3e-3},
        # With a free nat, z could carry the sign, and the prior would not have to learn it.
        DreamerV3: {
            "size": "1m",
            "lr_warmup": 0,
            "entropy_weight": 0.1,
            "free_nats": 0.1,
            "representation_weight": 0.01,
        },
    }
    torch.manual_seed(0)
    agent = algorithm(data.spec, state_size=32, width=48, latents=4, horizon=2, lr=5e-3, **own[algorithm])
    quiet_trainer(max_steps=200 if algorithm is DreamerV3 else 120).fit(agent, data)
    steps = Collector(agent.policy(), make_envs(env, 100), explore=False).play(range(100))
    paid = np.stack([step.reward for _, step in steps])
    is_best = np.minimum(abs(paid - 3), abs(paid + 1)) < 0.5
    assert is_best.mean(1).min() > 0.9  # at each of the three steps
