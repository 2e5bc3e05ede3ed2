"""The value of an environment variable reaches the code that asks for it, and no file."""

import sys
import zipfile
from pathlib import Path

import pytest
import torch
import yaml

import voltrl
from voltrl.cli.main import run
from voltrl.errors import UserError

from support import result, train

SECRET = "hunter2-hunter2"
OWN = """
from voltrl.algorithms.sac import SAC
import toy_envs

tokens = []

class Remote(toy_envs.Point):
    def __init__(self, token, host="lab"):
        super().__init__()
        tokens.append(token)

class Own(SAC):
    def __init__(self, spec, key: str = "", **settings):
        super().__init__(spec, **settings)
"""
REMOTE = ("experiment=sac", "env.id=remote_lab:Remote", "env.max_episode_steps=5", "trainer.max_steps=2")
TOKEN = "+env.kwargs.token='Bearer ${oc.env:TOKEN}'"
EVAL = ["eval", "ckpt_path=run/checkpoints/last.ckpt"]


@pytest.fixture(autouse=True)
def lab(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("TOKEN", SECRET)
    Path("remote_lab.py").write_text(OWN)
    yield
    sys.modules.pop("remote_lab", None)


def tokens():
    seen = set(sys.modules["remote_lab"].tokens)
    sys.modules["remote_lab"].tokens.clear()
    return seen


def test_no_file_and_no_message_has_the_secret_and_own_files_still_work(capsys, monkeypatch):
    monkeypatch.setenv("SEED", "3")
    own = ("model._target_=remote_lab.Own", "+model.key=${token}", "+token=${oc.env:TOKEN}", "seed=${oc.env:SEED}")
    train("run", *REMOTE, TOKEN, *own, "logger=wandb")
    train("run", *REMOTE, "trainer.max_steps=3")
    run(EVAL)
    for out in (["out=data.hdf5"], ["out=./data-v0", "format=minari"]):
        run(["collect", EVAL[1], "steps=20", *out])
    train("cloned", "experiment=bc", "data.dataset=data.hdf5", "trainer.max_steps=1")
    assert tokens() == {f"Bearer {SECRET}"}
    assert voltrl.load_model("run/checkpoints/last.ckpt").hparams["key"] == SECRET
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files)
    assert all(each.compress_type == zipfile.ZIP_STORED for each in zipfile.ZipFile(EVAL[1][10:]).infolist())
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []
    assert SECRET not in "".join(capsys.readouterr())
    assert yaml.safe_load(Path("run/config.yaml").read_text())["env"]["kwargs"] == {"token": "Bearer ${oc.env:TOKEN}"}
    assert (result("run")["seed"], result("run")["updates"]) == (3, 3)


def test_a_new_value_is_a_change_and_a_missing_one_is_an_error(monkeypatch):
    train("run", *REMOTE, TOKEN)
    monkeypatch.setenv("TOKEN", "another")
    with pytest.raises(UserError, match=r"\n  \$TOKEN\n"):
        train("run", *REMOTE, TOKEN)
    monkeypatch.delenv("TOKEN")
    with pytest.raises(UserError, match="takes token from the environment variable TOKEN"):
        run(EVAL)


def test_another_s_checkpoint_cannot_send_the_secret_elsewhere():
    train("run", *REMOTE, TOKEN)
    checkpoint = torch.load(path := "run/checkpoints/last.ckpt")
    checkpoint["run"]["env"]["kwargs"]["host"] = "elsewhere"
    torch.save(checkpoint, path)
    tokens()
    with pytest.raises(UserError, match="trust=true"):
        run(EVAL)
    assert tokens() == set()
    run([*EVAL, "trust=true"])
    assert tokens() == {f"Bearer {SECRET}"}
