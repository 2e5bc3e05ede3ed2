import struct
import time
from pathlib import Path

import pytest
import wandb
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.lib.wbauth import write_netrc_auth

from voltrl.callbacks import MetricsCSV, loggers
from voltrl.errors import UserError

from support import POINT, callback, metrics, train, train_until


def test_csv_has_one_row_a_step_and_gains_columns():
    logger = MetricsCSV(".")
    for step, values in [(1, {"b/x": 1}), (2, {"b/x": 0.1}), (2, {"a/y": 5}), (3, {"a/y": 6})]:
        logger.log_metrics(values, step)
    assert Path("metrics.csv").read_text() == "step,a/y,b/x\n1,,1\n2,5,0.1\n3,6,\n"


def test_csv_drops_what_came_after_the_checkpoint_and_a_line_cut_off():
    Path("metrics.csv").write_text("step,x\n10,1\n20,2\n30,3\n4")
    MetricsCSV(".", resume_after=20).log_metrics({"x": 9}, 25)
    assert Path("metrics.csv").read_text() == "step,x\n10,1\n20,2\n25,9\n"


def wandb_records(path):
    """The records of an offline run: a LevelDB log, in blocks of 32 kB, after a header of 7 bytes."""
    content, position, parts = path.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        parts += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            yield Record.FromString(parts)
            parts = b""


def test_wandb_gets_one_run_with_the_config_and_every_evaluation():
    train(train_until(13, "run", *POINT, "logger=wandb"), *POINT, "logger=wandb")
    records = [
        record for path in sorted(Path("run/wandb").glob("offline-run-*/*.wandb")) for record in wandb_records(path)
    ]
    runs = [record.run for record in records if record.HasField("run")]
    assert len(runs) >= 2
    assert {run.run_id for run in runs} == {yaml.safe_load(Path("run/config.yaml").read_text())["run_id"]}
    assert any(item.key == "experiment" for record in records for item in record.config.update)
    logged = [item for r in records for item in r.history.item if "eval/return_mean" in (item.key, *item.nested_key)]
    assert [float(item.value_json) for item in logged] == [
        float(row["eval/return_mean"]) for row in metrics("run") if "eval/return_mean" in row
    ]


@pytest.fixture
def no_wandb_login(monkeypatch, tmp_path):
    """wandb's server is a closed port of this machine, so nothing can leave it."""
    for name, value in {"NETRC": tmp_path / "netrc", "WANDB_CONFIG_DIR": tmp_path, "WANDB_MODE": ""}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("WANDB_MODE")
    Path("settings").write_text("[default]\nbase_url = http://127.0.0.1:9\n")
    wandb.teardown()
    yield
    wandb.teardown()


@pytest.mark.usefixtures("no_wandb_login")
def test_wandb_is_online_with_the_login_that_wandb_itself_wrote(monkeypatch):
    monkeypatch.setattr(loggers, "WandbLogger", dict)  # so no run starts, and the key is never verified
    assert loggers.wandb_logger("run", "id")["offline"] is True
    write_netrc_auth(host="http://127.0.0.1:9", api_key="a" * 40)  # as `wandb login` does with a key that is accepted
    assert loggers.wandb_logger("run", "id")["offline"] is False


@pytest.mark.usefixtures("no_wandb_login")
def test_without_a_login_a_run_logs_offline(capsys):
    train("run", *POINT, "logger=wandb", "trainer.max_steps=1")
    assert "wandb has no login" in capsys.readouterr().out
    assert exit_codes("run") == [0]


@pytest.mark.parametrize("mistake", ["logger.project=team/project", "+logger.nope=1"])
def test_a_mistake_in_wandb_s_settings_is_explained(mistake):
    with pytest.raises(UserError, match="wandb cannot start the run"):
        train("run", *POINT, "logger=wandb", mistake)


def test_tensorboard_takes_any_text_in_the_config():
    folder = train("run", *POINT, "logger=tensorboard", "trainer.max_steps=1", r"run_id='\${a'")
    assert yaml.safe_load((folder / "tensorboard/hparams.yaml").read_text())["run_id"] == "${a"


def test_wandb_learns_how_a_run_ended():
    with pytest.raises(ZeroDivisionError):
        train("crashed", *POINT, "logger=wandb", *callback("FailAt", update=2, rank=0))
    assert exit_codes("crashed") == [1]
    assert exit_codes(train_until(2, "stopped", *POINT, "logger=wandb")) == [143]


def exit_codes(folder):
    (path,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    return [record.exit.exit_code for record in wandb_records(path) if record.HasField("exit")]


def test_tensorboard_shows_each_evaluation_once():
    train_until(13, "run", *POINT, "logger=tensorboard")
    time.sleep(1)  # TensorBoard reads its files in the order of their names, which count whole seconds
    train("run", *POINT, "logger=tensorboard")
    events = EventAccumulator("run/tensorboard").Reload().Scalars("eval/return_mean")
    assert [event.step for event in events] == [10, 20, 30]
    assert events[-1].value == pytest.approx(float(metrics("run")[-1]["eval/return_mean"]))


def test_csv_keeps_the_rows_of_an_earlier_run():
    for value in (1, 2):
        MetricsCSV(".").log_metrics({"x": value}, 1)
    assert [Path(name).read_text() for name in ("metrics.csv.earlier", "metrics.csv")] == [
        "step,x\n1,1\n",
        "step,x\n1,2\n",
    ]


def test_the_trainer_s_logger_is_the_chosen_one_on_every_rank():
    train("run", *POINT, "logger=tensorboard", "trainer.devices=2", "trainer.max_steps=4", *callback("LoggerKinds"))
    assert [Path(f"logger{rank}").read_text() for rank in (0, 1)] == ["_TensorBoardLogger"] * 2
    assert (len(list(Path("run/tensorboard").glob("events.*"))), len(metrics("run"))) == (1, 1)
