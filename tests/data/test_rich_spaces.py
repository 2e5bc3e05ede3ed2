"""Text, masks and actions of several parts, from an environment or a user's file to a batch."""

import pickle
from functools import partial
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest
import torch
from gymnasium import spaces

from voltrl.core import Box, Discrete, EnvConfig, Spec
from voltrl.core.composite import Composite
from voltrl.core.policy import RandomPolicy
from voltrl.core.spaces import Mask, MultiDiscrete, Text
from voltrl.data import OfflineDataModule
from voltrl.data.buffers.episode_sampler import EpisodeSampler
from voltrl.data.dataset_writer import record_dataset
from voltrl.datasets.compatibility import fit_to_spec
from voltrl.datasets.formats import d4rl, minari
from voltrl.envs import env_spec
from voltrl.errors import UserError

from support import read

ORDERS = ("go", "öffne die Tür", "go", "")


class Workshop(gymnasium.Env):
    """Episodes have three steps. Everything follows from the step's number, and the reward repeats the action."""

    action_space = spaces.Dict(arm=spaces.Box(0, 10, (1,)), tool=spaces.Discrete(3, start=5))

    def __init__(self, side=2, masks=True):
        self.side, self.masks = side, masks
        self.observation_space = spaces.Dict(
            camera=spaces.Box(0, 255, (side, side), np.uint8),
            dials=spaces.MultiDiscrete([4, 5], start=[1, 0]),
            order=spaces.Text(20, min_length=0, charset="".join(ORDERS)),
        )

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe()

    def step(self, action):
        self.time += 1
        observation, info = self.observe()
        return observation, float(100 * action["tool"] + action["arm"][0]), False, self.time == 3, info

    def observe(self):
        camera = np.full((self.side, self.side), self.time, np.uint8)
        info = {"action_mask": np.arange(3) == self.time % 3} if self.masks else {}
        return {"camera": camera, "dials": np.array([self.time + 1, 4]), "order": ORDERS[self.time]}, info


class Switchboard(gymnasium.Env):
    action_space = spaces.MultiDiscrete([2, 3])
    observation_space = spaces.Dict(
        pair=spaces.Tuple([spaces.Discrete(2), spaces.Text(2)]),
        action_mask=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)]),
    )

    def reset(self, *, seed=None, options=None):
        return {"pair": (1, "on"), "action_mask": (np.int8([0, 1]), np.int8([1, 0, 0]))}, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


gymnasium.register("Workshop-v0", Workshop)
gymnasium.register("Switchboard-v0", Switchboard)


def record(path, write=d4rl.write, **kwargs):
    env = EnvConfig("Workshop-v0", kwargs)
    policy = RandomPolicy(env_spec(env))
    record_dataset(Path(path).absolute(), policy, env, steps=9, seed=0, explore=True, origin="chance", write=write)
    return path


def strings(padded):
    return [bytes(row).rstrip(b"\0").decode() for row in np.asarray(padded)]


def steps(**arrays):
    rows = np.arange(4)
    return {"actions": rows / 8, "rewards": rows, "terminals": rows == 1, "timeouts": rows == 3, **arrays}


@pytest.mark.parametrize(
    ("write", "side", "storage"),
    [(d4rl.write, 2, "memory"), (d4rl.write, 16, "disk"), (partial(minari.write, dataset_id="shop-v0"), 2, "disk")],
)
def test_from_an_environment_to_a_batch(write, side, storage):
    path = record("shop", write, side=side)
    for env in ("auto", None):
        data = OfflineDataModule(path, env, storage=storage)
        assert data.spec == env_spec(EnvConfig("Workshop-v0", {"side": side}))
        assert sorted(data.episodes.texts["order"]) == ["", "go", "öffne die Tür"]
        assert data.episodes.actions[:, 1].tolist() == [5, 6, 7] * 3
        batch = EpisodeSampler(data.episodes, data.spec).sample(32)
        now, then, time = batch["observation"], batch["next", "observation"], batch["step_count"].flatten()
        assert strings(now["order"]) == [ORDERS[t] for t in time]
        assert strings(then["order"]) == [ORDERS[t + 1] for t in time]
        assert then["camera"][:, 0, 0].tolist() == then["dials"][:, 0].tolist() == (time + 1).tolist()
        assert now["action_mask"].tolist() == np.eye(3, dtype=bool)[time].tolist()
        arm, tool = batch["action"].T
        torch.testing.assert_close(batch["next", "reward"].flatten(), 100 * (tool + 5) + 5 * (arm + 1))
        assert strings(data.episodes.to_rows(data.spec)["observation"]["order"]) == [*ORDERS] * 3


def test_minari_gets_tuples_and_a_mask_for_each_part():
    env = EnvConfig("Switchboard-v0")
    settings = {"steps": 3, "seed": 0, "explore": True, "origin": "chance"}
    write = partial(minari.write, dataset_id="board-v0")
    record_dataset(Path("board").absolute(), RandomPolicy(env_spec(env)), env, write=write, **settings)
    data = OfflineDataModule("board", None)
    assert data.spec == env_spec(env)
    assert data.episodes.actions.tolist() == [[1, 0]] * 3
    assert data.episodes.observations["action_mask"].tolist() == [[0, 1, 1, 0, 0]] * 3
    assert data.episodes.texts == {"pair/1": ("on",)}


def test_our_file_holds_each_text_once():
    with h5py.File(record("shop.hdf5", side=16)) as file:
        assert file["texts"][:].tolist() == [b"go", "öffne die Tür".encode(), b""]
        assert file["observations/order"][:].tolist() == [0, 1, 0] * 3
        assert file["next_observations/camera"][:, 0, 0].tolist() == [1, 2, 3] * 3
    data = OfflineDataModule("shop.hdf5", None, columns={"observations": ["observations/dials"]})
    assert data.spec.observation == {"dials": MultiDiscrete((2,), (4, 5), (1, 0))}
    assert data.episodes.final_observations["dials"].tolist() == [[4, 4]] * 3
    with h5py.File("shop.hdf5", "r+") as file:
        file["observations/order"][4] = 3
    with pytest.raises(UserError, match="outside the table"):
        read("shop.hdf5")


def test_masks_are_added_or_dropped_to_suit_the_environment():
    filled = read(record("without.hdf5", masks=False), EnvConfig("Workshop-v0"))
    assert filled.observations["action_mask"].tolist() == [[True] * 3] * 9
    assert "Every action is taken to be allowed" in filled.notes[0]
    dropped = read(record("with.hdf5"), EnvConfig("Workshop-v0", {"masks": False}))
    assert list(dropped.observations) == ["camera", "dials", "order"]
    assert "masks are dropped" in dropped.notes[0]


def test_masks_beside_a_bare_observation():
    plain, choices = Spec(Discrete(9), Discrete(2)), np.array([0, 1, 1, 0])
    filled = fit_to_spec(read(steps(obs=np.arange(4), actions=choices)), plain.with_mask(), "log", "taxi")
    assert filled.observations["observation"].tolist() == [0, 1, 2, 3]
    assert fit_to_spec(filled, plain, "log", "taxi").observations.tolist() == [0, 1, 2, 3]
    masks = np.array([[1, 1, 0]] * 3 + [[0, 1, 1]])
    arrays = steps(obs={"place": np.arange(4), "action_mask": masks}, actions=choices)
    with pytest.raises(UserError, match="1 steps take an action that their mask forbids"):
        read(arrays)
    data = OfflineDataModule(arrays, None, strict=False)
    assert (data.spec.parts["action_mask"], data.spec.action) == (Mask(3), Discrete(3))
    assert "1 steps take an action that their mask forbids" in data.episodes.notes[-1]


@pytest.mark.parametrize("kind", ["npz", "hdf5", "bytes", "pickle", "list", "objects"])
def test_strings_in_a_users_data_are_text(kind):
    def dataset(orders):
        arrays = steps(**{"obs/x": np.arange(4.0), "obs/order": np.array(orders)})
        if kind == "npz":
            np.savez("data.npz", **arrays)
            return "data.npz"
        if kind in ("hdf5", "bytes"):
            with h5py.File("data.hdf5", "w") as file:
                file.update(arrays | {"obs/order": list(orders) if kind == "hdf5" else np.strings.encode(orders)})
            return "data.hdf5"
        column = {"list": list(orders), "objects": np.array(orders, object), "pickle": np.array(orders)}[kind]
        content = steps(obs={"x": np.arange(4.0), "order": column})
        Path("data.pkl").write_bytes(pickle.dumps(content))
        return "data.pkl" if kind == "pickle" else content

    data = OfflineDataModule(dataset(ORDERS), None)
    assert data.spec.observation == {"order": Text(), "x": Box(())}
    assert data.episodes.observations["order"].tolist() == [0, 1, 0, 2]
    (chunk,) = data.observations(["order"])
    assert (list(chunk), strings(chunk["order"])) == (["order"], [*ORDERS])
    assert read(dataset(("stop", "wait", "stop", ""))).checksum() != data.episodes.checksum()


def test_joined_datasets_share_a_table_and_episodes_keep_theirs():
    first = read(steps(obs=["a", "b", "a", "a"]))
    joined = read([first, steps(obs=["c", "a", "b", "c"])], num_episodes=3, select="best")
    assert [joined.texts[""][index] for index in joined.observations] == ["a", "b", "a", "a", "b", "c"]
    with pytest.raises(UserError, match="cannot be joined"):
        read([first, steps(obs=np.arange(4))])
    with pytest.raises(UserError, match="must be an array of numbers"):
        read(steps(obs=np.arange(4), actions=["a"] * 4))
    with pytest.raises(UserError, match="The data has observations text"):
        fit_to_spec(first, Spec(Discrete(4), Box.unit(1)), "log", "task")


def test_the_parts_of_an_action_are_checked_scaled_and_clipped_apart():
    spec = Spec(Box(()), Composite((Discrete(2, 3), Box((1,), low=(0.0,), high=(10.0,)))))
    episodes = read(steps(obs=np.arange(4), actions=[[3, -1], [4, 0], [4, 0.5], [3, 2]]))
    fitted = fit_to_spec(episodes, spec, "log", "arm", normalized=True)
    assert fitted.actions.tolist() == [[3, 0], [4, 5], [4, 7.5], [3, 10]]
    with pytest.raises(UserError, match=r"column 0 in row 1 is 5\.0, not one of 3 to 4"):
        fit_to_spec(read(steps(obs=np.arange(4), actions=[[3, 0.5], [5, 0]] * 2)), spec, "log", "arm")
