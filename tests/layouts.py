"""Writers of each dataset layout, made from its description and not from our readers.

An episode is a dict: `observations` (T + 1 rows), `actions`, `rewards` and `terminated`.
"""

import pickle
import sys
import types
from pathlib import Path
from unittest.mock import patch

import h5py
import numpy as np
import torch
from hypothesis import strategies as st
from tensordict import TensorDict


def make_episodes(lengths, terminated=None, shape=(3,), action_size=2, seed=0):
    """Values are small whole numbers, which every type holds. `action_size=None` makes actions discrete."""
    random = np.random.default_rng(seed)
    return [
        {
            "observations": random.integers(0, 100, (length + 1, *shape)).astype(np.float32),
            "actions": random.integers(0, 3, length)
            if action_size is None
            else random.integers(-1, 2, (length, action_size)).astype(np.float32),
            "rewards": random.integers(0, 9, length).astype(np.float32),
            "terminated": flag,
        }
        for length, flag in zip(lengths, terminated or [False] * len(lengths), strict=True)
    ]


@st.composite
def any_episodes(draw):
    ends = draw(st.lists(st.tuples(st.integers(1, 7), st.booleans()), min_size=1, max_size=6))
    shape, action_size = draw(st.sampled_from([(), (1,), (4,), (2, 3)])), draw(st.sampled_from([None, 1, 3]))
    return make_episodes(*zip(*ends, strict=True), shape, action_size, draw(st.integers(0, 99)))


def flat(episodes):
    def joined(function):
        return np.concatenate([function(episode, np.arange(len(episode["rewards"]))) for episode in episodes])

    dones = joined(lambda _, steps: steps == steps[-1])
    terminals = dones & joined(lambda episode, steps: np.full(len(steps), episode["terminated"]))
    return {
        "observations": joined(lambda episode, _: episode["observations"][:-1]),
        "next_observations": joined(lambda episode, _: episode["observations"][1:]),
        "actions": joined(lambda episode, _: episode["actions"]),
        "rewards": joined(lambda episode, _: episode["rewards"]),
        "terminals": terminals,
        "timeouts": dones & ~terminals,
        "dones": dones,
    }


def only(arrays, *keys, **renamed):
    return {key: arrays[key] for key in keys} | {new: arrays[old] for new, old in renamed.items()}


def hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def npz(path, arrays, compressed=False):
    with open(path, "wb") as file:
        (np.savez_compressed if compressed else np.savez)(file, **arrays)
    return path


def pickled(path, content, protocol=4):
    Path(path).write_bytes(pickle.dumps(content, protocol))
    return path


def d4rl(path, episodes):
    return hdf5(
        path, only(flat(episodes), "observations", "next_observations", "actions", "rewards", "terminals", "timeouts")
    )


def d3rlpy_1(path, episodes):
    arrays = flat(episodes)
    arrays["terminals"] = (arrays["terminals"] | np.roll(arrays["terminals"], -1) & ~arrays["dones"]).astype(np.float32)
    steps = only(arrays, "observations", "actions", "rewards", "terminals", episode_terminals="dones")
    return hdf5(path, {**steps, "discrete_action": arrays["actions"].ndim == 1, "version": "1.0"})


def d3rlpy_2(path, episodes):
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": len(episodes)}
    for number, episode in enumerate(episodes):
        own = {**episode, "observations": episode["observations"][:-1], "rewards": episode["rewards"][:, None]}
        arrays |= {f"{key}_{number}": value for key, value in own.items()}
    return hdf5(path, {**arrays, "version": "2.1"})


def stable_baselines(path, episodes):
    arrays = flat(episodes)
    return npz(
        path, {**only(arrays, "actions", "rewards", obs="observations"), "episode_starts": np.roll(arrays["dones"], 1)}
    )


def imitation(path, episodes):
    arrays = {
        **only(flat(episodes), acts="actions", rews="rewards"),
        "obs": np.concatenate([episode["observations"] for episode in episodes]),
        "terminal": [episode["terminated"] for episode in episodes],
        "indices": np.cumsum([len(episode["rewards"]) for episode in episodes[:-1]]),
        "infos": np.array([{"never": "read"}], object),
    }
    return npz(path, arrays, compressed=True)


def cs285(path, episodes):
    names = {
        key.removesuffix("s"): key for key in ("observations", "next_observations", "actions", "rewards", "terminals")
    }
    return pickled(path, [only(flat([episode]), **names) for episode in episodes])


def lists_with_final_observations(path, episodes):
    parts = [{**only(e, "observations", "actions", "rewards"), "terminals": flat([e])["terminals"]} for e in episodes]
    return pickled(path, [{key: array.tolist() for key, array in part.items()} for part in parts], protocol=2)


def gac(path, episodes):
    arrays, module = flat(episodes), types.ModuleType("demonstrations")
    module.Demonstrations = type("Demonstrations", (), {"__module__": "demonstrations"})
    buffer = module.Demonstrations()
    steps = only(arrays, "actions", "rewards", obses="observations", next_obses="next_observations")
    steps |= {"not_dones": 1.0 - arrays["dones"][:, None], "not_dones_no_max": 1.0 - arrays["terminals"][:, None]}
    vars(buffer).update({key: np.concatenate([array, array[:1]]) for key, array in steps.items()})
    vars(buffer).update(idx=len(arrays["dones"]), full=False, device=torch.device("cpu"), cache=torch.zeros(2))
    with patch.dict(sys.modules, demonstrations=module):
        return pickled(path, buffer)


def with_filler(array, filler=0):
    return np.concatenate([np.full_like(array[:1], filler), array])


def dreamer(path, episodes):
    Path(path).mkdir()
    for number, episode in enumerate(episodes):
        arrays = {"state": episode["observations"], "action": with_filler(episode["actions"])}
        arrays |= {
            "reward": with_filler(episode["rewards"]),
            "discount": with_filler(1.0 - flat([episode])["terminals"], 1),
        }
        npz(Path(path) / f"{number + 8}-{len(episode['rewards']) + 1}.npz", arrays, compressed=True)
    return path


def tdmpc2(path, episodes, tasks=None):
    """One chunk for each episode, as a chunk's episodes are of one length."""
    Path(path).mkdir()
    for number, episode in enumerate(episodes):
        rows = len(episode["observations"])
        arrays = {
            "obs": episode["observations"],
            "action": with_filler(episode["actions"], np.nan if episode["actions"].ndim > 1 else 7),
            "reward": with_filler(episode["rewards"], 1e30),
            "task": np.full(rows, tasks[number] if tasks else 0, np.int32),
        }
        torch.save(TensorDict(arrays, [rows])[None], Path(path) / f"chunk_{number}.pt")
    return path


def torchrl(_, episodes):
    """In memory. As in a rollout, the flags at the top are those of the state, and all false."""
    arrays = flat(episodes)
    outcome = only(arrays, reward="rewards", terminated="terminals", truncated="timeouts", done="dones")
    outcome = {key: array[:, None] for key, array in outcome.items()}
    top = {**only(arrays, observation="observations", action="actions"), "done": np.zeros_like(outcome["done"])}
    return TensorDict({**top, "next": {**outcome, "observation": arrays["next_observations"]}}, [len(arrays["dones"])])


def saved_tensordict(path, episodes):
    torch.save(torchrl(None, episodes), path)
    return path
