"""`collect` replaces no file, and shares none with another command."""

from pathlib import Path

import pytest

from voltrl.cli.commands import collect
from voltrl.errors import UserError

from support import read, run

COMMAND = ["collect", "policy=random", "env.id=Pendulum-v1", "steps=20", "out=out.hdf5"]


def meanwhile(monkeypatch, action):
    record = collect.record_dataset

    def record_later(*arguments, **options):
        monkeypatch.undo()
        action()
        return record(*arguments, **options)

    monkeypatch.setattr(collect, "record_dataset", record_later)


def test_a_second_command_for_the_same_file_is_refused():
    configs, call = [], collect.call

    def second():
        with pytest.raises(UserError, match=r"Another command is writing out\.hdf5"):
            collect.run(configs[0] | {"overwrite": True}, None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(collect, "call", lambda function, config: configs.append(config) or call(function, config))
        meanwhile(patch, second)
        run(COMMAND)
    assert read("out.hdf5").steps == 20


def test_a_file_that_appears_during_the_recording_is_kept():
    with pytest.MonkeyPatch.context() as patch:
        meanwhile(patch, lambda: Path("out.hdf5").write_text("mine"))
        with pytest.raises(UserError, match=r"out\.hdf5 exists"):
            run(COMMAND)
    assert Path("out.hdf5").read_text() == "mine"
