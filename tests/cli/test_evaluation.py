"""Numbers that are not finite, episodes that never end, and signals that come while a run evaluates."""

import json
import math
from pathlib import Path

import pytest
import pytorch_lightning as pl

from voltrl.cli.main import run
from voltrl.errors import UserError
from voltrl.evaluation import playing as evaluation

from support import POINT, assert_same_run, callback, last_checkpoint, metrics, result, train

SPOILT = [("reward", "nan"), ("reward", "inf"), ("reward", "1e39"), ("observation", "nan"), ("observation", "-1e39")]


def spoilt(part, value):
    return ["env.id=toy_envs:Spoilt-v0", f"+env.kwargs.part={part}", f"+env.kwargs.value={value}"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), *POINT, "trainer.max_steps=1") / "checkpoints" / "last.ckpt"


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize(("part", "value"), SPOILT)
def test_a_value_that_float32_cannot_hold_reaches_no_file(checkpoint, part, value):
    run(["collect", "policy=random", "env.id=toy_envs:Point-v0", "steps=50", "out=p.hdf5"])
    commands = [
        ["train", "debug=tiny", "experiment=sac"],
        ["train", "debug=tiny", "experiment=ppo"],
        ["train", "debug=tiny", "experiment=qtransformer", "data.dataset=p.hdf5", "trainer.max_steps=1"],
        ["eval", f"ckpt_path={checkpoint}"],
        ["collect", "policy=random", "steps=50", "out=bad.hdf5"],
    ]
    for words in commands:
        with pytest.raises(UserError, match=f"Spoilt-v0 returned a non-finite {part} at step 3"):
            run([*words, *spoilt(part, value)])
    assert [path.name for path in Path().rglob("*") if path.suffix in (".ckpt", ".hdf5") or "result" in path.name] == [
        "p.hdf5"
    ]


def test_a_nan_is_not_cast_to_a_whole_number(monkeypatch):
    monkeypatch.setattr("toy_envs.Counting.step", lambda *_: (math.nan, 0.0, False, False, {}))
    with pytest.raises(UserError, match="non-finite observation at step 1"):
        run(
            [
                "collect",
                "policy=random",
                "env.id=toy_envs:Counting-v0",
                "+env.kwargs.observations=discrete",
                "steps=5",
                "out=a.h5",
            ]
        )


class InfiniteAtFirst(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.log("eval/mine", math.inf if trainer.global_step == 10 else -float(trainer.global_step))
        trainer.callbacks[1].latest["mine"] = math.nan


def test_an_infinite_score_is_never_the_best_and_result_json_is_strict():
    train(
        "run", *POINT, f"+callbacks.mine._target_={__name__}.InfiniteAtFirst", "callbacks.checkpoints.monitor=eval/mine"
    )
    assert last_checkpoint("run")["run"]["best"] == {"monitor": "eval/mine", "score": -20, "updates": 20}
    assert json.loads(Path("run/result.json").read_text(), parse_constant=pytest.fail)["mine"] is None


def test_an_episode_without_a_time_limit_is_cut_and_reported(monkeypatch, capsys):
    monkeypatch.setattr(evaluation, "MAX_LENGTH", 40)
    train("run", "experiment=sac", "env.id=toy_envs:Endless-v0", "trainer.max_steps=1")
    assert (result("run")["returns"], result("run")["episodes_cut"]) == ([40, 40], 2)
    assert metrics("run")[-1]["eval/episodes_cut"] == "2"
    assert "2 of those episodes were cut short" in capsys.readouterr().out
    train(
        "run",
        "experiment=sac",
        "env.id=toy_envs:Endless-v0",
        "callbacks.evaluation.max_length=7",
        "trainer.max_steps=2",
    )
    for words, length in (([], 7), (["max_length=50"], 50)):
        run(["eval", "ckpt_path=run/checkpoints/last.ckpt", "run_dir=evaluated", *words])
        assert (result("evaluated")["returns"], result("evaluated")["episodes_cut"]) == ([length] * 2, 2)


def test_a_time_limit_above_the_cap_is_played_out(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_LENGTH", 40)
    train("run", "experiment=sac", "env.id=toy_envs:Endless-v0", "env.max_episode_steps=60", "trainer.max_steps=1")
    assert (result("run")["returns"], result("run")["episodes_cut"]) == ([60, 60], 0)


def stop_in_evaluation(update, *words, rank=0):
    with pytest.raises(SystemExit) as stop:
        train("run", *words, *callback("StallAt", update=update, rank=rank))
    Path("stalling").unlink()
    saved = last_checkpoint("run")
    assert (stop.value.code, saved["global_step"], saved["run"]["owes_evaluation"]) == (143, update, True)


STALLING, NO_LIMIT = "env.id=toy_envs:Stalling-v0", "env.max_episode_steps=null"


@pytest.mark.parametrize(
    ("words", "updates"),
    [
        (["experiment=sac", "trainer.max_steps=24"], (10, 20, 24)),
        (["experiment=sac", "env_steps=40"], (20,)),
        (["experiment=dreamer", NO_LIMIT, "trainer.max_steps=12"], (10, 12)),
        (["experiment=ddcpg", NO_LIMIT], (10, 30)),
    ],
)
def test_a_signal_stops_an_evaluation_and_the_resumed_run_plays_it_again(words, updates):
    for update in updates:
        stop_in_evaluation(update, STALLING, *words)
    assert_same_run(train("straight", STALLING, *words), train("run", STALLING, *words))


def test_the_last_evaluation_of_a_budget_of_rollouts_is_played_again():
    words = ["experiment=ppo", STALLING, NO_LIMIT, "env_steps=150"]
    stop_in_evaluation(result(train("straight", *words))["updates"], *words)
    assert_same_run("straight", train("run", *words))


def test_a_signal_to_a_rank_that_has_no_episode_to_play_stops_the_other():
    words = ["experiment=sac", STALLING, "trainer.devices=2", "callbacks.evaluation.episodes=1", "trainer.max_steps=12"]
    stop_in_evaluation(10, *words, rank=1)
    assert_same_run(train("straight", *words), train("run", *words))


def test_a_signal_stops_a_video():
    words = ["experiment=sac", STALLING, "video=true", "callbacks.evaluation.max_length=2", "trainer.max_steps=2"]
    stop_in_evaluation(2, *words)
    assert not list(Path("run/media").iterdir())
    assert (train("run", *words) / "media/eval-00000002.mp4").exists()


def test_an_evaluation_that_is_no_longer_due_is_not_played():
    stop_in_evaluation(10, "experiment=sac", STALLING)
    train("run", "experiment=sac", STALLING, "data.eval_every=7")
    assert [int(row["step"]) for row in metrics("run") if "eval/return_mean" in row] == [14, 21, 28, 30]
