"""An action mask reaches the policy in the observation, whatever its form and wherever the environment runs."""

from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from tensordict import TensorDict
from torchrl.envs import GymEnv, SerialEnv

from voltrl.core import Box, EnvConfig, Policy
from voltrl.core.policy import RandomPolicy
from voltrl.core.spaces import Mask
from voltrl.data.collector import Collector
from voltrl.envs import env_for_spec, env_spec, make_envs
from voltrl.envs.masks import Masks
from voltrl.errors import UserError
from voltrl.evaluation import evaluate
from voltrl.system.console import already_said

from support import differences
from user_envs import Doors, Everything, Scripted

FORMS = ("observation", "info", "method")
ONE = torch.tensor([True])
DIALS = spaces.MultiDiscrete([2, 3])
HAND = spaces.Dict(arm=spaces.Box(-1, 1), grip=spaces.Discrete(2), tool=spaces.Discrete(3))


@pytest.fixture(autouse=True)
def nothing_said():
    already_said.clear()


class FirstDoor(Policy):
    def forward(self, step, state, *, explore):
        return TensorDict(action=torch.zeros(len(step), dtype=torch.long), batch_size=step.shape), state


def doors(form="info", is_strict=True, **settings):
    return EnvConfig("user_envs:Doors-v0", {"form": form, "is_strict": is_strict}, **settings)


def collector_of(envs, policy=RandomPolicy):
    return Collector(policy(envs.spec), envs, explore=True, seed_of=lambda index, episode: int(10 * episode + index))


def steps_of(collector, count=14):
    torch.manual_seed(0)
    return [collector.step().as_arrays() for _ in range(count)]


def flags_of(space, given, is_over=False):
    masks = Masks(EnvConfig("Env"), None, space, has_method=True)
    return masks.checked(*masks.parse(given, len(given)), [7] * len(given), [is_over] * len(given)).tolist()


def assert_shows_the_open_doors(envs):
    """The doors themselves fail if a closed one is chosen."""
    assert envs.spec.observation == {"action_mask": Mask(4), "observation": Box((1,))}
    first = envs.reset(torch.ones(len(envs), dtype=torch.bool), range(len(envs)))
    envs.step(first["action_mask"].int().argmax(1), torch.arange(len(envs)) == 0)  # a batch moves the others too
    steps = steps_of(collector_of(envs))
    for step in (each.rows(each.valid.nonzero()[0]) for each in steps):
        before, after = step.observation, step.next_observation
        assert np.array_equal(before["action_mask"], np.arange(4) != before["observation"])
        assert np.array_equal(after["action_mask"], (np.arange(4) != after["observation"]) | step.terminated[:, None])
    assert sum(step.terminated.sum() for step in steps) == 2 * len(envs)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_each_form_of_mask_ends_in_the_observation(form, mode):
    def batch():
        return VectorWrapper(SyncVectorEnv([partial(Doors, form)] * 3, autoreset_mode=mode))

    with make_envs(doors(form) if mode is None else batch, 3) as envs:
        assert_shows_the_open_doors(envs)


def test_torchrl_and_envpool_give_their_masks():
    with make_envs(lambda: SerialEnv(2, lambda: GymEnv("user_envs:Doors-v0", form="observation"))) as envs:
        first = envs.reset(torch.tensor([True, True]), [0, 1])
        assert first["action_mask"].equal(torch.arange(4) != first["observation"])
    for name in ("TSP-v1", "Play2048-v1"):
        with make_envs(f"envpool/{name}", 2) as envs:
            masks = np.array([step.observation["action_mask"] for step in steps_of(collector_of(envs), 20)])
            assert 0 < masks.mean() < 1
            assert name != "TSP-v1" or masks[:, 0].sum(1).tolist() == list(range(20, 0, -1))  # the cities left


def test_taxi_s_mask_is_gymnasium_s():
    name = next(name for name in gym.registry if name.startswith("Taxi"))
    with make_envs(EnvConfig(name, action_masks=True)) as envs:
        state, info = gym.make(name).reset(seed=3)
        first = envs.reset(torch.ones(1, dtype=torch.bool), [3])
    assert (first["observation"], first["action_mask"].tolist()) == (state, [info["action_mask"].tolist()])


@pytest.mark.parametrize(
    ("space", "mask", "flags"),
    [
        (DIALS, [0, 1, 1, 0, 1], [0, 1, 1, 0, 1]),
        (DIALS, (np.int8([0, 1]), np.int8([1, 0, 1])), [0, 1, 1, 0, 1]),
        (spaces.MultiBinary(2), np.array([[True, False], [True, True]]), [1, 0, 1, 1]),
        (spaces.Discrete(4), torch.eye(2), [1, 0, 0, 1]),
        (HAND, {"tool": [0, 0, 1], "grip": None}, [1, 1, 0, 0, 1]),
        (HAND, np.float32([1, 0, 0, 0, 1]), [1, 0, 0, 0, 1]),
        (spaces.Tuple([spaces.Box(-1, 1), DIALS]), (None, ([0, 1], [1, 0, 1])), [0, 1, 1, 0, 1]),
    ],
)
def test_a_mask_may_be_flat_or_nested(space, mask, flags):
    assert flags_of(space, [mask]) == [flags]


def test_a_loaded_policy_takes_a_nested_mask_too():
    mask = {"tool": ([0, 1], np.int8([1, 0])), "arm": None, "grip": (1, 0)}
    assert Mask(6).encode(mask).tolist() == [1, 0, 0, 1, 1, 0]


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (DIALS, np.ones(4), r"has 5 flags, and this has shape \(4,\)"),
        (DIALS, ([1, 1, 1], [1, 1]), r"has 2 flags, and this has shape \(3,\)"),
        (DIALS, "all", "gave 'all' as its action mask"),
        (DIALS, [1, 1, 0, 0, 0], "no option of choice 1 at step 7"),
        (DIALS, None, "no action mask at step 7"),
        (spaces.Discrete(2), np.array([0, -np.inf]), "has 1 or True for an allowed option"),
        (HAND, {"grip": [1, 1]}, r"has the keys \['grip', 'tool'\]"),
        (spaces.Dict(tool=spaces.Discrete(3), grip=spaces.Discrete(2)), np.ones(5), "a mask for each key"),
    ],
)
def test_a_mask_that_cannot_be_used_says_why(space, mask, message):
    with pytest.raises(UserError, match=message):
        flags_of(space, [mask])


def test_at_the_end_a_choice_without_options_has_them_all():
    assert flags_of(DIALS, [[0, 1, 0, 0, 0], None], is_over=True) == [[0, 1, 1, 1, 1], [1] * 5]


def test_looking_for_a_mask_does_not_reset_the_copies_that_play():
    """A door pays the number of its resets."""
    own = Doors()
    for env in (own, doors(max_episode_steps=14)):
        with make_envs(env, 2) as envs:
            assert envs.spec.has_mask
            assert steps_of(collector_of(envs), 1)[0].reward.tolist() == [1, 1]
    assert own.resets == 0


@pytest.mark.parametrize("form", FORMS)
def test_masks_can_be_ignored_and_are_for_a_policy_without_them(form, capsys):
    config = doors(form, is_strict=False)
    plain = env_spec(replace(config, action_masks=False))
    assert plain.observation == (
        {"action_mask": Box((4,), "uint8"), "observation": Box((1,))} if form == "observation" else Box((1,))
    )
    assert env_for_spec(config, plain).action_masks is False
    assert env_for_spec(config, env_spec(config)) == config
    assert env_for_spec("CartPole-v1", env_spec("CartPole-v1")).action_masks is None
    with make_envs(config, 2) as envs:
        assert [episode.length for episode in evaluate(FirstDoor(plain), envs, 2)] == [6, 6]
        assert "forbids" not in capsys.readouterr().out
        evaluate(FirstDoor(envs.spec), envs, 2)
        assert capsys.readouterr().out.count("forbids") == 1


def test_a_mask_that_is_required_or_unused_is_reported(capsys):
    for name, cause in (("CartPole-v1", "gives no action mask"), ("Pendulum-v1", "has no discrete action")):
        with pytest.raises(UserError, match=f"action_masks=true, but {name} {cause}"):
            env_spec(EnvConfig(name, action_masks=True))
    late = (0.0, False, False, {"action_mask": [1, 0]})
    discrete, continuous = (
        partial(Scripted, spaces.Discrete(2), 0, actions, late) for actions in (spaces.Discrete(2), spaces.Box(-1, 1))
    )
    with make_envs(discrete) as envs, pytest.raises(UserError, match="did not after its first reset"):
        steps_of(collector_of(envs), 2)
    with make_envs(continuous) as envs:
        steps_of(collector_of(envs), 2)
    assert capsys.readouterr().out.count("no discrete") == 1


@pytest.mark.parametrize("form", FORMS)
def test_a_mask_is_not_stacked_and_stays_beside_pixels(form):
    for settings, shapes in (
        ({"frame_stack": 3}, {"observation": (3,)}),
        ({"obs": "pixels", "image_size": 16, "frame_stack": 2}, {"observation": (6, 16, 16)}),
        ({"obs": "both"}, {"pixels": (3, 64, 64), "state/observation" if form == "observation" else "state": (1,)}),
    ):
        with make_envs(doors(form, **settings)) as envs:
            assert {path: space.shape for path, space in envs.spec.parts.items()} == {"action_mask": (4,), **shapes}
            seen = steps_of(collector_of(envs), 3)[-1].observation
        newest = seen.get("pixels", seen.get("observation")).ravel()[-1]
        assert seen["action_mask"][0].tolist() == (np.arange(4) != newest).tolist()


@pytest.mark.parametrize("form", FORMS)
def test_a_repeat_stops_before_its_action_is_forbidden(form):
    with make_envs(doors(form, action_repeat=3)) as envs:
        closed = int(envs.reset(ONE, [0])["observation"])
        outcome = envs.step(torch.tensor([(closed + 2) % 4]))
    assert (outcome.reward.item(), outcome.skipped_repeats.item()) == (2, 1)


def test_all_kinds_of_parts_resume_and_have_the_same_bits_in_workers(capsys):
    config = EnvConfig("user_envs:Everything-v0")
    with make_envs(config, 3) as envs, make_envs(replace(config, workers=1), 3) as elsewhere:
        first, second = collector_of(envs), collector_of(elsewhere)
        steps_of(first, 7)
        assert second.load_state_dict(first.state_dict())
        for ours, theirs in zip(steps_of(first, 5), steps_of(second, 5), strict=True):
            assert not differences(*({"seen": each.next_observation, "paid": each.reward} for each in (ours, theirs)))
    with make_envs(doors(is_strict=False, workers=1)) as envs:
        steps_of(collector_of(envs, FirstDoor), 6)
    assert capsys.readouterr().out.count("forbids") == 1


@pytest.mark.parametrize("mode", [AutoresetMode.DISABLED, AutoresetMode.SAME_STEP])
def test_all_kinds_of_parts_resume_in_a_vector_environment(mode):
    def batch():
        return VectorWrapper(SyncVectorEnv([Everything] * 2, autoreset_mode=mode))

    with make_envs(batch, 2) as envs, make_envs(batch, 2) as again:
        first, second = collector_of(envs), collector_of(again)
        orders = envs.spec.parts["order"].decode(steps_of(first, 7)[4].next_observation["order"])
        assert set("".join(orders)) <= set("abü")
        assert second.load_state_dict(first.state_dict())
        assert steps_of(first, 5)[-1].reward.tolist() == steps_of(second, 5)[-1].reward.tolist()
