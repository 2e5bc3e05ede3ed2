"""An actor and a critic that read different parts of the observation."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import voltrl
from voltrl.algorithms.dcpg import DCPG
from voltrl.algorithms.gac import GAC
from voltrl.algorithms.gac.reward_file import save_reward
from voltrl.algorithms.ppo import PPO
from voltrl.algorithms.sac import SAC
from voltrl.core import Box, Spec
from voltrl.errors import UserError
from voltrl.export import export_policy

SPEC = Spec({"critic": Box((4,)), "policy": Box((3,))}, Box.unit(2))
MODELS = {
    "sac": lambda spec, **keys: SAC(spec, width=8, **keys),
    "xqc": lambda spec, **keys: SAC(spec, width=8, critic="xqc", **keys),
    "gac": lambda spec, **keys: GAC(spec, width=8, reward_width=4, **keys),
    "ppo": lambda spec, **keys: PPO(spec, width=8, greedy=True, normalize_observations=True, **keys),
    "recurrent": lambda spec, **keys: PPO(spec, width=8, greedy=True, recurrent=True, memory_size=4, **keys),
    "dcpg": lambda spec, **keys: DCPG(spec, width=8, greedy=True, **keys),
}


def observations(seed, count=5):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(count, *space.shape, generator=generator) for name, space in SPEC.parts.items()}


def first_action(policy, observation, **options):
    policy.reset()
    return policy.act({name: part.numpy() for name, part in observation.items()}, **options)


def saved(model, change=lambda header: None):
    checkpoint = {"state_dict": model.state_dict()}
    model.on_save_checkpoint(checkpoint)
    change(checkpoint["voltrl"])
    torch.save(checkpoint, "model.ckpt")
    return "model.ckpt"


def value(model, observation):
    if isinstance(model, SAC):
        return model.critic(model.encoder(observation), torch.zeros(5, 2))
    return model.value(observation)


@pytest.mark.parametrize("name", MODELS)
def test_only_the_critic_reads_a_privileged_group(name):
    model, seen = MODELS[name](SPEC), observations(0)
    other = seen | {"critic": observations(1)["critic"]}
    policy = voltrl.load_policy(saved(model))
    expected = model.policy().act_batch(other, np.ones(5, bool), policy.initial_state(5), explore=False)[0]["action"]
    np.testing.assert_allclose(first_action(policy, {"policy": seen["policy"]}), expected, atol=1e-6)
    assert first_action(policy, {"policy": seen["policy"]}, explore=True).shape == (5, 2)
    assert not np.allclose(first_action(policy, observations(1)), expected, atol=1e-6)
    assert not torch.allclose(value(model, seen), value(model, other))


@pytest.mark.parametrize("name", ["xqc", "recurrent"])
def test_an_exported_policy_takes_only_the_actor_s_parts(name):
    policy, seen = MODELS[name](SPEC).policy(), observations(0)
    inputs = export_policy(policy, "policy.pt2")["inputs"]
    assert [key for key in inputs if key.startswith("observation")] == ["observation_policy"]
    state = [torch.ones(5, dtype=torch.bool), torch.zeros(5, 8)] if name == "recurrent" else []
    action = torch.export.load("policy.pt2").module()(seen["policy"], *state)[0]
    np.testing.assert_allclose(action, first_action(policy, seen), atol=1e-6)


@pytest.mark.parametrize("name", ["sac", "ppo"])
def test_a_stored_spec_without_privileged_keys_lets_the_actor_read_everything(name):
    """Such are the checkpoints of earlier releases."""

    def as_before(header):
        del header["spec"]["privileged_keys"], header["arguments"]["actor_keys"]

    before, seen = MODELS[name](SPEC, actor_keys=["critic", "policy"]), observations(0)
    path, continued = saved(before, as_before), MODELS[name](SPEC)
    voltrl.loading.load_weights(continued, path)
    expected = first_action(before.policy(), seen)
    assert np.array_equal(first_action(voltrl.load_policy(path), seen), expected)
    assert np.array_equal(first_action(voltrl.load_policy(saved(continued)), seen), expected)


def test_keys_name_groups_or_parts_and_the_run_says_who_reads_each():
    parts = {"arm": {"force": Box((1,)), "joints": Box((2,))}, "armour": Box((4,)), "goal": Box((8,))}
    model = SAC(Spec(parts, Box.unit(1)), width=8, actor_keys=["arm/joints"], critic_keys=["arm", "goal"])
    assert (model.actor_encoder.size, model.encoder.size) == (2, 11)
    assert {name: line.rpartition(", ")[2] for name, line in model.describe_observation().items()} == {
        "arm/force": "for the critic",
        "arm/joints": "for the actor and the critic",
        "armour": "no network reads it",
        "goal": "for the critic",
    }


@pytest.mark.parametrize(
    ("keys", "reads"), [(["privileged_state", "state"], ["state"]), (["critic"], ["critic"]), (["a", "b"], ["a", "b"])]
)
def test_the_default_hides_a_privileged_group_if_the_actor_has_another(keys, reads):
    model = PPO(Spec(dict.fromkeys(keys, Box((2,))), Box.unit(1)), width=8)
    assert list(model.policy().reads.parts) == reads


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"actor_keys": ["polcy"]}, "model.actor_keys names polcy.*policy"),
        ({"critic_keys": []}, "model.critic_keys must name a part"),
        ({"shared_encoder": True}, "cannot share an encoder"),
    ],
)
def test_keys_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        PPO(SPEC, **settings)


def test_each_of_ppo_s_networks_standardises_its_own_parts():
    model = MODELS["ppo"](SPEC, critic_keys=["critic"])
    seen = {"policy": torch.full((6, 50, 3), 2.0), "critic": torch.full((6, 50, 4), -7.0)}
    zeros, flags = torch.zeros(6, 50), torch.zeros(6, 50, dtype=torch.bool)
    rollout = dict.fromkeys(["reward", "reward_sum", "value", "next_value"], zeros)
    model.prepare(rollout | {"terminated": flags, "truncated": flags}, seen)
    model.start_rollout()
    assert model.network.inputs.moments.mean.tolist() == pytest.approx([2] * 3, abs=1e-4)
    assert model.network.critic_inputs.moments.mean.tolist() == pytest.approx([-7] * 4, abs=1e-4)


def test_sac_s_actor_trains_the_encoder_of_a_camera_that_only_it_reads():
    spec = Spec({"camera": Box((3, 32, 32), "uint8"), "critic": Box((4,))}, Box.unit(1))
    model = SAC(spec, width=8, critic_keys=["critic"])
    seen = {"camera": torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8), "critic": torch.randn(4, 4)}
    model.actor_loss(TensorDict({"observation": seen}, [4]))[0].backward()
    convolutions = [weight for weight in model.optimizations()["actor"].parameters if weight.ndim == 4]
    assert convolutions
    assert all(weight.grad.any() for weight in convolutions)


def test_gac_s_reward_reads_the_critics_parts(tmp_path):
    model, seen, action = MODELS["gac"](SPEC, critic_keys=["critic"]), observations(0), torch.zeros(5, 2)
    features = model.start_features(seen)
    starts = TensorDict(learner_state=features, expert_state=features, expert_action=action, batch_size=[5])
    assert model.reward_loss(starts).isfinite()
    save_reward(model.reward, tmp_path / "reward.pt", 0, None)
    for path in (tmp_path / "reward.pt", saved(model)):
        rewards = voltrl.load_reward(path).of({"critic": seen["critic"].numpy()}, action.numpy())
        np.testing.assert_allclose(rewards, model.reward(seen["critic"], action).detach()[:, 0], atol=1e-6)
