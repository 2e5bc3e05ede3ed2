import json
import subprocess
import sys
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import rich
from rich.console import Console
from scipy import stats

from voltrl.cli.main import run
from voltrl.errors import UserError
from voltrl.report import statistics, write_report
from voltrl.report.comparisons import compare
from voltrl.report.groups import group_runs
from voltrl.report.runs import read_runs

from support import HOSTILE, POINT, report_table, result, train, train_until, write_run


def grouped(**options):
    groups, notes = group_runs(read_runs([Path("runs")])[0], **options)
    return {(group.method, group.task): len(group.runs) for group in groups}, notes


def test_the_statistics_are_rliable_s():
    metrics = pytest.importorskip("rliable.metrics")
    first, second = (np.random.default_rng(n).integers(0, 9, (n, 3)) / 4 for n in (7, 5))  # runs by tasks, with ties
    assert statistics.interquartile_mean(first.T) == pytest.approx(metrics.aggregate_iqm(first))
    assert statistics.mean(first.T) == pytest.approx(metrics.aggregate_mean(first))
    assert statistics.probability_of_improvement(first.T, second.T) == pytest.approx(
        metrics.probability_of_improvement(first, second)
    )


def test_a_task_with_more_runs_does_not_sway_the_interquartile_mean():
    assert statistics.interquartile_mean([np.full(15, 90.0), np.full(5, 10.0)]) == pytest.approx(50)
    short, long = np.array([1.0, 7]), np.array([0.0, 2, 3, 9])
    assert statistics.interquartile_mean([short, long]) == pytest.approx(stats.trim_mean([*short, *short, *long], 0.25))


def test_a_profile_weighs_tasks_alike():
    shares = statistics.profile([np.array([1.0, 2, 3, 4]), np.array([2.0])], np.array([0, 1, 2, 4]))
    assert shares.tolist() == [1, (3 / 4 + 1) / 2, 1 / 4, 0]


def test_intervals_are_scipy_s_and_stratified():
    generator = np.random.default_rng(1)
    scores = [generator.normal(0, 1, 12), generator.normal(1, 2, 8)]

    def iqm(*tasks, axis):
        return stats.trim_mean(np.concatenate(tasks, axis), 0.25, axis)

    expected = stats.bootstrap(scores, iqm, method="percentile", rng=0).confidence_interval
    assert statistics.bootstrap(statistics.interquartile_mean, scores)[1:] == pytest.approx(expected, abs=0.05)
    assert statistics.bootstrap(statistics.mean, [np.zeros(3), np.full(3, 10.0)]) == (5, 5, 5)
    assert statistics.bootstrap(statistics.mean, [np.ones(1), np.zeros(1)]) == (0.5, None, None)


def test_the_statistics_of_many_seeds_need_little_memory():
    runs, steps = np.arange(300.0), np.arange(100.0)
    tracemalloc.start()
    chance = statistics.bootstrap(statistics.probability_of_improvement, [runs], [runs + 0.5])
    statistics.mean_curve([(steps, steps + run) for run in runs])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert chance.value == pytest.approx(299 / 600)
    assert peak < 50e6  # all resamples of all pairs would take 1.4 GB


def test_a_mean_curve_covers_only_what_every_seed_reached():
    grid, mean = statistics.mean_curve(
        [(np.array([1, 2, 4.0]), np.array([0, 2, 6.0])), (np.array([2, 3.0]), np.array([10, 20.0]))]
    )
    assert (grid.tolist(), mean.value.tolist(), mean.low.tolist(), mean.high.tolist()) == (
        [2, 3],
        [6, 12],
        [2, 4],
        [10, 20],
    )


def test_runs_are_grouped_by_the_settings_in_which_they_differ():
    for seed in range(2):
        for env, steps in (("A-v0", 5), ("B-v0", 6)):
            for lr in (0.1, 0.2):
                settings = {"model": {"lr": lr, "width": 3}, "env_steps": steps, "trainer": {"devices": seed + 1}}
                write_run(f"{seed}{env}{lr}", [1], seed, env=env, **settings)
    write_run("other", [1], experiment="gac", model={"lr": 0.5})
    groups, notes = grouped()
    assert groups == {("gac", "A-v0"): 1} | {(f"sac lr={lr}", env): 2 for lr in (0.1, 0.2) for env in ("A-v0", "B-v0")}
    assert notes == ["The runs of sac differ between tasks in env_steps."]
    groups, notes = grouped(ignore=["model.*", "env_steps"])
    assert groups["sac", "B-v0"] == 4
    assert "a seed more than once" in notes[0]
    with pytest.raises(UserError, match=r"Did you mean model\.lr"):
        grouped(ignore=["model.lrr"])
    with pytest.raises(UserError, match=r"Did you mean model\.lr"):
        grouped(ignore=["model.learning_rate"])


def test_a_debug_run_does_not_put_its_sizes_into_the_labels_of_real_runs():
    train("runs/trial", *POINT, "trainer.max_steps=2")
    assert [method for method, _ in grouped()[0]] == ["sac"]
    for lr in (0.1, 0.2):
        write_run(str(lr), [1], env="toy_envs:Point-v0", model={"lr": lr, "width": 256})
    assert [method for method, _ in grouped()[0]] == ["sac debug=tiny", "sac lr=0.1", "sac lr=0.2"]


def test_a_terminal_gets_aligned_tables_and_a_pipe_gets_markdown(monkeypatch, capsys):
    write_run("a", [1.5], experiment="[bold]my_sac")
    run(["report", "runs=runs", "out=out"])
    assert r"| A-v0 | \[bold\]my\_sac | 1 |" in capsys.readouterr().out
    monkeypatch.setattr(rich, "_console", Console(force_terminal=True, color_system=None, width=80))
    run(["report", "runs=runs", "out=out"])
    header, _, row = capsys.readouterr().out.splitlines()[1:4]
    assert row.split() == ["A-v0", "[bold]my_sac", "1", "7", "0", "1.50", "1.50"]
    assert (row.index("["), len(row.rstrip())) == (header.index("Method"), len(header.rstrip()))


@pytest.mark.parametrize(("commits", "labels"), [("ab", ["code=a", "code=b"]), ("aa", ["in new/", "in old/"])])
def test_a_changed_loss_is_told_apart_by_its_code_or_its_folder(commits, labels):
    for folder, commit in zip(("old", "new"), commits, strict=True):
        for seed in range(2):
            write_run(f"{folder}/{seed}", [1], seed, commit=commit)
    assert grouped() == ({(f"sac {label}", "A-v0"): 2 for label in labels}, [])


def test_what_follows_from_the_seed_or_is_unfinished_makes_no_method():
    for seed in range(2):
        data = {"env_steps": 9, "select_seed": seed}
        for origin in "AB":
            write_run(
                f"{origin}{seed}",
                [1],
                seed,
                "tuned",
                init_from=f"{origin}/x-seed_{seed}-abc{seed}ef/last.ckpt",
                data=data,
            )
        write_run(f"cold{seed}", [1], seed, commit="a")
        write_run(f"warm{seed}", [1], seed + 2, commit="a", init_from="weights.ckpt")
    write_run("retry", [1], finished=False, commit="b")
    tuned = {(f"tuned init_from={origin}/x-seed_*/last.ckpt", "A-v0"): 2 for origin in "AB"}
    assert grouped()[0] == {("sac", "A-v0"): 3, ("sac warm-started", "A-v0"): 2, **tuned}


def test_offline_the_dataset_is_a_part_of_the_task():
    for number, path in enumerate(["/a/one.npz", "/a/two.npz", "/b/two.npz"]):
        write_run(str(number), [1], data={"dataset": path})
    assert {task for _, task in grouped()[0]} == {
        f"A-v0 data.dataset={p}" for p in ("one.npz", "/a/two.npz", "/b/two.npz")
    }


def test_tasks_are_put_on_one_scale_and_one_that_a_method_lacks_stands_alone():
    for method, a, b in (("x", 30, 1), ("y", 20, 5)):
        write_run(f"{method}a", [a], experiment=method, ends=[10, 50])
        write_run(f"{method}b", [b], experiment=method, env="B-v0")
    write_run("xc", [7], experiment="x", env="C-v0")
    (both, alone), notes = compare(group_runs(read_runs([Path("runs")])[0])[0], "final")
    assert {name: np.ravel(scores).tolist() for name, scores in both.scores.items()} == {"x": [50, 0], "y": [25, 100]}
    assert (alone.tasks, list(alone.scores), alone.unit) == (["C-v0"], ["x"], "return")
    assert "B-v0 has no reference returns" in notes[0]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.usefixtures("figures")
def test_a_whole_report_with_names_that_are_not_plain():
    for seed, returns in enumerate([[0, 9, 1], [0, 1, 2], [0, 1, 6]]):
        write_run(f"{HOSTILE}{seed}", returns, seed, experiment=HOSTILE)
        write_run(f"plain{seed}", [0, 0, 2], seed, experiment="_plain")
    write_run("stopped", [0, 500], 3, experiment="_plain", finished=False)
    write_run("diverged", [float("nan")], 4, experiment="_plain")
    Path("runs/broken").mkdir()
    Path("runs/broken/config.yaml").write_text("[")
    Path("paper.csv").write_text("step,reward,seed\n0,1,1\n200,3,1\n0,3,2\n200,9,2\n")
    report = write_report("runs", "out", published="paper.csv")
    odd, plain = report_table("results")
    assert [odd[key] for key in ("Method", "Seeds", "Episodes", "Final")] == [f"'{HOSTILE}", "3", "7", "3.0"]
    assert float(odd["Best"]) == pytest.approx(17 / 3)
    assert [plain[key] for key in ("Seeds", "Unfinished", "Final", "Final low", "Best")] == [
        "3",
        "1",
        "2.0",
        "2.0",
        "2.0",
    ]
    assert [(row["X"], row["Probability"]) for row in report_table("improvement")] == [(f"'{HOSTILE}", "0.5")]
    lines = {
        tuple(np.nan_to_num(line.get_ydata(), nan=-1)): line.get_linestyle()
        for line in report.figures["curves_steps"].axes[0].lines
    }
    assert lines == {(0, 11 / 3, 3): "-", (0, 0, 2): "-", (0, 500): ":", (-1,): ":", (2, 6): "--"}
    assert report.figures["curves_time"].axes[0].lines[0].get_xdata().tolist() == pytest.approx([2 / 3, 4 / 3, 2])
    assert " _plain" in [text.get_text() for text in report.figures["profile"].legends[0].get_texts()]
    page = Page("out/index.html")
    assert "script" not in page.tags
    assert [source[:22] for source in page.sources] == ["data:image/png;base64,"] * 5
    for text in (
        f"{HOSTILE}2",
        "left out of the statistics: stopped",
        "statistics: diverged",
        "broken is left out",
        "of the final weights",
    ):
        assert text in page.text
    latex = r"=1+\textless{}script\textgreater{}alert(1)\textless{}∕script\textgreater{}"
    latex += r"\_\$x\textasciicircum{}\{\$\%\&\textbar{}\textbackslash{}input é"
    assert f"{latex} & $3$ & 7 & $0$ & $3.00\\ (1.00, 6.00)$" in Path("out/tables/results.tex").read_text()
    assert {line.replace("\\|", "").count("|") for line in Path("out/tables/runs.md").read_text().splitlines()[2:]} == {
        9
    }
    assert all(Path(f"out/figures/{name}.pdf").read_bytes()[:4] == b"%PDF" for name in report.figures)


def test_the_command_on_real_runs_replaces_only_its_own_files():
    train("runs/a", *POINT, "trainer.max_steps=12")
    train_until(11, "runs/b", *POINT, "seed=1")
    Path("out/figures").mkdir(parents=True)
    Path("out/figures/mine.png").write_text("mine")
    Path("out/index.html").write_text("mine")
    with pytest.raises(UserError, match="no report wrote"):
        run(["report", "runs=runs/b", "out=out"])
    Path("out/index.html").unlink()
    run(["report", "runs=[runs/a,runs/b]", "out=out", "weights=best", "ignore=[trainer.max_steps]"])
    assert [(row["Run"], row["Status"]) for row in report_table("runs")] == [("a", "finished"), ("b", "unfinished")]
    assert float(report_table("results")[0]["Final"]) == result("runs/a")["return_mean"]
    assert report_table("aggregates")[0]["IQM"] == report_table("results")[0]["Best"]
    first = read_runs([Path("runs/a")])[0][0]
    assert first.is_timed
    assert (
        0 < first.evaluations["minutes"][0] < first.evaluations["minutes"][1] <= result("runs/a")["wall_seconds"] / 60
    )
    run(["report", "runs=runs/b", "out=out"])
    assert {path.stem for path in Path("out/figures").iterdir()} == {"mine", "curves_steps", "curves_time"}
    for words, message in (
        (["runs=nowhere"], "no folder"),
        (["runs=out"], "no run under"),
        (["runs=runs", "weights=last"], "weights"),
    ):
        with pytest.raises(UserError, match=message):
            run(["report", "out=out", *words])


def test_the_report_command_imports_no_torch():
    code = "import sys, voltrl.cli.commands.report, voltrl.report.figures; sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", code]) == 0


def test_returns_stand_beside_the_baselines_and_a_method_that_is_no_better_is_named():
    blind = {"random": {"return_mean": 2.0}, "constant": {"return_mean": 6.5}}
    for name, returns, more in (("good", [1, 9], {"data_return": 4.0}), ("blind", [1, 6], {})):
        write_run(name, returns, experiment=name)
        Path("runs", name, "result.json").write_text(json.dumps(result(f"runs/{name}") | {"baselines": blind} | more))
    write_run("old", [1, 3], experiment="old")
    report = write_report("runs", "out")
    rows = {
        row["Method"]: [row[key] for key in ("Final", "Random", "Constant", "Data")]
        for row in report_table("baselines")
    }
    assert rows == {"good": ["9.0", "2.0", "6.5", "4.0"], "blind": ["6.0", "2.0", "6.5", ""]}
    assert "No better than random or constant actions: blind on A-v0." in report.notes
    lines = report.figures["curves_steps"].axes[0].lines
    assert {line.get_ydata()[0] for line in lines if len(set(line.get_ydata())) == 1} == {2.0, 6.5, 4.0}
