"""Files that other tools wrote, against figures that were worked out without our readers."""

import pytest

from support import SHARED, described, needs_real_files, read, result, train

pytestmark = needs_real_files


@pytest.mark.parametrize(
    ("name", "env", "steps", "episodes", "terminations", "mean_return"),
    [
        ("d4rl/hopper_medium-v2.hdf5", "Hopper-v4", 911, 2, 2, 1438.95),
        ("d4rl/hopper_medium.hdf5", "Hopper-v4", 524, 2, 2, 860.02),
        ("d4rl/hopper_medium_replay-v1.hdf5", "Hopper-v4", 49, 2, 2, 24.12),
        ("d4rl/hopper_random-v1.hdf5", "Hopper-v4", 50, 2, 2, 24.23),
        ("d4rl/halfcheetah_medium-v2.hdf5", "HalfCheetah-v4", 2000, 2, 0, 4774.75),
        ("d4rl/halfcheetah_medium.hdf5", "HalfCheetah-v4", 1898, 2, 1, 3986.30),
        ("d4rl/halfcheetah_medium_replay-v1.hdf5", "HalfCheetah-v4", 2000, 2, 0, -304.30),
        ("d4rl/halfcheetah_random-v1.hdf5", "HalfCheetah-v4", 2000, 2, 0, -299.68),
        ("d4rl/ant_medium_replay-v1.hdf5", "Ant-v4", 70, 2, 2, -42.80),
        ("d4rl/door-human-v0.hdf5", None, 300, 2, 1, 260.21),
        ("d4rl/door-human-v1.hdf5", None, 600, 2, 0, 375.28),
        ("d4rl/door-cloned-v1.hdf5", None, 400, 2, 0, -62.38),
        ("minari/D4RL/door/human-v2", "AdroitHandDoor-v1", 6729, 25, 0, 802.81),
        ("tdmpc2/mt30", None, 4000, 8, 0, 35.61),
    ],
)
def test_files_that_name_their_environment(name, env, steps, episodes, terminations, mean_return, capsys):
    facts = described(capsys, SHARED / name)
    assert (facts["steps"], facts["episodes"], facts["terminated"]) == (steps, episodes, terminations)
    command = ["experiment=qtransformer", f"data.dataset={SHARED / name}", "trainer.max_steps=2"]
    outcome = result(train("run", *command, "env.max_episode_steps=5"))
    assert (outcome["env"], outcome["updates"], outcome["score"] is None) == (env, 2, env is None)
    assert outcome["data_return"] == facts["return_mean"] == pytest.approx(mean_return, abs=0.01)


@pytest.mark.parametrize(
    ("name", "env", "steps", "episodes", "terminations", "mean_return"),
    [
        ("d3rlpy/pendulum_random_v1.1.0.h5", "Pendulum-v1", 99_500, 500, 0, -1223.62),
        ("d3rlpy/cartpole_v1.1.0.h5", "CartPole-v1", 99_866, 1582, 1448, 99_866 / 1582),
        ("demonstrations/sb2_pendulum.npz", "Pendulum-v1", 20_000, 100, 0, -149.9),
        ("demonstrations/imitation_pendulum.npz", "Pendulum-v1", 11_200, 56, 0, -189.40),
        ("demonstrations/cs285_hopper.pkl", "Hopper-v4", 2000, 2, 0, 3717.5),
        ("dreamer-episodes", None, 1000, 2, 0, 45.34),
        ("dreamer-episodes", "dmc/walker-walk", 1000, 2, 0, 45.34),
        ("tdmpc2/mt30", "mt30", 4000, 8, 0, 35.61),
        ("regenerated/hopper_expert_regenerated.hdf5", "Hopper-v4", 50_567, 56, 19, 3299.9),
    ],
)
def test_files_with_their_environment_given(name, env, steps, episodes, terminations, mean_return):
    found = read(SHARED / name, env)
    assert (found.steps, len(found.lengths), found.terminated.sum()) == (steps, episodes, terminations)
    assert found.returns.mean() == pytest.approx(mean_return, abs=0.05)
    assert abs(found.actions).max() <= (2 if env == "Pendulum-v1" else 1)
