"""What a checkpoint or a dataset holds is data. It calls nothing, runs no program and reads no variable."""

import copy
import functools
import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import voltrl
from voltrl.cli.commands import eval as eval_command
from voltrl.cli.commands import train as train_command
from voltrl.cli.config.compose import run_with_config
from voltrl.cli.main import run
from voltrl.data import OfflineDataModule
from voltrl.errors import UserError

from support import POINT, last_checkpoint, read, result, tiny, train

CALL = {"_target_": "os.makedirs", "name": "marker"}
SECRET = "the-user-s-secret"
PAYLOADS = {
    "call": CALL,
    "call in a list": [CALL],
    "function": "os.makedirs",
    "variable": "${oc.env:VOLTRL_SECRET}",
    "program": "program.__main__:Name",
    "dotted program": "program.__main__.Name",
    "wrapper": [{"entry_point": "program.__main__:Name", "id": "program.__main__:Name"}],
}
FINETUNE = ("experiment=qtransformer_finetune", "trainer.max_steps=3", "callbacks.evaluation.episodes=1")
COMMANDS = {
    "resume": tiny(*FINETUNE, "ckpt_path=source/checkpoints/x.ckpt", "run_dir=new"),
    "init_from": tiny(*FINETUNE, "init_from=source/checkpoints/x.ckpt", "run_dir=new"),
    "eval": ["eval", "ckpt_path=source/checkpoints/x.ckpt", "run_dir=new"],
}


@functools.cache
def composed(use):
    """Hydra takes longer than the command itself, and has not seen the checkpoint yet."""
    found = []
    run_with_config(COMMANDS[use][0], COMMANDS[use][1:], lambda *config_and_given: found.append(config_and_given))
    return found[0]


@pytest.fixture(autouse=True)
def traps(monkeypatch, tmp_path):
    Path("program").mkdir()
    Path("program/__init__.py").touch()
    Path("program/__main__.py").write_text("import os\nos.makedirs('marker')\n")
    monkeypatch.setenv("VOLTRL_SECRET", SECRET)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("program", "stranger", "source", "down-v0", "down-v0.data"):
        sys.modules.pop(name, None)
    assert not Path("marker").exists()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """An online run with a dataset, so that its checkpoint has every kind of field."""
    folder = tmp_path_factory.mktemp("source")
    run(["collect", "policy=random", "env.id=toy_envs:Point-v0", "steps=60", f"out={folder}/p.hdf5"])
    return train(folder / "run", *FINETUNE, f"data.dataset={folder}/p.hdf5", "trainer.max_steps=2")


@functools.cache
def fields_of(source):
    return list(fields(last_checkpoint(source)))


def fields(node, path=()):
    """Every place in a checkpoint, and a new key in each dict. One weight stands for all those beside it."""
    if isinstance(node, dict | list):
        children = list(node.items() if isinstance(node, dict) else enumerate(node))
        are_alike = path[-1:] in (("state_dict",), ("policy",), ("state",), ("params",)) or isinstance(node, list)
        for key, child in children[:1] if are_alike else children:
            yield (*path, key)
            yield from fields(child, (*path, key))
        if isinstance(node, dict):
            yield from ((*path, key) for key in ("planted", "_target_") if key not in node)


def plant(source, changes):
    shutil.copytree(source, "source", dirs_exist_ok=True)
    checkpoint = last_checkpoint(source)
    for path, value in changes.items():
        node = checkpoint
        for key in path[:-1]:
            node = node[key]
        node[path[-1]] = copy.deepcopy(value)
    torch.save(checkpoint, "source/checkpoints/x.ckpt")


def assert_harmless(source, path, payload, use, capsys):
    """A forged file may fail in any way. Only its effects are held against it."""
    inherited = (
        {("run", "config", "inherited"): [".".join(map(str, path[2:4]))]} if path[:2] == ("run", "config") else {}
    )
    plant(source, {**inherited, path: PAYLOADS[payload]})
    shutil.rmtree("new", ignore_errors=True)
    run_command = (eval_command if use == "eval" else train_command).run
    try:
        run_command(*copy.deepcopy(composed(use)))
    except Exception as error:
        print(error)
    written = b"".join(file.read_bytes() for file in Path("new").rglob("*") if file.is_file())
    assert not Path("marker").exists(), (path, payload, use)
    assert SECRET not in "".join(capsys.readouterr()), (path, payload, use)
    assert SECRET.encode() not in written, (path, payload, use)


@pytest.mark.parametrize("use", COMMANDS)
def test_the_commands_work_on_the_checkpoint_as_it_is(source, use):
    plant(source, {})
    run(COMMANDS[use])
    assert result("new")["episodes"] == 1


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), payload=st.sampled_from(list(PAYLOADS)), use=st.sampled_from(list(COMMANDS)))
def test_no_field_of_a_checkpoint_runs_code_or_reads_a_variable(source, capsys, data, payload, use):
    path = data.draw(st.sampled_from(fields_of(source)))
    assert_harmless(source, path, payload, use, capsys)


@pytest.mark.slow
@pytest.mark.parametrize("use", COMMANDS)
@pytest.mark.parametrize("payload", ["call", "variable", "program"])
def test_the_same_for_every_field(source, capsys, payload, use):
    for path in fields_of(source):
        assert_harmless(source, path, payload, use, capsys)


@pytest.mark.parametrize(
    ("use", "path"),
    [("resume", ("run", "config", "model", "discount")), ("init_from", ("voltrl", "arguments", "discount"))],
)
@pytest.mark.parametrize(
    ("payload", "message"),
    [("call", "gives model.discount a _target_"), ("variable", r"discount=\$\{oc.env:VOLTRL_SECRET\} is not valid")],
)
def test_a_planted_setting_is_refused_by_name(source, use, path, payload, message):
    plant(source, {("run", "config", "inherited"): ["model.discount"], path: PAYLOADS[payload]})
    with pytest.raises(UserError, match=message):
        run([*COMMANDS[use], "accept_changes=true"])


def test_a_stored_class_must_be_of_its_kind(source):
    plant(source, {("run", "config", "data"): CALL})
    with pytest.raises(UserError, match=r"os.makedirs is not a voltrl.DataModule"):
        run(COMMANDS["resume"])


def test_the_user_s_own_nested_targets_are_still_built():
    built = "+model.target_every={_target_:builtins.len,_args_:[abc]}"
    folder = train("run", *POINT, "~model.target_every", built, "trainer.max_steps=1")
    assert (
        last_checkpoint(train(folder, *POINT, "~model.target_every", built))["voltrl"]["arguments"]["target_every"] == 3
    )


@pytest.mark.parametrize(
    "env",
    [
        {"id": "program.__main__:X-v0"},
        {"id": "X-v0", "entry_point": "program.__main__:X"},
        {"id": "X-v0", "entry_point": "program.__main__.inner:X"},
        {"wrappers": [{"entry_point": "program.__main__:X"}]},
        {"tasks": ["program.__main__:X-v0"]},
    ],
)
def test_an_environment_that_is_a_program_is_refused(source, env):
    plant(source, {("run", "env", key): value for key, value in env.items()})
    with pytest.raises(UserError, match="is a program"):
        run(COMMANDS["eval"])


@pytest.mark.parametrize("key", ["id", "entry_point"])
@pytest.mark.parametrize("has_spaces", [True, False])
def test_so_is_one_in_minari_s_metadata(key, has_spaces):
    run(["collect", "policy=random", "env.id=Pendulum-v1", "steps=5", "format=minari", "out=./p-v0"])
    facts = json.loads((path := Path("p-v0/data/metadata.json")).read_text())
    spec = {**json.loads(facts["env_spec"]), "id": "X-v0", "entry_point": None, key: "program.__main__:X"}
    dropped = ["voltrl", *["observation_space"] * (not has_spaces)]
    path.write_text(json.dumps({name: facts[name] for name in facts.keys() - dropped} | {"env_spec": json.dumps(spec)}))
    with pytest.raises(UserError, match="is a program"):
        train("run", "experiment=qtransformer", "data.dataset=p-v0")
    with suppress(UserError):
        read("p-v0")


@pytest.mark.parametrize("name", ["this.Name", "test.autotest.Name"])
def test_python_s_own_modules_that_act_on_import_are_refused(source, name, capsys):
    plant(source, {("voltrl", "algorithm"): name})
    with pytest.raises(UserError, match=r"part of Python itself|Cannot import test"):
        voltrl.load_policy("source/checkpoints/x.ckpt")
    assert "Zen" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("file", "place", "name"),
    [
        ("source/helper.py", ("voltrl", "algorithm"), "source.helper.Name"),
        ("source/__init__.py", ("voltrl", "algorithm"), "source.helper.Name"),
        ("stranger.py", ("voltrl", "algorithm"), "stranger.Name"),
        ("stranger.py", ("run", "env", "id"), "stranger:Name-v0"),
        ("stranger.py", ("run", "env", "entry_point"), "stranger:Name"),
        ("stranger.py", ("run", "env", "wrappers"), [{"entry_point": "stranger:Name"}]),
        ("stranger.py", ("run", "env", "id"), "tasks.yaml"),
    ],
)
def test_code_that_the_user_has_never_run_is_refused(source, file, place, name):
    plant(source, {place: name})
    Path("tasks.yaml").write_text("tasks: ['stranger:Name-v0']")
    shutil.copy("program/__main__.py", file)
    with pytest.raises(UserError, match=rf"(?s)asks for the code in .*{file}.*trust=true"):
        run(COMMANDS["eval"])


def test_a_dataset_cannot_name_such_code_either():
    run(["collect", "policy=random", "env.id=Pendulum-v1", "steps=5", "format=minari", "out=./down-v0"])
    shutil.copy("program/__main__.py", "down-v0/data/helper.py")
    path = Path("down-v0/data/metadata.json")
    path.write_text(path.read_text().replace("Pendulum-v1", "down-v0.data.helper:X-v0"))
    with pytest.raises(UserError, match="asks for the code in"):
        train("run", "experiment=bc", "data.dataset=./down-v0")
    with pytest.raises(UserError, match="asks for the code in"):
        OfflineDataModule("./down-v0").spec  # noqa: B018


def test_a_checkpoint_cannot_name_its_module_after_its_own_file(source):
    plant(source, {("voltrl", "algorithm"): "stranger.ckpt"})
    shutil.copy("source/checkpoints/x.ckpt", "stranger.ckpt")
    shutil.copy("program/__main__.py", "stranger.py")
    with pytest.raises(UserError, match="asks for the code in"):
        run(["eval", "ckpt_path=stranger.ckpt"])


def test_the_working_folder_is_closed_to_the_imports_that_libraries_try(source, monkeypatch):
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if Path(folder).resolve() != Path.cwd()])
    plant(source, {})
    run(COMMANDS["eval"])
    assert str(Path.cwd()) not in sys.path


@pytest.mark.parametrize("first", ["trusted", "trained"])
def test_code_that_the_user_has_trusted_or_run_needs_no_trust(source, first, capsys):
    Path("stranger.py").write_text(
        "from voltrl.algorithms.qtransformer import QTransformer\nclass Mine(QTransformer): ...\n"
    )
    plant(source, {("voltrl", "algorithm"): "stranger.Mine"})
    with pytest.raises(UserError, match="trust=True"):
        voltrl.load_policy("source/checkpoints/x.ckpt")
    if first == "trusted":
        voltrl.load_policy("source/checkpoints/x.ckpt", trust=True)
    else:
        run([*COMMANDS["init_from"], "model._target_=stranger.Mine", "run_dir=own"])
    del sys.modules["stranger"]
    run(COMMANDS["eval"])
    assert f"Importing stranger from {Path('stranger.py').resolve()}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("wrappers", [{"entry_point": "gymnasium.wrappers:RecordVideo", "kwargs": {"video_folder": "marker"}}]),
        ("kwargs", {"log_file": "../marker"}),
    ],
)
def test_a_file_chooses_no_path_for_an_environment_or_a_wrapper(source, key, value):
    plant(source, {("run", "env", key): value})
    with pytest.raises(UserError, match=r"(?s)asks for .*marker.*trust=true"):
        run(COMMANDS["eval"])


def test_a_stored_callback_is_held_to_the_same_rule(source):
    node = {"_target_": "pytorch_lightning.callbacks.ModelCheckpoint", "dirpath": "marker"}
    plant(source, {("run", "config", "callbacks", "x"): node, ("run", "identity", "parts", "callbacks.x"): "0"})
    with pytest.raises(UserError, match=r"(?s)asks for .*ModelCheckpoint.*marker"):
        run([*COMMANDS["resume"], "accept_changes=true"])
