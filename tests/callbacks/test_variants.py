import pytest

from voltrl.cli.main import run
from voltrl.errors import UserError

from support import differences, learned_state, metrics, result, train

SAC = ("experiment=sac", "trainer.max_steps=10", "callbacks.evaluation.max_length=20")
KEY = "callbacks.evaluation.variants"


def test_each_variant_is_played_as_that_task_would_be(capsys):
    folder = train("run", *SAC, "+env.kwargs.g=9", f"{KEY}={{moon:{{kwargs:{{g:1.6}}}},same:{{}}}}")
    assert "in the variant moon" in capsys.readouterr().out
    run(["eval", "ckpt_path=run/checkpoints/last.ckpt", "seed=0", "+env.kwargs.g=1.6", "run_dir=moon"])
    variants, row = result(folder)["variants"], metrics(folder)[-1]
    assert variants["moon"]["returns"] == result("moon")["returns"] != result(folder)["returns"]
    assert variants["same"]["returns"] == result(folder)["returns"]
    assert float(row["eval/moon/return_mean"]) == result("moon")["return_mean"]
    assert differences(learned_state(folder), learned_state(train("plain", *SAC, "+env.kwargs.g=9"))) == []


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ("{moon:{g:1.6}}", r"there is no env.g. For the constructor, write \{kwargs"),
        ("{car:{id:MountainCarContinuous-v0}}", "variants.car must have the task's spaces"),
        ("{info:{}}", "other than training_levels and info"),
    ],
)
def test_a_wrong_variant_is_refused_before_training(variants, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train("run", *SAC, f"{KEY}={variants}")
    assert not (tmp_path / "run").exists()
