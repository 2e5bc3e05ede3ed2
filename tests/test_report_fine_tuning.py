"""Fine-tuning starts with an evaluation of its weights, and a report draws it after its offline run."""

import pytest

from voltrl.report import write_report

from support import assert_same_run, metrics, report_table, result, train, train_until, write_run


def test_the_weights_are_evaluated_before_the_first_update():
    task = ["data.dataset=pendulum-random-local", "env.max_episode_steps=10"]
    offline = train("offline", "experiment=td3bc", *task, "trainer.max_steps=2")
    command = ["experiment=td3bc_finetune", "init_from=offline/checkpoints/last.ckpt", "trainer.max_steps=4"]
    tuned = train("tuned", *command)
    first = metrics(tuned)[0]
    assert (first["step"], first["env_steps"]) == ("0", "0")
    assert float(first["eval/return_mean"]) == result(offline)["return_mean"]
    assert metrics(offline)[0]["step"] != "0"
    train_until(2, "stopped", *command)
    assert_same_run(tuned, train("stopped", *command))


@pytest.mark.parametrize(
    ("file", "start"), [("last.ckpt", 30), ("best.ckpt", 20), ("weights/update-00000010.ckpt", 10)]
)
def test_a_report_draws_it_after_its_offline_run_and_not_as_a_rival(file, start):
    data = {"dataset": "log.npz"}
    write_run("iql", [1, 3, 2], experiment="iql", data=data)
    write_run("bc", [1, 1, 1], experiment="bc", data=data)
    origin = f"/moved/runs/iql/checkpoints/{file}"
    write_run("tuned", [5, 9], experiment="iql_finetune", data=data | {"env_steps": 9}, init_from=origin)
    report = write_report("runs", "out")
    (axes,) = report.figures["curves_steps"].axes
    (line,) = (line for line in axes.lines if list(line.get_ydata()) == [5, 9])
    assert list(line.get_xdata()) == [start + 10, start + 20]
    assert [(row["X"], row["Y"]) for row in report_table("improvement")] == [("iql", "bc")]
    scores = report.tables["scores"]
    best = [name for name, cell in zip(scores.columns[1:], scores.rows[0][1:], strict=True) if cell.is_best]
    assert (best, scores.columns[-1]) == (["iql"], "iql_finetune (fine-tuned)")
