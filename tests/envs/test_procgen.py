import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from voltrl.cli.main import run
from voltrl.core import EnvConfig
from voltrl.core.policy import RandomPolicy
from voltrl.data import RolloutDataModule
from voltrl.data.online import OnlineDataModule
from voltrl.envs import env_spec, make_envs
from voltrl.envs.batched.pools import PoolEnvs
from voltrl.envs.scores import normalized_score
from voltrl.envs.suites import procgen_levels as procgen
from voltrl.errors import UserError
from voltrl.evaluation import evaluate
from voltrl.evaluation.filming import read_mp4

from support import assert_same_run, metrics, result, saved_rollouts, train, train_until

COINRUN = EnvConfig("procgen/coinrun")


def first_frames(config, seeds):
    with make_envs(config, len(seeds)) as envs:
        return [frame.tobytes() for frame in envs.reset(torch.ones(len(seeds), dtype=torch.bool), list(seeds)).numpy()]


def test_all_sixteen_games_play_at_both_difficulties():
    frames = set()
    for game in procgen._GAMES:
        for difficulty in ("easy", "hard"):
            with make_envs(EnvConfig(f"procgen/{game}", difficulty=difficulty, max_episode_steps=3)) as envs:
                (episode,) = evaluate(RandomPolicy(envs.spec), envs, 1)
            assert episode.first_observation.shape == (3, 64, 64)
            frames.add(episode.first_observation.tobytes())
    assert len(procgen._GAMES) == 16
    assert len(frames) > 24


def test_levels_are_those_asked_for_and_unseen_ones_are_others():
    levels = [first_frames(replace(COINRUN, start_level=number, num_levels=1), [0])[0] for number in (5, 6, 7)]
    training = replace(COINRUN, start_level=5, num_levels=3)
    assert set(first_frames(training, range(30))) == set(levels)
    unseen = procgen.unseen_levels(training)
    assert unseen.start_level == 8
    assert len(set(first_frames(unseen, range(30))) - set(levels)) == 30


def test_a_seed_decides_its_episode_whatever_runs_beside_it():
    every_level = replace(COINRUN, num_levels=0)
    first, second, third = first_frames(every_level, [1, 2, 2**32 - 1])
    assert first_frames(every_level, [2**32 - 1, 1]) == [third, first]
    assert len({first, second, third}) == 3


def test_ranks_and_runs_get_seeds_of_their_own(monkeypatch):
    monkeypatch.setattr("voltrl.system.distributed.world_size", lambda: 2)
    frames = []
    for seed, rank in ((0, 0), (0, 1), (1, 0), (0, 0)):
        monkeypatch.setattr("voltrl.system.distributed.rank", lambda rank=rank: rank)
        data = RolloutDataModule(replace(COINRUN, num_levels=0), seed=seed)
        data.trainer = SimpleNamespace(lightning_module=SimpleNamespace(policy=lambda: RandomPolicy(env_spec(COINRUN))))
        data.num_envs = 4
        OnlineDataModule.setup(data, "fit")
        data._make_collector([])
        frames += [frame.tobytes() for frame in data._collector.step(random=True).observation.numpy()]
    assert len(set(frames)) == 6
    assert frames[:2] == frames[6:]


def test_a_time_out_truncates_and_nothing_resets_by_itself():
    only, stand_still = torch.tensor([True]), torch.tensor([4])
    with make_envs(EnvConfig("procgen/maze", num_levels=0)) as envs:
        start = envs.reset(only, [0])
        outcomes = [envs.step(stand_still) for _ in range(500)]
        assert [outcome.truncated[0] for outcome in outcomes] == [False] * 499 + [True]
        assert not outcomes[-1].terminated[0]
        assert np.array_equal(outcomes[-1].observation, start)
        with pytest.raises(UserError, match="has ended"):
            envs.step(stand_still)


def test_no_rollout_holds_a_reset_pseudo_step():
    """On one level, every step after an ending must be a first frame, and no other step of starpilot is."""
    sizes = ["data.length=400", "data.num_envs=2", "trainer.max_steps=1", "env.max_episode_steps=null"]
    folder = train("run", "experiment=dcpg", "env.id=procgen/starpilot", "env.num_levels=1", *sizes)
    rollout = saved_rollouts(folder)[0]["rollouts"][0]
    is_first = (rollout["observation"] == rollout["observation"][0, 0]).flatten(2).all(-1)
    assert is_first.sum() > 4
    assert is_first[:, 1:].equal(~rollout["continues"][:, :-1])


def test_a_run_reports_both_splits_repeats_itself_and_resumes_exactly(capsys):
    settings = ["experiment=ppo", "env.id=procgen/fruitbot", "env.max_episode_steps=60", "trainer.max_steps=6"]
    settings += ["callbacks.evaluation.episodes=6"]
    folder = train("run", *settings, "video=true")
    assert_same_run(folder, train("same", *settings))
    outcome, logged = result(folder), metrics(folder)[-1]
    unseen, training = outcome["returns"], outcome["training_levels"]["returns"]
    assert (len(unseen), len(training)) == (6, 6)
    assert unseen != training
    assert outcome["return_mean"] == np.mean(unseen)
    assert outcome["return_median"] == np.median(unseen)
    assert outcome["value"]["return"] == float(logged["eval/training_levels/return_mean"]) == np.mean(training)
    assert float(logged["eval/generalization_gap"]) == np.mean(training) - np.mean(unseen)
    assert read_mp4(folder / "media" / "eval-00000006.mp4")[0].std() > 10

    run(["eval", "ckpt_path=run/checkpoints/last.ckpt", "run_dir=evaluated", "seed=0"])
    assert all(result("evaluated")[key] == outcome[key] for key in ("returns", "training_levels", "score"))

    train_until(3, "stopped", *settings)
    assert_same_run(folder, train("stopped", *settings))
    assert "bit-identical" not in capsys.readouterr().out


@pytest.mark.parametrize("num_levels", [1, 0])
def test_the_result_is_on_unseen_levels_if_there_are_any(num_levels, monkeypatch):
    """Here an episode pays its level's number."""
    step = PoolEnvs.step

    def telling(envs, actions, mask=None):
        outcome, indices = step(envs, actions, mask), np.arange(len(envs))
        info = envs._pools[-1].simulator.step(actions.numpy(), indices)[4]
        return outcome._replace(reward=torch.tensor(info["level_seed"] * 1.0))

    monkeypatch.setattr(PoolEnvs, "step", telling)
    sizes = ["env.max_episode_steps=1", "trainer.max_steps=1", f"env.num_levels={num_levels}"]
    outcome = result(train("run", "experiment=ppo", *sizes))
    assert min(outcome["returns"]) > 0
    assert outcome.get("training_levels", {}).get("returns") == ([0, 0] if num_levels else None)


def test_scores_are_min_max_normalised():
    assert normalized_score(7.5, COINRUN) == 50
    assert normalized_score(35, EnvConfig("procgen/starpilot", difficulty="hard")) == 100
    assert normalized_score(35, EnvConfig("procgen/starpilot", difficulty="extreme")) is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"id": "procgen/coinrum"}, "no game coinrum. Did you mean coinrun"),
        ({"difficulty": "memory"}, "no env.difficulty=memory"),
        ({"difficulty": "exploration"}, "env.difficulty.*exploration"),
        ({"num_levels": -1}, "numbered from 0"),
        ({"num_levels": 0, "start_level": 4}, "no effect"),
        ({"frame_stack": 4}, "env.frame_stack=null"),
        ({"max_episode_steps": 1001}, "ends after 1000 steps"),
        ({"kwargs": {"num_levels": 5}}, "set with env.num_levels"),
        ({"id": "CartPole-v1", "num_levels": 5}, "env.num_levels is for Procgen"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        make_envs(replace(COINRUN, **settings))


def test_a_missing_package_or_qt_is_named(monkeypatch):
    class WithoutQt:  # EnvPool's module imports, and fails when one of its classes is asked for
        @property
        def ProcgenEnvSpec(self):
            raise ImportError("EnvPool Procgen requires the system Qt 5 runtime on Linux.")

    monkeypatch.setitem(sys.modules, "envpool.procgen", WithoutQt())
    with pytest.raises(UserError, match="apt install libqt5gui5"):
        make_envs(COINRUN)
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(UserError, match=r"-m pip install 'envpool>="):
        make_envs(COINRUN)
