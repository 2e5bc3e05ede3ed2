"""The table of scores, and the settings that shape a report."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from voltrl.cli.main import run
from voltrl.errors import UserError
from voltrl.report import figures, write_report, writing
from voltrl.report.figures import looks_for

import shortcuts
from support import HOSTILE, report_table, write_run


def offline_run(experiment, dataset, seed, final, env="Hopper-v4", ends=(100, 300), **sections):
    name = f"{experiment}-{Path(dataset).stem}-{seed}-{len(list(Path().glob('runs/*')))}"
    write_run(name, [500, final], seed, experiment, env, ends=ends, data={"dataset": dataset}, **sections)


@pytest.fixture
def paper():
    for seed in range(3):
        offline_run("iql", "hopper-medium-v2", seed, 200 + 20 * seed)
        offline_run("bc", "hopper-medium-v2", seed, 150)
        offline_run("iql", "/data/mine.hdf5", seed, 120)
        offline_run("bc", "/data/mine.hdf5", seed, 130 + 2 * seed)
        offline_run("iql", "swing", seed, -200 - seed, "Pendulum-v1", None)
        offline_run("bc", "swing", seed, -900, "Pendulum-v1", None)


@pytest.fixture
def tables_only(monkeypatch):
    """Drawing takes most of a report's time."""
    monkeypatch.setattr(writing, "_draw", lambda *_: ({}, {}, []))


def report(*settings):
    run(["report", "runs=runs", "out=out", *settings])
    return Path("out/tables/scores.md").read_text(encoding="utf-8").splitlines()[2:]


def test_the_table_is_as_papers_print_it(paper):
    assert report() == [
        "| Dataset | bc | iql |",
        "| --- | --: | --: |",
        "| hopper-medium-v2 | 25.0 ± 0.0 | **60.0 ± 10.0** |",
        "| mine.hdf5 | **16.0 ± 1.0** | 10.0 ± 0.0 |",
        "| swing (raw return) | -900.0 ± 0.0 | **-201.0 ± 1.0** |",
        "| Average of the scores | 20.5 | **35.0** |",
    ]
    first = {"Dataset": "hopper-medium-v2", "bc": "25.0", "bc std": "0.0", "iql": "60.0", "iql std": "10.0"}
    assert report_table("scores")[0] == first


def test_an_online_method_in_a_dataset_s_row_is_marked(tables_only):
    offline_run("iql", "hopper-medium-v2", 0, 200)
    write_run("sac", [300], env="Hopper-v4", ends=(100, 300))
    assert report()[::2] == ["| Dataset | iql | sac (online) |", "| hopper-medium-v2 | 50.0 | **100.0** |"]


def test_a_method_that_lacks_a_row_has_no_average(paper, tables_only):
    offline_run("fql", "hopper-medium-v2", 0, 290)
    lines = report("order=[fql]")
    assert lines[2].startswith("| hopper-medium-v2 | **95.0** |")
    assert lines[-1] == "| Average of the scores |  | 20.5 | **35.0** |"


def test_the_latex_compiles_whatever_the_names_are(paper, tables_only):
    offline_run(HOSTILE.replace("∕", ""), "[x]_%.npz", 0, 290)
    write_report("runs", "out")
    tables = "\n\n".join(rf"\input{{{path}}}" for path in Path("out/tables").glob("*.tex"))
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{tables}\end{{document}}"
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"], input=b"", capture_output=True
    )
    assert done.returncode == 0, done.stdout.decode(errors="replace")
    assert r"& $\mathbf{60.0 \pm 10.0}$ \\" in Path("out/tables/scores.tex").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "text",
    [
        "dataset,CQL\nhopper-medium,70.5 ± 2\nwalker2d-medium,80\nAverage,75\n",
        "\ufeffDataset, CQL, CQL std\r\nhopper-medium-v2, 70.5, 2\r\n\r\nwalker2d-medium-v2,80,\r\n",
        "CQL;dataset\n70.5±2;hopper-medium\n80;walker2d-medium\n",
        "task,method,score,std\nhopper-medium-v2,CQL,70.5,2\nwalker2d-medium-v2,CQL,80",
    ],
)
def test_published_columns_are_marked(paper, tables_only, text, capsys):
    Path("corl.csv").write_text(text, encoding="utf-8", newline="")
    lines = report("published=corl.csv", "labels={hopper-medium-v2:Hopper}")
    assert lines[0] == "| Dataset | bc | iql | CQL (published) |"
    assert lines[2] == "| Hopper | 25.0 ± 0.0 | 60.0 ± 10.0 | **70.5 ± 2.0** |"
    assert "No run is on walker2d-medium" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dataset;CQL\nhopper-medium;70,5\n", "is '70,5'"),
        ("dataset,CQL\nhopper-medium,70,5\n", "more cells"),
        ("dataset,CQL\nhopper-medium,high\n", "CQL on hopper-medium is 'high'"),
        ("dataset,CQL\nhopper-medium,1\nhopper-medium-v2,2\n", "twice"),
        ("dataset,CQL\nant-medium,1\nhopper-medium-v0,1\n", "has nothing for hopper-medium-v2"),
    ],
)
def test_unclear_published_scores_are_refused(paper, text, message):
    Path("corl.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        report("published=corl.csv")


def test_our_own_table_can_be_another_report_s_published_one(paper, tables_only, capsys):
    report()
    shutil.copy("out/tables/scores.csv", "earlier.csv")
    assert report("published=earlier.csv")[4].count("**-201.0 ± 1.0**") == 2
    assert "On swing, the table has the return and no normalised score" in capsys.readouterr().out


def test_any_column_can_be_ranked_and_either_way():
    for name, returns, successes in (("a", [1, 9], (0.9, 0.2)), ("b", [1, 2], (0.1, 0.7)), ("c", [3], ())):
        write_run(name, returns, experiment=name, ends=[0, 10])
        rows = "".join(f"{step},{step},{value}\n" for step, value in enumerate(successes, 1))
        Path(f"runs/{name}/metrics.csv").write_text(f"step,env_steps,eval/success\n{rows}")
    outcome = write_report("runs", "out", metric="success")
    axes = outcome.figures["curves_steps"].axes[0]
    assert (axes.get_ylabel(), axes.lines[0].get_ydata().tolist()) == ("success", [0.9, 0.2])
    assert "Not evaluated, and left out of the statistics: c." in outcome.notes
    assert "| A-v0 | 0.20 | **0.70** |  |" in outcome.tables["scores"].markdown()
    assert report_table("improvement")[0]["X"] == "b"
    assert "| A-v0 | **0.20** | 0.70 |  |" in report("metric=eval/success", "lower_is_better=true")
    assert (report_table("improvement")[0]["X"], report_table("results")[1]["Best"]) == ("a", "0.1")
    with pytest.raises(UserError, match="Did you mean eval/success"):
        report("metric=eval/succes")


def test_a_caption_and_a_note_stay_text(tables_only):
    write_run("a", [1], experiment="clear\x1b[2J")
    Path("runs/a/metrics.csv").write_text('step,env_steps,"<b>[x](y)\n*z*"\n1,1,3\n')
    write_run("ring\x07", [1], finished=False)
    outcome = write_report("runs", "out", metric="<b>[x](y)\n*z*")
    text = Path("out/tables/results.md").read_text()
    assert text.startswith(r"The mean \<b\>\[x\](y) \*z\* over seeds")
    assert "\x1b" not in text
    assert "Unfinished, and left out of the statistics: ring ." in outcome.notes


def test_an_edited_table_is_not_replaced(tables_only):
    write_run("a", [1])
    report()
    Path("out/tables/scores.tex").write_text("tidied for the paper")
    with pytest.raises(UserError, match=r"tables/scores\.tex"):
        report()
    assert Path("out/tables/scores.tex").read_text() == "tidied for the paper"


def test_a_report_of_the_first_format_is_replaced(tables_only):
    write_run("a", [1])
    Path("out").mkdir()
    Path("out/index.html").write_text("an earlier report")
    Path("out/report.json").write_text(json.dumps({"voltrl_report": {"format": 1, "files": ["index.html"]}}))
    report()
    assert "A-v0" in Path("out/index.html").read_text(encoding="utf-8")


def test_labels_order_and_size_reach_the_tables_and_the_figures():
    for experiment, rate in (("sac", 0.00123456), ("sac", 0.1), ("td3bc", 0.1)):
        write_run(f"{experiment}{rate}", [1], experiment=experiment, optimizers={"all": {"lr": rate}})
    assert report()[0] == "| Task | sac lr=0.00123 | sac lr=0.1 | td3bc |"
    labels = "labels={td3bc: TD3+BC (ours, é), 'sac lr=0.1':'Fast: 1', sac:SAC}"
    assert report(labels, "order=[td3bc,Fast: 1]")[0] == "| Task | TD3+BC (ours, é) | Fast: 1 | SAC lr=0.00123 |"
    assert report("labels.sac=1.10")[0].startswith("| Task | 1.10 lr=0.00123 |")
    with shortcuts.figures():
        drawn = write_report("runs", "out", labels={"td3bc": "Ours"}, order=["Ours"], figsize=(3.25, 2.5)).figures
    assert {tuple(figure.get_size_inches()) for figure in drawn.values()} == {(3.25, 2.5)}
    assert drawn["curves_steps"].legends[0].get_texts()[0].get_text() == " Ours"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("labels={iqll:IQL}", "Did you mean iql"),
        ("labels={iql:bc}", "gives 2 things the name bc"),
        ("labels=IQL", "as pairs"),
        ("order=[cql]", "The methods are: bc; iql"),
        ("figsize=[600,400]", "inches"),
    ],
)
def test_wrong_names_and_sizes_are_refused(paper, setting, message):
    with pytest.raises(UserError, match=message):
        report(setting)


@pytest.mark.usefixtures("figures")
def test_another_script_is_drawn_or_its_font_is_named(monkeypatch):
    write_run("a", [1])
    monkeypatch.setattr(figures, "_WIDE_FONTS", ())
    assert "No font has の," in write_report("runs", "out", labels={"sac": "Жの"}).notes[-1]
    monkeypatch.setattr(figures, "_WIDE_FONTS", ("STIXGeneral",))  # this comes with matplotlib, and has that hiragana
    assert "font" not in json.dumps(write_report("runs", "out", labels={"sac": "Жの"}).notes)
    assert b"STIXGeneral" in Path("out/figures/curves_steps.pdf").read_bytes()


def test_no_two_of_many_methods_look_alike():
    assert len({tuple(look.values()) for look in looks_for([*map(str, range(84))]).values()}) == 84


def test_a_run_from_before_a_setting_existed_is_the_same_method():
    data = {"_target_": "voltrl.data.ReplayDataModule", "env_steps": 9}
    write_run("old", [1], 0, data=data)
    write_run("new", [3], 1, data=data | {"n_step": 1}, objective="eval/return_mean")
    assert report()[2] == "| A-v0 (raw return) | **2.00 ± 1.41** |"
