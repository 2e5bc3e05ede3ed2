"""What an environment returns is converted to its declared space, or refused by name."""

from collections import OrderedDict
from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from voltrl.cli.main import main
from voltrl.core import EnvConfig
from voltrl.envs import make_envs
from voltrl.envs.checks import Checks
from voltrl.errors import UserError

from support import differences, tiny
from user_envs import Scripted

BOTH = torch.tensor([True, True])
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, max_side=3)
FORMS = {
    "array": lambda array: array,
    "list": np.ndarray.tolist,
    "tuple": lambda array: tuple(array.tolist()) if array.ndim else array[()],
    "objects": lambda array: array.astype(object),
    "leading axis": lambda array: array[None],
    "trailing axis": lambda array: array[..., None],
    "squeezed": np.squeeze,
    "in a list": lambda array: [array],
    "fortran order": np.asfortranarray,
    "tensor": lambda array: torch.tensor(array),
    "tensor with a gradient": lambda array: torch.tensor(array).double().requires_grad_(),
    "bfloat16": lambda array: torch.tensor(array).bfloat16(),
}
NUMBER_TYPES = st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int16, np.int32, np.int64])


def scripted(*arguments, **options):
    return make_envs(partial(Scripted, *arguments, **options), 2)


def first_step(*arguments, **options):
    with scripted(*arguments, **options) as envs:
        envs.reset(BOTH, [0, 1])
        return envs.step(envs.spec.random_actions(2))


@st.composite
def in_some_form(draw, values):
    """The values are small whole numbers, which every number type holds exactly."""
    return FORMS[draw(st.sampled_from(sorted(FORMS)))](np.array(values, draw(NUMBER_TYPES)))


@st.composite
def cases(draw, depth=2):
    """A space, an observation as someone might return it, and that observation in our units."""
    kind = draw(st.sampled_from(["box", "discrete", "dict"][: 3 if depth else 2]))
    if kind == "dict":
        parts = draw(st.dictionaries(st.sampled_from("abc"), cases(depth - 1), min_size=1))
        space, returned, ours = ({key: part[n] for key, part in parts.items()} for n in range(3))
        return spaces.Dict(space), draw(st.sampled_from([dict, OrderedDict]))(returned), ours
    if kind == "discrete":
        start, choice = draw(st.integers(0, 5)), draw(st.integers(0, 6))
        return spaces.Discrete(7, start=start), draw(in_some_form(start + choice)), np.int64(choice)
    values, dtype = draw(arrays.arrays(np.uint8, SHAPES, elements=st.integers(0, 100))), draw(NUMBER_TYPES)
    ours = values.astype(np.uint8 if dtype == np.uint8 else np.float32)
    return spaces.Box(0, 100, values.shape, dtype), draw(in_some_form(values)), ours


def flags(value):
    return st.sampled_from([value, np.bool_(value), np.array([value]), torch.tensor(value)]) | in_some_form(value)


def twice(ours):
    return {key: twice(part) for key, part in ours.items()} if isinstance(ours, dict) else np.array([ours, ours])


def with_types(tree):
    if isinstance(tree, dict):
        return {key: with_types(part) for key, part in tree.items()}
    return {"values": np.asarray(tree), "type": np.asarray(tree).dtype}


@settings(max_examples=300)
@given(cases(), st.integers(0, 100), st.booleans(), st.booleans(), st.data())
def test_every_usual_form_gives_the_same_tensors(case, reward, terminated, truncated, data):
    space, returned, ours = case
    results = data.draw(
        st.tuples(in_some_form(reward), flags(terminated), flags(truncated), st.sampled_from([{}, None]))
    )
    outcome = first_step(space, returned, results=results)
    expected = (ours, np.float64(reward), terminated, truncated)
    for got, wanted in zip(outcome, expected, strict=False):
        assert differences(with_types(got), with_types(twice(wanted))) == []


@given(SHAPES, SHAPES)
def test_any_other_shape_is_refused_with_both_shapes(declared, returned):
    envs = scripted(spaces.Box(0, 1, declared), np.zeros(returned))
    if np.zeros(declared).squeeze().shape == np.zeros(returned).squeeze().shape:
        assert envs.reset(BOTH, [0, 1]).shape == (2, *declared)
        return
    with pytest.raises(UserError, match="Scripted") as refusal:
        envs.reset(BOTH, [0, 1])
    assert str(list(returned)) in str(refusal.value)
    assert (str(list(declared)) if declared else "one number") in str(refusal.value)


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Discrete(3), 3, "returned 3 in its observation at step 0.*from 0 to 2"),
        (spaces.Discrete(3, start=1), 0, "returned 0 .*from 1 to 3"),
        (spaces.Discrete(3), 1.5, "returned 1.5"),
        (spaces.Discrete(3), np.nan, "non-finite"),
        (spaces.Box(0, 255, (2,), np.uint8), [0, 256], "returned 256 .*from 0 to 255"),
        (spaces.Box(0, 255, (2,), np.uint8), [-1, 0], "returned -1"),
        (spaces.Box(0, 255, (2,), np.uint8), [0.25, 1], "returned 0.25"),
        (spaces.Box(np.uint8([0, 0]), np.uint8([9, 1]), dtype=np.uint8), np.uint8([5, 5]), "returned 5 .*from 0 to 1"),
        (spaces.Box(0, 1, (2,)), None, "returned None"),
        (spaces.Box(0, 1, (2,)), [1, None], r"returned \[1, None\]"),
        (spaces.Box(0, 1, (2,)), ["1", "2"], r"returned \['1', '2'\]"),
        (spaces.Box(0, 1, (2,)), [1j, 0], r"returned \[1j, 0\]"),
        (spaces.Box(0, 1, (2,)), [[1, 2], 3], "numbers of shape"),
        (spaces.Box(0, 1, (2,)), {"x": 1}, "returned {'x': 1}"),
        (spaces.Dict(x=spaces.Discrete(2)), {"y": 1}, r"the keys \['y'\].*the keys \['x'\]"),
        (spaces.Dict(x=spaces.Discrete(2)), 1, "declares a dict"),
        (spaces.Dict(x=spaces.Discrete(2)), {"x": 2}, "its observation/x"),
    ],
)
@pytest.mark.parametrize("wrapped", [{}, {"frame_stack": 2}])
def test_a_wrong_observation_is_refused(space, observation, message, wrapped):
    envs = make_envs(replace(EnvConfig.of(partial(Scripted, space, observation)), **wrapped), 2)
    with pytest.raises(UserError, match=f"Scripted.*{message}"):
        envs.reset(BOTH, [0, 1])


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ((None, False, False, {}), "None as its reward"),
        (("1", False, False, {}), "'1' as its reward"),
        (([1, 2], False, False, {}), r"shape \[2\] as its reward, where it must be one number"),
        ((0, "False", False, {}), "'False' as terminated"),
        ((0, False, None, {}), "None as truncated"),
        ((0, 0.5, False, {}), "0.5 as terminated"),
        ((0, np.nan, False, {}), "nan as terminated"),
        ((0, [True, False], False, {}), "must be True or False"),
    ],
)
def test_a_wrong_reward_or_flag_is_refused(results, message):
    with pytest.raises(UserError, match=f"Scripted.*{message}"):
        first_step(spaces.Discrete(1), 0, results=results)


@given(
    st.sampled_from([np.float16, np.float32, np.float64]),
    arrays.array_shapes(min_dims=0, max_dims=2, max_side=2),
    st.lists(st.floats(-1e4, 1e4), min_size=2, max_size=2),
    st.sampled_from([-1.0, 1.0]) | st.floats(-3, 3),
)
@pytest.mark.filterwarnings("error:.*Casting input")
def test_every_continuous_action_is_in_the_space(dtype, shape, bounds, action):
    low, high = (np.full(shape, bound, dtype) for bound in sorted(bounds))
    with scripted(spaces.Discrete(1), 0, spaces.Box(low, high, dtype=dtype)) as envs:
        envs.reset(BOTH, [0, 1])
        assert len(envs.step(torch.full((2, low.size), action)).reward) == 2  # the environment checks the action


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_every_discrete_action_is_in_the_space(dtype):
    with scripted(spaces.Discrete(1), 0, spaces.Discrete(2, start=-1, dtype=dtype)) as envs:
        envs.reset(BOTH, [0, 1])
        envs.step(torch.tensor([0, 1]))
        with pytest.raises(ValueError, match="choice of one of 2"):
            envs.step(torch.tensor([0, 2]))
        with pytest.raises(ValueError, match="3 actions for 2 copies"):
            envs.step(torch.tensor([0, 1, 1]))


def test_a_policy_s_own_actions_stay_within_float64_bounds():
    space = spaces.Box(-0.1, 0.1, (1,), np.float64)
    box, ends = Checks("Env", space, space).spec.action, np.float32([[-1], [1]])
    for decoded in (box.decode(ends), box.decode(torch.tensor(ends)).numpy()):
        assert all(map(space.contains, decoded))
        assert decoded[:, 0] == pytest.approx([-0.1, 0.1])


class Wider(Scripted):
    def __init__(self):
        super().__init__(spaces.Box(0, 1, (2,)), np.zeros(2), spaces.Box(-1, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        return np.zeros(5), {}


class Seedless(Wider):
    def reset(self):
        return np.zeros(2), {}


class Bare(Wider):
    def reset(self, *, seed=None, options=None):
        return np.zeros(2)


class FourValues(Wider):
    reset = Scripted.reset

    def step(self, action):
        return np.zeros(2), 0.0, False, {}


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Wider, "shape [5] as its observation, where its observation_space declares numbers of shape [2]"),
        (Seedless, "has reset().\nreset(self, *, seed=None, options=None) must return (observation, info)"),
        (Bare, "from reset().\nreset(self"),
        (FourValues, "returned 4 values from step()"),
    ],
)
@pytest.mark.parametrize("command", [tiny("experiment=sac"), ["collect", "policy=random", "steps=9", "out=a.hdf5"]])
def test_the_commands_name_the_environment_and_exit_with_status_2(kind, message, command, capsys, monkeypatch):
    monkeypatch.setitem(gym.registry, "Mine-v0", gym.envs.registration.EnvSpec("Mine-v0", kind, max_episode_steps=5))
    with pytest.raises(SystemExit, match="2"):
        main([*command, "env.id=Mine-v0"])
    error = capsys.readouterr().err
    assert error.startswith("Error: Mine-v0 ")
    assert message in error
    assert not Path("a.hdf5").exists()


def test_a_user_s_wrapper_may_translate_the_old_api_and_reach_into_its_environment():
    class Translated(gym.Wrapper):
        def step(self, action):
            observation, _, done, info = self.env.step(action)
            return observation, len(self.env.results), done, False, info

    with make_envs(lambda: gym.wrappers.TimeLimit(Translated(FourValues()), 1), 2) as envs:
        envs.reset(BOTH, [0, 1])
        outcome = envs.step(torch.zeros(2, 1))
    assert (outcome.reward.tolist(), outcome.truncated.tolist()) == ([4, 4], [True, True])
