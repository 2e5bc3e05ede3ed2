import json
import shutil
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
import torch
from minari.data_collector import EpisodeBuffer

from voltrl.cli.main import run
from voltrl.data import OfflineDataModule
from voltrl.envs import make_envs
from voltrl.errors import UserError

from support import described, read, result, train

pytestmark = pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:env_spec is None")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "root"))
    return tmp_path / "root"


def create(name, observe, count=12, **settings):
    """Written by Minari itself. Episode n has n + 1 steps of reward 1, and the odd ones terminate."""
    episodes = []
    for number in range(count):
        last = np.arange(number + 1) == number
        flags = {"terminations": last & (number % 2 == 1), "truncations": last & (number % 2 == 0)}
        actions = np.zeros((number + 1, 1), np.float32)
        episodes.append(
            EpisodeBuffer(observations=observe(number + 2), actions=actions, rewards=last * 0 + 1.0, **flags)
        )
    return minari.create_dataset_from_buffers(name, episodes, **settings)


def counting(rows):
    return np.arange(rows, dtype=np.float32)[:, None].repeat(3, 1)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_by_id_or_folder_with_its_own_environment_and_scores(root, data_format):
    env = gymnasium.make("Pendulum-v1", g=3.0, max_episode_steps=6)
    create("me/swing-v0", counting, env=env, ref_min_score=-50, ref_max_score=50, data_format=data_format)
    for dataset in ("me/swing-v0", root / "me/swing-v0", root / "me/swing-v0/data"):
        data = OfflineDataModule(dataset)
        assert (data.env.id, data.env.kwargs, data.env.max_episode_steps) == ("Pendulum-v1", {"g": 3.0}, 6)
        assert data.episodes.lengths.tolist() == data.episodes.final_observations[:, 0].tolist() == list(range(1, 13))
        assert data.episodes.terminated.tolist() == [False, True] * 6  # also the one that ends at the limit
    outcome = result(train("run", "experiment=qtransformer", "data.dataset=me/swing-v0", "trainer.max_steps=2"))
    assert (outcome["length_mean"], outcome["score"]) == (6, pytest.approx(outcome["return_mean"] + 50))


def test_an_unregistered_environment_is_rebuilt_with_its_wrappers():
    spec = gymnasium.envs.registration.EnvSpec(
        "Mine-v0", gymnasium.spec("Pendulum-v1").entry_point, max_episode_steps=4
    )
    env = gymnasium.wrappers.ClipReward(gymnasium.make(spec), -0.001, 0)
    create("swing-v0", counting, env=env)
    with make_envs(OfflineDataModule("swing-v0").env, is_training=True) as envs:
        envs.reset(torch.tensor([True]), [0])
        assert (envs.step(torch.ones(1, 1)).reward.item(), envs.spec.episode_length) == (pytest.approx(-0.001), 4)


@pytest.mark.parametrize("has_spaces", [True, False])
def test_a_dataset_cannot_name_a_function_to_call(root, has_spaces):
    create("swing-v0", counting, env="Pendulum-v1")
    file = root / "swing-v0/data/metadata.json"
    facts = {key: value for key, value in json.loads(file.read_text()).items() if has_spaces or "_space" not in key}
    spec = {**json.loads(facts["env_spec"]), "id": "Mine-v0", "entry_point": "os:mkdir", "kwargs": {"path": "ran"}}
    file.write_text(json.dumps({**facts, "env_spec": json.dumps(spec)}))
    with pytest.raises(UserError, match=r"os:mkdir is not a gymnasium.Env"):
        OfflineDataModule("swing-v0", *[] if has_spaces else [None]).prepare_data()
    assert not Path("ran").exists()


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_spaces_that_the_metadata_lacks_come_from_its_environment(root, data_format):
    create("swing-v0", counting, 3, env="Pendulum-v1", data_format=data_format)
    file = root / "swing-v0/data/metadata.json"
    file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if "_space" not in k}))
    episodes = read("swing-v0")
    assert (episodes.spec.action.high, episodes.final_observations[:, 0].tolist()) == ((2,), [1, 2, 3])


def test_dict_observations_with_tuples_images_and_text(capsys):
    spaces, box = gymnasium.spaces, gymnasium.spaces.Box(-99, 99, (3,))
    space = spaces.Dict(
        arm=spaces.Tuple([box, spaces.Discrete(20)]),
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        order=spaces.Text(5),
    )

    def observe(rows):
        return {
            "arm": (counting(rows), np.arange(rows)),
            "image": np.full((rows, 32, 32, 3), 90, np.uint8),
            "order": ["go"] * rows,
        }

    create("mixed-v0", observe, 3, observation_space=space, action_space=spaces.Box(-1, 1, (1,)))
    facts = described(capsys, "mixed-v0")
    assert facts["observation_shape"] == {"arm": {"0": [3], "1": []}, "image": [32, 32, 3], "order": []}
    assert facts["arrays"]["observations"]["image"]["max"] == 90
    assert facts["texts"] == {"order": {"count": 1, "first": ["go"]}}
    assert read("mixed-v0", columns={"observations": "arm/1"}).final_observations.tolist() == [1, 2, 3]
    keys = "+data.columns.observations=[arm,image]"
    outcome = result(train("run", "experiment=qtransformer", "data.dataset=mixed-v0", keys, "trainer.max_steps=2"))
    assert outcome["env"] is None


def test_a_download_can_be_repeated_and_appears_only_when_whole(root, monkeypatch):
    create("far/swing-v0", counting, env="Pendulum-v1")
    shutil.move(root, "server")
    failures = [True]

    def download(dataset_id, force_download):
        target = minari.storage.get_dataset_path()
        assert not (root / dataset_id).exists()
        (target / dataset_id / "data").mkdir(parents=True, exist_ok=True)
        if failures and failures.pop():
            raise ConnectionError("reset by peer")
        assert force_download  # or Minari would take the half of it for the whole
        shutil.copytree("server", target, dirs_exist_ok=True)

    monkeypatch.setattr(minari, "download_dataset", download)
    with pytest.raises(UserError, match=r"Minari cannot download.*reset by peer"):
        read("far/swing-v0")
    assert read("far/swing-v0").steps == minari.load_dataset("far/swing-v0").total_steps == 78
    assert list(minari.list_local_datasets()) == ["far/swing-v0"]


@pytest.mark.parametrize("env", ["CartPole-v1", "Hopper-v4", "toy_envs:Point-v0", "dmc/cartpole-balance"])
def test_collect_writes_what_minari_opens_and_we_read_back(env):
    command = ["collect", "policy=random", f"env.id={env}", "env.max_episode_steps=12", "steps=50"]
    run([*command, "out=me/mine-v0", "format=minari"])
    run([*command, "out=same.hdf5"])
    dataset, expected = minari.load_dataset("me/mine-v0"), read("same.hdf5")
    assert [len(episode) for episode in dataset] == expected.lengths.tolist()
    assert [episode.terminations[-1] for episode in dataset] == expected.terminated.tolist()
    assert dataset.storage.metadata["algorithm_name"] == "random actions"
    with dataset.recover_environment() as recovered:
        assert recovered.observation_space == dataset.observation_space
    data = OfflineDataModule("me/mine-v0")
    assert (data.env.id, data.episodes.checksum()) == (env, expected.checksum())


def test_collect_replaces_only_a_minari_dataset_and_only_when_told():
    command = ["collect", "policy=random", "env.id=CartPole-v1", "format=minari", "out=./mine"]
    run([*command, "steps=20"])
    with pytest.raises(UserError, match="overwrite=true"):
        run([*command, "steps=30"])
    run([*command, "steps=30", "overwrite=true"])
    assert minari.MinariDataset("mine/data").total_steps == 30
    Path("mine/notes.txt").touch()
    with pytest.raises(UserError, match="not just a Minari dataset"):
        run([*command, "steps=40", "overwrite=true"])
