"""Tuples, arrays of choices and text are observed, and actions of several parts are taken."""

from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from voltrl.core import EnvConfig
from voltrl.core.spaces import Discrete, MultiDiscrete, Text
from voltrl.envs import env_spec, make_envs
from voltrl.envs.actions import Actions
from voltrl.envs.spaces import observation_space
from voltrl.errors import UserError
from voltrl.system.tree import leaves

from user_envs import Scripted

ONE = torch.tensor([True])
DIALS = spaces.MultiDiscrete([[2, 3]], start=[[-1, 5]])
MIXED = spaces.Tuple([DIALS, spaces.Dict(lit=spaces.MultiBinary(2), order=spaces.Text(5))])


class Mission(spaces.Space):
    def sample(self):
        return "go"


def observed(space, value, **settings):
    with make_envs(replace(EnvConfig.of(partial(Scripted, space, value)), **settings)) as envs:
        return envs.spec, {path: rows[0].tolist() for path, rows in leaves(envs.reset(ONE, [0]))}


def test_nested_parts_arrive_in_our_units():
    spec, seen = observed(MIXED, ([[0, 7]], {"lit": [True, False], "order": "é!"}))
    assert seen == {"0": [[1, 2]], "1/lit": [1, 0], "1/order": [0xC3, 0xA9, 0x21] + [0] * 253}
    assert spec.parts["0"] == MultiDiscrete((1, 2), (2, 3), (-1, 5))
    assert spec.parts["1/lit"].features(torch.tensor([1, 0], dtype=torch.uint8)).tolist() == [1, 0]
    assert env_spec("Blackjack-v1").observation == {"0": Discrete(32), "1": Discrete(11), "2": Discrete(2)}


@pytest.mark.parametrize(
    ("space", "length"),
    [(spaces.Text(300), 300), (spaces.Text(100, charset="a€"), 300), (Mission(dtype=str), 256), (Mission(), 256)],
)
def test_a_text_has_room_for_its_longest_value(space, length):
    ours = observation_space(space, "Env")
    assert (type(ours), ours.length) == (Text, length)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (MIXED, ([[0, 7]],), "declares a tuple of 2 parts"),
        (MIXED, ([[0, 8]], {}), "8 in its observation/0 at step 0.*from 5 to 7"),
        (spaces.MultiBinary(2), [0, 2], "2 in its observation.*from 0 to 1"),
        (spaces.Text(5), 3, "returned 3 as its observation.*declares a string"),
        (spaces.Text(5), "ü" * 129, "258 bytes(.|\n)*larger max_length"),
        (spaces.Sequence(spaces.Discrete(2)), (), "Sequence space(.|\n)*TransformObservation"),
    ],
)
def test_a_part_that_does_not_fit_is_refused_by_name(space, value, message):
    with pytest.raises(UserError, match=message):
        observed(space, value)


def test_a_frame_stack_keeps_bounds_and_leaves_text_alone():
    spec, seen = observed(MIXED, ([[0, 7]], {"lit": [1, 0], "order": "a"}), frame_stack=2)
    assert seen == {"0": [0, 1, 0, 0, 1] * 2, "1/lit": [1, 0] * 2, "1/order": [97] + [0] * 255}
    assert spec.parts["1/lit"].limits == ((0,), (1,))


def test_resizing_keeps_bounds_and_the_other_parts():
    space = spaces.Tuple([spaces.Box(0, 7, (20, 20, 3), np.uint8), DIALS, spaces.Text(5)])
    spec, seen = observed(space, (np.full((20, 20, 3), 7), [[0, 7]], "a"), image_size=16)
    assert seen == {"0": np.full((16, 16, 3), 7).tolist(), "1": [[1, 2]], "2": [97] + [0] * 255}
    assert spec.parts["0"].limits == ((0,), (7,))


def test_a_row_becomes_an_action_that_the_space_contains():
    hand = spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2), spaces.Box(0, 0.1, (), np.float64)])
    space = spaces.Dict(wrist=DIALS, hand=hand, arm=spaces.Box(0, 10, (2,)))
    actions = Actions("Env", space)
    (sent,) = actions.each(np.float32([[0, -3, 1, 2, 0, 1, 1, 2]]))
    assert space.contains(sent)
    assert (sent["arm"].tolist(), sent["wrist"].tolist()) == ([5, 0], [[0, 7]])
    assert [part.tolist() for part in sent["hand"]] == [3, [0, 1], pytest.approx(0.1)]
    assert sent["hand"][1].dtype == np.int8
    assert gym.vector.utils.batch_space(space, 3).contains(actions.batch(np.zeros((3, 8), np.float32)))
    with pytest.raises(ValueError, match="The policy gave"):
        actions.each(np.float32([[0, 0, 0, 3, 0, 0, 0, 0]]))
    with pytest.raises(UserError, match="or a float Box"):
        Actions("Env", spaces.Tuple([spaces.Discrete(2), spaces.Text(3)]))
