"""One task of every suite that the docs name. The expected shapes and rewards come from each suite's own docs."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

from voltrl.core import EnvConfig, Policy
from voltrl.envs import make_envs
from voltrl.envs.suites import robotics
from voltrl.errors import UserError
from voltrl.evaluation import evaluate
from voltrl.system.tree import leaves, map_tree

STEPS = 6
KITCHEN_TASKS = {"bottom burner": (2,), "top burner": (2,), "light switch": (2,), "slide cabinet": (1,)}
KITCHEN_TASKS |= {"hinge cabinet": (2,), "microwave": (1,), "kettle": (7,)}


def with_goal(size, goal):
    return {"observation": (size,), "achieved_goal": goal, "desired_goal": goal}


# Each task has the shape of its observations, the shape of its actions, and whether it reports success.
TASKS = {
    "Pendulum-v1": ((3,), (1,), False),
    "Hopper-v4": ((11,), (3,), False),
    "Ant-v5": ((105,), (8,), False),
    "LunarLander-v3": ((8,), (), False),
    "dmc/cheetah-run": ((17,), (6,), False),
    "metaworld/drawer-open": ((39,), (4,), True),
    "procgen/bigfish": ((3, 64, 64), (), False),
    "FetchPush-v4": (with_goal(25, (3,)), (4,), True),
    "HandReach-v3": (with_goal(63, (15,)), (20,), True),
    "HandManipulateBlock-v1": (with_goal(61, (7,)), (20,), True),
    "FrankaKitchen-v1": (with_goal(59, KITCHEN_TASKS), (9,), False),
    "AdroitHandDoor-v1": ((39,), (28,), True),
    "PointMaze_UMaze-v3": (with_goal(4, (2,)), (2,), True),
    "AntMaze_UMaze-v5": (with_goal(105, (2,)), (8,), True),
}


class Scripted(Policy):
    """Plays `rule(observation)`. By default it holds one action."""

    def __init__(self, spec, rule=None):
        super().__init__(spec)
        self.rule = rule

    def forward(self, step, state, *, explore):
        if self.rule:
            action = self.rule(step["observation"]).clamp(-1, 1)
        elif self.spec.action.shape:
            action = torch.full((len(step), *self.spec.action.shape), 0.5)
        else:
            action = torch.ones(len(step), dtype=torch.long)
        return step.set("action", action), state


def play(name, episodes=1, rule=None, **settings):
    with make_envs(EnvConfig(name, **{"max_episode_steps": STEPS, "action_repeat": 1} | settings)) as envs:
        return evaluate(Scripted(envs.spec, rule), envs, episodes, keep_steps=True)


def flat(observations):
    return np.hstack([np.reshape(array, (len(array), -1)) for _, array in leaves(observations)])


@pytest.mark.parametrize("name", TASKS)
def test_a_task_plays_and_its_episode_does_not_depend_on_the_one_before(name):
    if name == "LunarLander-v3" and sys.version_info >= (3, 14):
        pytest.importorskip("Box2D", reason="Box2D has no wheel for this Python")
    observation_shape, action_shape, has_success = TASKS[name]
    first, second = play(name, 2)
    assert (first.length, first.is_cut, first.success is not None) == (STEPS, False, has_success)
    assert map_tree(lambda array: tuple(array.shape[1:]), first.observations) == observation_shape
    assert first.actions.shape == (STEPS, *action_shape)
    seen = flat(second.observations)
    assert not np.array_equal(seen[0], seen[-1])
    assert not np.array_equal(seen, flat(first.observations))
    (alone,) = play(name, range(1, 2))  # a resumed run replays its open episodes in new environments
    np.testing.assert_array_equal(flat(alone.observations), seen)
    assert list(alone.rewards) == list(second.rewards)


@pytest.mark.parametrize(
    ("name", "reward_at"),
    [
        ("FetchPushDense-v4", np.negative),
        ("HandReachDense-v3", np.negative),
        ("PointMaze_UMazeDense-v3", lambda distance: np.exp(-distance)),
        ("AntMaze_UMazeDense-v5", lambda distance: np.exp(-distance)),
    ],
)
def test_a_dense_reward_follows_the_distance_to_the_goal(name, reward_at):
    (episode,) = play(name)
    distances = np.linalg.norm(episode.observations["achieved_goal"] - episode.observations["desired_goal"], axis=1)
    np.testing.assert_allclose(episode.rewards[:-1], reward_at(distances[1:]), rtol=1e-4)


def pick_and_place(observation):
    """Open the gripper, lower it over the block, close it, and carry the block to the goal."""
    state = observation["observation"]
    to_block, opening = state[:, 6:9], state[:, 9:11].sum(1, keepdim=True)
    is_over, is_around = (to_block[:, :axes].norm(dim=1, keepdim=True) < 0.015 for axes in (2, 3))
    move = torch.where(is_over, to_block, to_block + torch.tensor([0, 0, 0.06]))
    move = torch.where(is_around & (opening < 0.052), observation["desired_goal"] - observation["achieved_goal"], move)
    return torch.cat([10 * move, torch.where(is_around, -1.0, 1.0)], 1)


def test_fetch_carries_its_block_to_the_goal():
    solved = play("FetchPickAndPlace-v4", 3, pick_and_place, max_episode_steps=None)
    assert [(episode.length, episode.success) for episode in solved] == [(50, 1)] * 3
    assert [(episode.rewards[0], episode.rewards[-1]) for episode in solved] == [(-1, 0)] * 3


def test_the_kitchen_takes_the_tasks_of_a_dataset_and_its_arm_obeys():
    tasks = ["microwave", "kettle", "light switch", "slide cabinet"]
    (episode,) = play("FrankaKitchen-v1", kwargs={"tasks_to_complete": tasks})
    assert set(episode.observations["desired_goal"]) == set(tasks)
    angles = np.asarray(episode.observations["observation"])[:, :7]
    np.testing.assert_allclose(angles[0], [0.148, -1.768, 1.844, -2.477, 0.260, 0.713, 1.595], atol=0.005)
    assert (angles[-1] > angles[0] + 0.05).all()  # each joint was given a positive velocity


def test_the_joint_helpers_agree_with_mujoco_on_every_type_of_joint():
    import mujoco

    robotics.prepare("FetchReach-v4", None)
    from gymnasium_robotics.utils import mujoco_utils

    kinds = {"free": 7, "ball": 4, "slide": 1, "hinge": 1}
    bodies = "".join(f'<body><joint name="{kind}" type="{kind}"/><geom size="1"/></body>' for kind in kinds)
    model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{bodies}</worldbody></mujoco>")
    data = mujoco.MjData(model)
    data.qpos[:] = np.arange(model.nq)
    for kind, size in kinds.items():
        assert mujoco_utils.get_joint_qpos(model, data, kind).tolist() == data.joint(kind).qpos.tolist()
        assert len(data.joint(kind).qpos) == size
    mujoco_utils.set_joint_qpos(model, data, "slide", -1)
    assert data.qpos.tolist() == [*range(11), -1, 12]
    assert isinstance(mujoco.mjtJoint.mjJNT_HINGE, mujoco._enums.mjtJoint)  # other packages see MuJoCo as it was


OWN_TASK = """
from gymnasium_robotics.envs.fetch.reach import MujocoFetchReachEnv

class Mine(MujocoFetchReachEnv):
    pass
"""
EACH_IN_A_NEW_PROCESS = """
import json, multiprocessing, sys
import gymnasium
from voltrl.core import EnvConfig
from voltrl.envs import make_envs

def build(settings):
    assert "gymnasium_robotics" not in sys.modules
    with make_envs(EnvConfig(**settings)) as envs:
        return envs.spec.action.size, "mujoco" in sys.modules

gymnasium.register("Mine-v0", "mine:Mine")
with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
    print(json.dumps(pool.map(build, json.loads(sys.argv[1]), chunksize=1)))
"""


def test_every_way_to_name_a_robotics_task_works_in_a_new_process():
    Path("mine.py").write_text(OWN_TASK)
    kitchen = "gymnasium_robotics.envs.franka_kitchen:KitchenEnv"  # Minari's datasets give this entry point
    cases = [
        ({"id": "Pendulum-v1"}, [1, False]),
        ({"id": "FetchReach-v4"}, [4, True]),
        ({"id": "gymnasium_robotics:HandReach-v3"}, [20, True]),
        ({"id": "FrankaKitchen-v1", "entry_point": kitchen}, [9, True]),
        ({"id": "Mine-v0"}, [4, True]),
    ]
    command = [sys.executable, "-c", EACH_IN_A_NEW_PROCESS, json.dumps([settings for settings, _ in cases])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [expected for _, expected in cases]


def test_any_robotics_id_asks_for_the_extra_when_it_is_missing(monkeypatch):
    robotics.prepare("FetchReach-v4", None)
    names = [
        name
        for name, spec in gymnasium.registry.items()
        if str(spec.entry_point).startswith("gymnasium_robotics") and ".envs.mujoco." not in spec.entry_point
    ]
    assert len(names) > 200
    monkeypatch.setitem(sys.modules, "gymnasium_robotics", None)
    for name in names:
        monkeypatch.delitem(gymnasium.registry, name)
        with pytest.raises(UserError, match=r"pip install .*robotics"):
            make_envs(name)


@pytest.mark.parametrize(("old", "new"), [("FetchReach-v1", "FetchReach-v4"), ("HandReach-v0", "HandReach-v3")])
def test_a_version_that_needs_mujoco_py_names_its_successor(old, new):
    with pytest.raises(UserError, match=f"mujoco-py.*env.id={new}"):
        make_envs(old)
