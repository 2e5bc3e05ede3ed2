"""Every implementation of `BatchedEnv` keeps the same promises."""

import pytest
import torch

from voltrl.core import EnvConfig
from voltrl.envs import BatchedEnv, make_envs
from voltrl.system.tree import leaves, map_tree

from support import differences

CONFIGS = {
    "gymnasium": EnvConfig("toy_envs:Counting-v0", {"observations": "dict"}, max_episode_steps=2),
    "procgen": EnvConfig("procgen/maze", max_episode_steps=2),
}
ALL, OUTER, MIDDLE = (torch.tensor(mask).bool() for mask in ([1, 1, 1], [1, 0, 1], [0, 1, 0]))


@pytest.fixture(params=CONFIGS)
def envs(request):
    with make_envs(CONFIGS[request.param], 3) as batch:
        assert isinstance(batch, BatchedEnv)
        yield batch


def test_tensors_come_out_with_a_row_for_each_copy(envs):
    envs.reset(ALL, [1, 2, 3])
    outcome = envs.step(envs.spec.random_actions(3), OUTER)
    shapes = [(3, *space.shape) for _, space in leaves(envs.spec.observation)]
    assert [tensor.shape for _, tensor in leaves(outcome.observation)] == shapes
    assert [(column.shape, column.dtype) for column in outcome[1:5]] == [
        ((3,), torch.float64),
        *[((3,), torch.bool)] * 3,
    ]
    assert (outcome.valid.tolist(), outcome.reward[1]) == (OUTER.tolist(), 0)


def test_a_copy_that_is_not_chosen_stands_still(envs):
    envs.reset(ALL, [1, 2, 3])
    envs.step(actions := envs.spec.random_actions(3), OUTER)
    assert envs.step(actions).truncated.tolist() == [True, False, True]
    assert (envs.is_running.tolist(), envs.step_count.tolist()) == (MIDDLE.tolist(), [2, 1, 2])
    assert envs.step(actions, MIDDLE).truncated.tolist() == MIDDLE.tolist()


def test_seeds_decide_episodes_and_tensors_stay_as_they_were_handed_out(envs):
    first = envs.reset(ALL, [1, 2, 3])
    kept = map_tree(torch.clone, first)
    envs.step(envs.spec.random_actions(3))
    assert differences(kept, envs.reset(ALL, [4, 5, 6]))
    assert differences(kept, first) == differences(kept, envs.reset(ALL, [1, 2, 3])) == []


def test_a_saved_batch_says_which_episodes_go_on(envs):
    envs.reset(OUTER, [1, 2])
    envs.step(actions := envs.spec.random_actions(3), OUTER)
    with make_envs(envs.config, 3) as other:
        other.load_state_dict(envs.state_dict())
        assert other.is_running.tolist() == OUTER.tolist()
        assert differences(*(each.step(actions, OUTER)._asdict() for each in (envs, other))) == []
