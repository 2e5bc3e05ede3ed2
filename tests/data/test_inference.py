"""The spaces of data that has no environment."""

from types import SimpleNamespace

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from voltrl.core import Box, Discrete, EnvConfig, Spec
from voltrl.core.composite import Composite
from voltrl.core.policy import RandomPolicy
from voltrl.core.spaces import MultiDiscrete
from voltrl.data import OfflineDataModule
from voltrl.data.rescaled import in_bounds_of
from voltrl.errors import UserError
from voltrl.nn import Standardizer

from support import described, read, write_hdf5

pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:env_spec is None")


def log(actions=(0.5, 0, 0, 0), observations=(1.0, 2, 3, 4)):
    rows = np.arange(4)
    flags = {"terminals": rows == 0, "timeouts": rows == 3}
    return {"obs": np.array(observations), "actions": np.array(actions), "rewards": rows, **flags}


def amounts(low, high):
    return Box((len(low),), low=low, high=high)


def declare(observed, observations, acted, actions):
    flags = {"terminations": [False, True], "truncations": [False, False]}
    episode = EpisodeBuffer(observations=observations, actions=actions, rewards=[1.0, 1.0], **flags)
    minari.create_dataset_from_buffers("own-v0", [episode], observation_space=observed, action_space=acted)
    return "own-v0"


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))


@pytest.mark.parametrize(
    ("actions", "guess", "other", "settled"),
    [
        ([0.0, 1, 2, 1], Discrete(3), "continuous", amounts((0,), (2,))),
        ([0, 17, 0, 0], Discrete(18), "continuous", amounts((0,), (17,))),
        ([100, 250, 1000, 100], amounts((100,), (1000,)), "discrete", Discrete(1001)),
        ([-1.0, 0, 1, 1], amounts((-1,), (1,)), "discrete", Discrete(3, -1)),
        ([[0, -1], [2, 0]] * 2, amounts((0, -1), (2, 0)), "discrete", Composite(MultiDiscrete((2,), (3, 2), (0, -1)))),
    ],
)
def test_whole_numbers_are_guessed_aloud_and_a_setting_decides(actions, guess, other, settled):
    data = OfflineDataModule(log(actions), None)
    assert data.spec.action == guess
    assert f"data.actions={other} reads" in data.episodes.notes[0]
    data = OfflineDataModule(log(actions), None, actions=other)
    assert data.spec.action == settled
    assert "whole numbers" not in "".join(data.episodes.notes)


def test_describe_prints_the_guess(capsys):
    np.savez("log.npz", **log([0.0, 1, 2, 1]))
    assert "read as one of 3 choices" in described(capsys, "log.npz")["assumed"][0]
    assert described(capsys, "log.npz", "actions=discrete")["assumed"] == []
    facts = described(capsys, "log.npz", "data.actions=continuous")
    assert (facts["action_bounds"], "[[0],[2]]" in facts["assumed"][0]) == ([[0], [2]], True)
    facts = described(capsys, "log.npz", "data.action_bounds=[-4,[5]]")
    assert (facts["action_bounds"], facts["assumed"]) == ([[-4], [5]], [])


METRES_AND_TICKS = [[-(2**-8), 2000.5, 7, -0.95], [0, 2050.5, 7, 0], [2**-8, 2100.5, 7, 1], [0, 2025.5, 7, 0]]


def test_each_action_value_is_scaled_by_its_own_range():
    data = OfflineDataModule(log(METRES_AND_TICKS), None)
    encoded = data.spec.action.encode(data.episodes.actions)
    np.testing.assert_allclose(encoded, [[-1, -1, 0, -0.95], [0, 0, 0, 0], [1, 1, 0, 1], [0, -0.5, 0, 0]])
    np.testing.assert_allclose(data.spec.action.decode(encoded), METRES_AND_TICKS)


def test_known_bounds_replace_the_data_s_range():
    assert OfflineDataModule(log(), None, action_units="normalized").spec.action == amounts((-1,), (1,))
    data = OfflineDataModule(log(METRES_AND_TICKS), None, action_bounds=[-1, [1, 4096, 8, 1]])
    assert data.spec.action == amounts((-1,) * 4, (1, 4096, 8, 1))
    padded = log([[0.5, 2.5], [0.25, 3], [0.5, 0], [0.25, 0]]) | {"tasks": np.array([0, 0, 1, 1])}
    assert OfflineDataModule(padded, None).spec.action == amounts((-0.5, -3), (0.5, 3))


@pytest.mark.parametrize(
    ("bounds", "env", "message"),
    [
        ([1, 0], None, "LOW below"),
        ([0], None, "LOW below"),
        ([0, [1, 2]], None, "each of the 1"),
        ([0, 1], "Pendulum-v1", "contradicts"),
    ],
)
def test_bounds_that_cannot_hold_are_refused(bounds, env, message):
    with pytest.raises(UserError, match=message):
        OfflineDataModule(log(), env, action_bounds=bounds).prepare_data()


def test_a_run_keeps_the_bounds_that_it_began_with():
    data, earlier = OfflineDataModule(log(), None), Spec(Box(()), amounts((-1,), (1,)))
    checksum = data.state_dict()
    data.trainer = SimpleNamespace(lightning_module=SimpleNamespace(spec=earlier))
    data.setup("fit")
    data.load_state_dict(checksum)
    assert data.episodes.to_rows(data.spec)["action"].max() == 0.5


def test_a_policy_gives_the_same_actions_within_a_simulator_s_bounds():
    policy = RandomPolicy(Spec(Box((1,)), amounts((0.25,), (0.5,))))
    rescaled = in_bounds_of(Spec(Box((1,)), amounts((-2,), (2,))), policy)
    actions = []
    for each in (policy, rescaled):
        torch.manual_seed(0)
        actions.append(each.act(np.zeros((5, 1), np.float32)))
    assert rescaled.spec.action == amounts((-2,), (2,))
    np.testing.assert_allclose(*actions, atol=1e-6)


@pytest.mark.parametrize("deviation", [0, 1e-6, 1e-4, 1e-3, 1e-2])
def test_a_nearly_constant_input_is_not_magnified(deviation):
    scale = Standardizer(2)
    scale.fit([torch.tensor([[0.25 - deviation, -3], [0.25 + deviation, 3]])])
    shifted, ordinary = scale(torch.tensor([0.3, 3])).tolist()
    assert (shifted < (0.051 if deviation <= 1e-4 else 2.51), ordinary) == (True, pytest.approx(1, abs=1e-4))


@pytest.mark.parametrize(
    ("actions", "env", "kind", "message"),
    [
        ([0, 0.5, 1, 1], None, "discrete", "have fractions"),
        ([0, 1, 10**6, 1], None, "discrete", "1,000,001 choices"),
        ([0, 1, 1, 1], "Pendulum-v1", "discrete", "contradicts the actions that Pendulum-v1 has"),
        ([0, 1, 1, 1], "CartPole-v1", "continuous", "contradicts the actions that CartPole-v1 has"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(actions, env, kind, message):
    with pytest.raises(UserError, match=message):
        OfflineDataModule(log(actions), env, actions=kind).prepare_data()


@pytest.mark.parametrize(
    ("shape", "dtype", "limits"),
    [
        ((3, 3), np.uint8, ((0,), (3,))),
        ((16, 16), np.uint8, ((0,), (255,))),
        ((16, 16, 3), np.float32, ((0,), (3,))),
        ((3, 3), np.float32, None),
    ],
)
def test_values_without_a_usual_range_are_scaled_by_the_datas(shape, dtype, limits):
    data = OfflineDataModule(log(observations=[np.full(shape, n, dtype) for n in range(4)]), None)
    assert data.spec.observation.scaled_from == limits
    assert ("the data's range, 0 to 3" in "".join(data.episodes.notes)) == (limits == ((0,), (3,)))


def test_minaris_declared_spaces_are_kept():
    observed = spaces.Dict(mode=spaces.Discrete(4), lamps=spaces.MultiBinary(2), grid=spaces.Box(0, 9, (2,), np.uint8))
    bits = np.ones((3, 2), np.uint8)
    name = declare(observed, {"mode": np.arange(3), "lamps": bits, "grid": bits}, spaces.Discrete(8), np.arange(2))
    data = OfflineDataModule(name)
    assert (data.spec.action, data.episodes.notes) == (Discrete(8), ())
    assert next(data.features())[1].tolist() == pytest.approx([1 / 9, 1 / 9, 1, 1, 0, 1, 0, 0])
    assert OfflineDataModule(name, columns={"observations": ["mode"]}).spec == Spec({"mode": Discrete(4)}, Discrete(8))
    with pytest.raises(UserError, match="contradicts the actions that the dataset declares: one of 8"):
        OfflineDataModule(name, actions="continuous").prepare_data()


def test_only_an_unbounded_action_is_taken_from_the_data():
    name = declare(spaces.Discrete(4), np.arange(3), spaces.Box(-np.inf, np.inf, (1,)), np.array([[0.5], [3.0]]))
    assert OfflineDataModule(name).spec == Spec(Discrete(4), amounts((0.5,), (3,)))


def test_actions_beyond_one_need_bounds_in_an_environment_that_declares_none():
    path = write_hdf5("wide.hdf5", observation_size=1, actions=np.linspace(-1, 2.5, 8, dtype=np.float32)[:, None])

    def task():
        env = gymnasium.make("toy_envs:Point-v0").unwrapped
        env.observation_space, env.action_space = (spaces.Box(-np.inf, np.inf, (1,)) for _ in range(2))
        return env

    gymnasium.register("Unbounded-v0", task)
    with pytest.raises(UserError, match=r"env.action_bounds=\[-2.5,2.5\]"):
        read(path, "Unbounded-v0", terminals="truncate")
    assert read(path, EnvConfig("Unbounded-v0", action_bounds=(-2.5, 2.5))).actions.max() > 2


def test_an_earlier_run_keeps_the_spaces_that_it_found(capsys):
    """The spec and the checksum come from release 1f2792e, which left text out and dropped what was declared."""
    observed = spaces.Dict(mode=spaces.Discrete(4), order=spaces.Text(5))
    name = declare(observed, {"mode": np.arange(3), "order": ["go"] * 3}, spaces.Discrete(8), np.arange(2))
    data, earlier = OfflineDataModule(name), Spec({"mode": Box(())}, Discrete(2))
    data.trainer = SimpleNamespace(lightning_module=SimpleNamespace(spec=earlier))
    data.setup("fit")
    data.load_state_dict({"checksum": 708547186})
    assert next(data.features()).tolist() == [[0], [1]]
    assert "the spaces that the model was built for" in capsys.readouterr().out
