"""dm_control and Meta-World."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from voltrl.core import EnvConfig, Policy
from voltrl.envs import env_spec, make_envs
from voltrl.envs.suites.dmc import EXTRA_TASKS, suite
from voltrl.envs.task_sets import tasks_of
from voltrl.evaluation import evaluate
from voltrl.evaluation.result import summarize

FIRST = torch.tensor([True])


def test_the_80_tasks_have_the_published_order_and_shapes():
    groups = [(3, 24, 6), (1, 17, 6), (2, 6, 2), (1, 6, 1), (1, 3, 1), (4, 5, 1), (1, 8, 2), (1, 9, 2), (2, 12, 2)]
    groups += [(1, 24, 5), (2, 15, 4), (2, 24, 6), (4, 17, 6), (1, 15, 4), (2, 8, 3), (1, 8, 2), (1, 3, 1), (50, 39, 4)]
    tasks = env_spec("mt80").tasks
    assert [(task.spec.feature_size, task.spec.action.size) for task in tasks] == [
        g[1:] for g in groups for _ in range(g[0])
    ]
    assert [task.spec.episode_length for task in tasks] == [500] * 30 + [100] * 50
    assert [tasks[n].name for n in (18, 30, 65, 79)] == [
        "dmc/hopper-hop",
        *(f"metaworld/{n}" for n in ("assembly", "reach", "hand-insert")),
    ]
    assert tasks_of(EnvConfig("mt30")) == tasks_of(EnvConfig("mt80"))[:30]


def test_a_step_is_two_of_dm_control_s_in_its_own_order():
    simulator, action = suite.load("walker", "walk", {"random": 3}), np.linspace(-1, 1, 6, dtype=np.float32)
    simulator.reset()
    steps = [simulator.step(action) for _ in range(2)]
    with make_envs("dmc/walker-walk") as envs:
        envs.reset(FIRST, [3])
        outcome = envs.step(torch.tensor(action[None]))
    expected = np.hstack([steps[1].observation[key] for key in ("orientations", "height", "velocity")])
    np.testing.assert_allclose(outcome.observation[0], expected, rtol=1e-6)
    assert outcome.reward[0].item() == pytest.approx(steps[0].reward + steps[1].reward)


@pytest.mark.parametrize("name", ["dmc/reacher-three-hard", "dmc/cup-spin", "metaworld/push", "Pendulum-v1"])
def test_a_seed_decides_an_episode_that_ends_at_the_time_limit(name):
    with make_envs(EnvConfig(name, max_episode_steps=7, action_repeat=3)) as envs:
        episodes = []
        for seed in (1, 2, 1):
            start = envs.reset(FIRST, [seed])
            outcomes = [envs.step(torch.full((1, envs.spec.action.size), 0.5)) for _ in range(3)]
            episodes.append(np.concatenate([start, *(outcome.observation for outcome in outcomes)]).tolist())
            assert [(o.terminated[0], o.truncated[0]) for o in outcomes] == [(False, False)] * 2 + [(False, True)]
    assert episodes[0] == episodes[2] != episodes[1]
    assert envs.spec.episode_length == 3


def physics(heights=(), qvel=None, **methods):
    positions = {(body, "z"): height for body, height in dict(heights).items()}
    speeds = type("Speeds", (), {"__getitem__": lambda *_: qvel})()
    named = SimpleNamespace(data=SimpleNamespace(xpos=positions, qvel=speeds))
    return SimpleNamespace(named=named, **{name: lambda value=value: value for name, value in methods.items()})


LOW_BACK_FOOT = {"torso": 1.2, "ffoot": 1.3, "bfoot": 0.6}


@pytest.mark.parametrize(
    ("task", "state", "reward"),
    [
        ("walker walk_backwards", physics(torso_height=0.6, torso_upright=0, horizontal_velocity=-0.5), 0.2 * 3.5 / 6),
        ("walker run_backwards", physics(torso_height=1.3, torso_upright=1, horizontal_velocity=-6), 4.75 / 6),
        ("cheetah run_backwards", physics(speed=-2), 0.25),
        ("cheetah run_front", physics(LOW_BACK_FOOT, speed=3), 2.3 / 5 * 3.5 / 6),
        ("cheetah run_back", physics(LOW_BACK_FOOT, speed=-1), 1 / 6),
        ("cheetah jump", physics({"torso": 1.0, "ffoot": 1.4, "bfoot": 0.2}, speed=0.75), (5.5 + 1) / 12),
        ("hopper hop_backwards", physics(height=0.7, speed=-0.5), 0.5),
        ("hopper hop_backwards", physics(height=0.5, speed=-2), 0),
        ("ball_in_cup spin", physics(qvel=[0, 6], in_target=0, ball_to_target=[0.15, 0.2]), 2.5 / 3),
        ("ball_in_cup spin", physics(qvel=[0, 6], in_target=1, ball_to_target=[0, 0]), 0),
        ("pendulum spin", physics(angular_velocity=np.array([-4.5])), 0.5),
    ],
)
def test_the_extra_tasks_pay_worked_rewards(task, state, reward):
    assert EXTRA_TASKS[tuple(task.split())]().task.get_reward(state) == pytest.approx(reward)


def test_the_extra_tasks_models_and_starts():
    assert EXTRA_TASKS["walker", "walk_backwards"]().physics.named.model.geom_size["floor", 0] == 500
    reacher = EXTRA_TASKS["reacher", "three_hard"]()
    reacher.reset()
    with reacher.physics.reset_context():
        reacher.physics.data.qpos[:] = [0, np.pi / 3, -np.pi / 3]
    np.testing.assert_allclose(reacher.physics.named.data.geom_xpos["finger"][:2], [0.225, 0.09 * np.sin(np.pi / 3)])
    np.testing.assert_allclose(np.degrees(reacher.physics.model.jnt_range[1:]), [[-80, 80]] * 2)
    assert reacher.physics.named.model.geom_size["target", 0] == 0.015
    cup = EXTRA_TASKS["ball_in_cup", "spin"]()
    cup.task.random.seed(0)
    assert 0.8 < np.mean([cup.reset() and cup.physics.in_target() for _ in range(60)]) < 1


class Reach(Policy):
    """Moves the hand straight to the goal, which are the first and the last three values."""

    def forward(self, step, state, *, explore):
        action = 10 * (step["observation"][:, -4:] - step["observation"][:, :4].roll(1, 1)).roll(-1, 1)
        return step.set("action", action), state


def test_meta_world_reports_success_at_the_last_step_and_scores_by_it():
    for limit, success in ((200, 1), (4, 0)):
        with make_envs(EnvConfig("metaworld/reach", max_episode_steps=limit), 2) as envs:
            summary = summarize(evaluate(Reach(envs.spec), envs, 3), envs.config)
        assert (summary["success"], summary["score"]) == (success, 100 * success)
