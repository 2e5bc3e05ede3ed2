import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from voltrl.core import EnvConfig
from voltrl.data import OfflineDataModule
from voltrl.datasets import catalog
from voltrl.datasets.catalog import dataset_env, dataset_file
from voltrl.datasets.d4rl_names import D4RL_FILES, d4rl_hashes
from voltrl.datasets.download import download
from voltrl.errors import UserError

from support import write_hdf5


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A stand-in for D4RL's server on the loopback address. `files` maps a path to (body, declared length)."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            instance.requests.append(self.path)
            if self.path not in instance.files:
                self.send_error(404)
                return
            body, length = instance.files[self.path]
            self.send_response(200)
            if length:
                self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as instance:
        instance.files, instance.requests, instance.url = {}, [], f"http://127.0.0.1:{instance.server_port}"
        instance.content, instance.cache = write_hdf5("source.hdf5").read_bytes(), tmp_path / "cache"
        monkeypatch.setattr(catalog, "D4RL_URL", instance.url)
        monkeypatch.setattr(catalog, "D4RL_MIRROR", f"{instance.url}/copy")
        instance.hashes = {}
        monkeypatch.setattr(catalog, "d4rl_hashes", lambda: instance.hashes)
        monkeypatch.delenv("VOLTRL_D4RL_URL")
        monkeypatch.setenv("D4RL_DATASET_DIR", str(instance.cache))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=instance.serve_forever, args=(0.01,), daemon=True).start()
        yield instance
        instance.shutdown()


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("hopper-medium-v2", "/gym_mujoco_v2/hopper_medium-v2.hdf5"),
        ("halfcheetah-medium-expert-v1", "/gym_mujoco_v1/halfcheetah_medium_expert-v1.hdf5"),
        ("walker2d-medium-replay-v0", "/gym_mujoco/walker_mixed.hdf5"),
        ("walker2d-expert-v0", "/gym_mujoco/walker2d_expert.hdf5"),
        ("door-human-v1", "/hand_dapg_v1/door-human-v1.hdf5"),
        (
            "antmaze-large-play-v2",
            "/ant_maze_v2/Ant_maze_hardest-maze_noisy_multistart_True_multigoal_False_sparse_fixed.hdf5",
        ),
        ("antmaze-umaze-v0", "/ant_maze_new/Ant_maze_u-maze_noisy_multistart_False_multigoal_False_sparse.hdf5"),
        ("maze2d-medium-dense-v1", "/maze2d/maze2d-medium-dense-v1.hdf5"),
        ("maze2d-open-v0", "/maze2d/maze2d-open-sparse.hdf5"),
        ("kitchen-mixed-v0", "/kitchen/kitchen_microwave_kettle_bottomburner_light-v0.hdf5"),
    ],
)
def test_downloads_once_into_d4rl_s_cache(server, name, path):
    server.files[path] = (server.content, len(server.content))
    with ThreadPoolExecutor(3) as pool:
        files = set(pool.map(dataset_file, [name] * 3))
    assert files == {server.cache / path.rpartition("/")[2]}
    assert files.pop().read_bytes() == server.content
    assert server.requests == [path]


@pytest.mark.parametrize("path", ["/mirror/hopper_medium-v2.hdf5", "/mirror/gym_mujoco_v2/hopper_medium-v2.hdf5"])
def test_a_mirror_may_be_flat_or_have_d4rl_s_folders(server, monkeypatch, path):
    monkeypatch.setenv("VOLTRL_D4RL_URL", f"{server.url}/mirror/")
    server.files[path] = (server.content, None)
    assert dataset_file("hopper-medium-v2").read_bytes() == server.content


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda content: None, "404"),
        (lambda content: (content[:1000], len(content)), "closed after 1,000 of"),
        (lambda content: (content[:1000], None), "truncated"),
        (lambda content: (b"<html>Maintenance</html>", None), "web page"),
    ],
)
def test_a_failed_download_leaves_no_file_and_can_be_repeated(server, answer, message):
    path = "/gym_mujoco_v2/hopper_medium-v2.hdf5"
    if answer(server.content):
        server.files[path] = answer(server.content)
    with pytest.raises(UserError, match=f"{message}.*\n.*\n.*VOLTRL_D4RL_URL"):
        dataset_file("hopper-medium-v2")
    assert [file.name for file in server.cache.iterdir() if file.suffix != ".lock"] == []
    server.files[path] = (server.content, None)
    assert dataset_file("hopper-medium-v2").read_bytes() == server.content


HOPPER, COPY = "/gym_mujoco_v2/hopper_medium-v2.hdf5", "/copy/hopper_medium-v2.hdf5"


def test_a_file_with_another_hash_is_thrown_away_and_the_mirror_is_tried(server):
    other = write_hdf5("other.hdf5", rewards=torch.ones(8)).read_bytes()
    server.hashes["hopper-medium-v2"] = hashlib.sha256(server.content).hexdigest()
    server.files[HOPPER] = server.files[COPY] = (other, len(other))
    with pytest.raises(UserError, match=r"its SHA-256 is.*\n.*its SHA-256 is"):
        dataset_file("hopper-medium-v2")
    assert [file.name for file in server.cache.iterdir() if file.suffix != ".lock"] == []
    server.files[COPY] = (server.content, len(server.content))
    assert dataset_file("hopper-medium-v2").read_bytes() == server.content


def test_downloads_stay_on_https(monkeypatch):
    assert all(url.startswith("https://") for url in (catalog.D4RL_URL, catalog.D4RL_MIRROR, catalog.TDMPC2_URL))
    redirected = SimpleNamespace(url="http://127.0.0.1/b")
    monkeypatch.setattr("urllib.request.urlopen", lambda *_, **__: nullcontext(redirected))
    with pytest.raises(UserError, match="not HTTPS"):
        download(["https://127.0.0.1/a"], Path("file"), "")


def test_every_published_hash_belongs_to_one_dataset():
    hashes = d4rl_hashes()
    assert hashes.keys() <= D4RL_FILES.keys()
    assert len({bytes.fromhex(digest) for digest in hashes.values() if len(digest) == 64}) == 83


def test_a_missing_file_is_not_asked_for_again_and_a_huge_one_is_not_fetched(server):
    with pytest.raises(UserError, match="404"):
        dataset_file("hopper-medium-v2")
    assert server.requests == [HOPPER, COPY]
    server.files[HOPPER] = (server.content, 10**18)
    with pytest.raises(UserError, match="of disk is free"):
        dataset_file("hopper-medium-v2")


def test_tdmpc2_s_data_is_fetched_chunk_by_chunk(server, monkeypatch):
    monkeypatch.setenv("VOLTRL_TDMPC2_URL", server.url)
    monkeypatch.setenv("VOLTRL_DATA_DIR", "data")
    for number in range(4):
        torch.save(
            {
                "obs": torch.ones(1, 3, 2),
                "action": torch.ones(1, 3, 1),
                "reward": torch.tensor([[torch.nan, number, number]]),
            },
            "c",
        )
        server.files[f"/mt30/chunk_{number}.pt"] = (Path("c").read_bytes(), None)
    assert dataset_env("mt30", None) == EnvConfig("mt30")
    assert OfflineDataModule("mt30", None).episodes.returns.tolist() == [0, 2, 4, 6]


def test_datasets_of_different_environments_need_one_chosen():
    assert dataset_env(["hopper-medium-v2", "hopper-expert-v2"], None) == EnvConfig("Hopper-v4")
    with pytest.raises(UserError, match=r"Hopper-v4.*Walker2d-v4.*\n.*env\.id"):
        dataset_env(["hopper-medium-v2", "walker2d-expert-v2"], None)


def test_a_name_sets_the_environment_without_a_download(server):
    names = ["walker2d-medium-v2", "ant-expert-v2", "pendulum-random-local", "pen-human-v1", "antmaze-umaze-v2"]
    expected = [EnvConfig("Walker2d-v4"), EnvConfig("Ant-v4"), EnvConfig("Pendulum-v1"), None, None]
    assert [dataset_env(name, EnvConfig("other")) for name in names] == expected
    assert server.requests == []


def test_a_file_of_unknown_origin_needs_its_environment_named():
    with pytest.raises(UserError, match=r"Set env\.id"):
        OfflineDataModule(write_hdf5("mine.hdf5"))


def test_the_local_hopper_data_is_medium_generated_once_and_labelled(capsys):
    data = OfflineDataModule("hopper-medium-local", generated_steps=3000)
    assert data.episodes.steps == 3000
    assert 800 < data.episodes.returns[:-1].mean() < 2000  # random is 20, and an expert 3200
    assert "not D4RL" in data.summary()
    assert (
        OfflineDataModule("hopper-medium-local", generated_steps=3000).episodes.checksum() == data.episodes.checksum()
    )
    assert capsys.readouterr().out.count("Generating") == 1


def test_generated_data_does_not_depend_on_the_thread_count(monkeypatch):
    checksums = set()
    for threads in (2, 1):
        torch.set_num_threads(threads)
        monkeypatch.setenv("VOLTRL_DATA_DIR", f"data{threads}")
        checksums.add(OfflineDataModule("hopper-medium-local", generated_steps=9001).episodes.checksum())
        assert torch.get_num_threads() == threads
    assert len(checksums) == 1
