"""Other authors' curves, and the reader that they share with tables of scores."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from voltrl.errors import UserError
from voltrl.report import write_report
from voltrl.report.published import read_published
from voltrl.report.runs import RETURN, Metric

from support import write_run


def read(path, *tasks, metric=RETURN):
    return read_published([Path(path)], {task: task for task in tasks}, {}, Metric(metric))


def curves(path, *tasks, metric=RETURN):
    found = read(path, *tasks, metric=metric)[0]
    return {
        (task, name.removesuffix(" (published)")): [np.array(seed).tolist() for seed in seeds]
        for task in found
        for name, seeds in found[task].items()
    }


@pytest.fixture
def results():
    Path("results/tdmpc2").mkdir(parents=True)
    Path("results/tdmpc2/cup-catch.csv").write_text("step,reward,seed\n500,2,1\n0,1,1\n0,7,2\n")
    Path("results/tdmpc2/mw-reach.csv").write_text("step,success,seed\n0,0,1\n500,0.5,1\n")
    Path("results/tdmpc2/dog-run.csv").write_text("step,reward,seed\n0,unreadable,1\n")
    Path("results/hardware.csv").write_text("card,count\nA100,8\n")


def test_a_folder_gives_the_curves_of_our_tasks_and_our_metric(results):
    cup, reach = "dmc/ball_in_cup-catch", "metaworld/reach-v3"
    assert curves("results", cup) == {(cup, "tdmpc2"): [[[0, 500], [1, 2]], [[0], [7]]]}
    assert read("results", cup)[2] == []
    assert "mw-reach.csv is not drawn, as it has no column return" in read("results", cup, reach)[2][0]
    with pytest.raises(UserError, match=r"no column return\. It has step, success, seed"):
        read("results", reach)


def test_a_published_success_rate_is_drawn_under_a_new_label(results):
    write_run("a", [1], env="metaworld/reach-v3")
    Path("runs/a/metrics.csv").write_text("step,env_steps,eval/success\n1,100,0.25\n")
    report = write_report("runs", "out", published="results", metric="success", labels={"metaworld/reach-v3": "Reach"})
    assert [line.get_ydata().tolist() for line in report.figures["curves_steps"].axes[0].lines] == [[0.25], [0, 0.5]]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", " , "),
        lambda text: text.title().replace("Ours", "ours"),
        lambda text: f"Table 3, from the appendix\n\n{text}\n,,,\n",
        lambda text: text.replace("-", "−"),
    ],
)
def test_curves_and_scores_are_read_however_they_were_saved(save):
    Path("curves.csv").write_bytes(
        save("task,method,step,return\nAnt,ours,1,-2.5\nAnt,ours,2,n/a\nBee,ours,1,3\n").encode()
    )
    Path("scores.csv").write_bytes(save("task,ours,other\nAnt,-2.5,n/a\n").encode())
    assert curves("curves.csv", "Ant-v4") == {("Ant-v4", "ours"): [[[1], [-2.5]]]}
    assert read("scores.csv", "Ant-v4")[1] == {"ours": {"Ant-v4": (-2.5, None, 1, False)}}


def test_dreamer_s_own_files_are_read():
    run = {"task": "dmc_cup_catch", "method": "dreamerv3", "seed": 0, "xs": [1e4, 2e4], "ys": [float("nan"), 9.5]}
    Path("dmc.json.gz").write_bytes(gzip.compress(json.dumps([run]).encode()))
    assert list(curves("dmc.json.gz", "dmc/ball_in_cup-catch").values()) == [[[[20_000], [9.5]]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task,step,return\nAnt-v4,1,many\n", "line 2 has 'many'"),
        ("task,step,return\nAnt-v4,1,2,5\n", "line 2 has more cells"),
        ("task,step,return,run\nAnt-v4,1,2,a\nAnt-v4,1,3,b\n", "line 3 repeats step 1"),
        ("task,step,return\nAnt-v4,1,2\n,2,3\n", "line 3 names no task"),
        ("task,step,return\nAnt-v3,1,2\n", "nothing for Ant-v4, Ant-v5"),
        ("task,step,return\nAnt,1,2\n", "could be Ant-v4 or Ant-v5"),
        ("task,step,return,Return\nAnt-v4,1,2,3\n", "a column twice"),
        ("x,y\n1,2\n", "no line of column names"),
    ],
)
def test_unclear_curves_are_refused(text, message):
    Path("paper.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read("paper.csv", "Ant-v4", "Ant-v5")


def test_ogbench_shows_success_beside_the_published_curves():
    data = {"dataset": "puzzle-3x3-play-singletask-task4-local"}
    write_run("qc", [-90], env="ogbench/puzzle-3x3-singletask-task4-v0", data=data)
    Path("runs/qc/metrics.csv").write_text("step,eval/return_mean,eval/success\n10,-90,0.75\n")
    Path("qc.csv").write_text("task,method,step,success\npuzzle-3x3-play-task4,QC,0,0\npuzzle-3x3-play-task4,QC,9,1\n")
    report = write_report("runs", "out", published="qc.csv")
    curves = [list(line.get_ydata()) for line in report.figures["curves_steps"].axes[0].lines]
    assert [0.75] in curves
    assert [0, 1] in curves
    assert report.tables["scores"].rows[0][1].mean == 0.75
    assert any("generated here" in note for note in report.notes)
