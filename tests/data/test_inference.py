"""The spaces of data that has no environment."""

from types import SimpleNamespace

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from voltrl.core import Box, Discrete, Spec
from voltrl.core.composite import Composite
from voltrl.core.spaces import MultiDiscrete
from voltrl.data import OfflineDataModule
from voltrl.errors import UserError

from support import described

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
        ([0.0, 1, 2, 1], Discrete(3), "continuous", amounts((-1,), (2,))),
        ([0, 17, 0, 0], Discrete(18), "continuous", amounts((-1,), (17,))),
        ([100, 250, 1000, 100], amounts((-1,), (1000,)), "discrete", Discrete(1001)),
        ([-1.0, 0, 1, 1], amounts((-1,), (1,)), "discrete", Discrete(3, -1)),
        ([[0, -1], [2, 0]] * 2, amounts((-1, -1), (2, 1)), "discrete", Composite(MultiDiscrete((2,), (3, 2), (0, -1)))),
    ],
)
def test_whole_numbers_are_guessed_aloud_and_a_setting_decides(actions, guess, other, settled):
    data = OfflineDataModule(log(actions), None)
    assert data.spec.action == guess
    assert f"data.actions={other} reads" in data.episodes.notes[0]
    data = OfflineDataModule(log(actions), None, actions=other)
    assert (data.spec.action, data.episodes.notes) == (settled, ())


def test_describe_prints_the_guess(capsys):
    np.savez("log.npz", **log([0.0, 1, 2, 1]))
    assert "read as one of 3 choices" in described(capsys, "log.npz")["assumed"][0]
    for setting in ("actions=discrete", "data.actions=continuous"):
        assert described(capsys, "log.npz", setting)["assumed"] == []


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
    assert OfflineDataModule(name).spec == Spec(Discrete(4), amounts((-1,), (3,)))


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
