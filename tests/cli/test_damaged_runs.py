"""A run's text files are copies of what its checkpoint holds, so damage to them ends no run and loses nothing."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

from voltrl.cli.main import run
from voltrl.errors import UserError
from voltrl.system.metrics_file import read_metrics

from support import POINT, assert_same_run, metrics, result, tiny, train, train_until

SAVED_AGAIN = {
    "byte-order mark and Windows line ends": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "quotes": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "columns in another order": lambda text: re.sub(r"(?m)^([^,]+),(.*)$", r"\2,\1", text),
    "no last line end": str.rstrip,
    "counts as floats": lambda text: re.sub(r"(?m)^\d+", r"\g<0>.0", text),
    "a title and empty rows": lambda text: f"My run,,\n,,\n{text},,,\n\n",
}


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    return train(tmp_path_factory.mktemp("straight"), *POINT)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    return train_until(24, tmp_path_factory.mktemp("stopped"), *POINT)


def cut(path, share=0.5):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content := content[: int(share * len(content))])
    return content


@pytest.mark.parametrize("form", SAVED_AGAIN)
def test_metrics_that_a_spreadsheet_saved_again_are_the_same_metrics(straight, stopped, form):
    shutil.copytree(stopped, "run")
    for path in (Path("run/metrics.csv"), Path("run/times.csv")):
        path.write_bytes(SAVED_AGAIN[form](path.read_text()).encode())
    assert_same_run(straight, train("run", *POINT))
    assert [row["step"] for row in read_metrics(Path("run/times.csv"))] == ["10", "20", "30"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'step,a/x\n"1,000",2\n', "line 2: step is '1,000'"),
        (b"step;a/x\n1.000;2,5\n", "line 2: step is '1.000'"),
        (b"step,a/x\n4,#VALUE!\n", "a/x is '#VALUE!'"),
        (b"step,a/x\nmean,2\n", "step is 'mean'"),
        (b"Step,a/x\n4,2\n", "no column step. It has Step"),
        (b"x,y\n1,2\n", "no line of column names"),
        ("step,a/x\n4,2\n".encode("utf-16"), "not in UTF-8"),
    ],
)
def test_metrics_that_cannot_be_read_for_sure_are_named_and_kept(straight, stopped, content, cause, capsys):
    Path(shutil.copytree(stopped, "run"), "metrics.csv").write_bytes(content)
    assert result(train("run", *POINT))["returns"] == result(straight)["returns"]
    assert cause in capsys.readouterr().out
    assert Path("run/metrics.csv.damaged").read_bytes() == content
    assert metrics("run") == metrics(straight)[-2:]


def test_a_run_ends_well_without_a_column_that_was_deleted(stopped):
    path = Path(shutil.copytree(stopped, "run"), "metrics.csv")
    path.write_text(path.read_text().replace("eval/return_std", "mine"))
    assert result(train("run", *POINT))["updates"] == 30


def test_the_advice_also_works_for_a_run_that_began_with_init_from(straight):
    words = [*POINT, f"init_from={straight}/checkpoints/last.ckpt"]
    cut(train_until(24, "run", *words) / "checkpoints/last.ckpt")
    assert_same_run(train("run", *words, "ckpt_path=run/checkpoints/best.ckpt"), train("whole", *words))
    with pytest.raises(UserError, match="not both"):
        train("other", *words, f"ckpt_path={straight}/checkpoints/last.ckpt")


def test_a_number_that_a_kill_cut_off_is_no_damage():
    Path("metrics.csv").write_text("step,a/x\n4,2\n8,1e-")
    assert read_metrics(Path("metrics.csv")) == [{"step": "4", "a/x": "2"}]


@pytest.mark.parametrize("share", [0, 0.05, 0.3, 0.5, 0.95])
@pytest.mark.parametrize("name", ["config.yaml", "result.json"])
def test_a_finished_run_gets_a_cut_off_file_back(straight, name, share):
    cut(Path(shutil.copytree(straight, "run"), name), share)
    assert (train("run", *POINT) / name).read_text() == (straight / name).read_text()


@pytest.mark.parametrize("name", ["config.yaml", "provenance.json"])
def test_a_stopped_run_continues_and_keeps_the_damaged_file(straight, stopped, name):
    content = cut(Path(shutil.copytree(stopped, "run"), name))
    assert_same_run(straight, train("run", *POINT))
    assert Path(f"run/{name}.damaged").read_bytes() == content
    ids = [yaml.safe_load(Path(folder, "config.yaml").read_text())["run_id"] for folder in (stopped, "run")]
    assert ids[0] == ids[1]


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize("words", [["run_dir=my run"], ["ckpt_path=my run/checkpoints/last.ckpt"]])
def test_the_advice_for_a_cut_off_last_checkpoint_works(straight, stopped, words, is_finished):
    content = cut(Path(shutil.copytree(straight if is_finished else stopped, "my run"), "checkpoints/last.ckpt"))
    with pytest.raises(UserError, match=r"last\.ckpt is damaged") as refusal:
        run(tiny(*POINT, *words))
    run(tiny(*POINT, *words, *shlex.split(str(refusal.value).partition("by adding: ")[2])))
    assert_same_run(straight, train("my run", *POINT))
    assert Path("my run/checkpoints/last.ckpt.damaged").read_bytes() == content


def test_without_another_checkpoint_the_advice_is_a_new_folder(stopped):
    for path in Path(shutil.copytree(stopped, "run")).glob("checkpoints/*.ckpt"):
        cut(path)
    with pytest.raises(UserError, match="start the run again in another run_dir"):
        train("run", *POINT)
