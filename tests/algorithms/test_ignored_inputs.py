import numpy as np
import pytest
import torch

import voltrl
from voltrl.algorithms.fql import FQL
from voltrl.algorithms.qtransformer import QTransformer
from voltrl.core import Box, Spec
from voltrl.errors import UserError

from support import train

SMALL = ("data.dataset=pendulum-random-local", "model.width=8", "trainer.max_steps=4", "model.ignored_inputs=[2]")


@pytest.mark.parametrize("settings", [("experiment=qc",), ("experiment=fql",), ("experiment=qtransformer_bc",)])
def test_a_saved_policy_responds_to_every_input_but_the_ignored_one(settings, capsys):
    policy = voltrl.load_policy(train("run", *settings, *SMALL) / "checkpoints" / "last.ckpt")
    assert "positions [2] of the vector" in "".join(capsys.readouterr())

    def actions(change):
        policy.reset()
        torch.manual_seed(0)
        return policy.act(np.random.default_rng(0).normal(size=(64, 3)) + change)

    assert [np.array_equal(actions(0), actions(change)) for change in 5 * np.eye(3)] == [False, False, True]


@pytest.mark.parametrize("kind", [FQL, QTransformer])
def test_a_position_past_the_vector_is_refused(kind):
    with pytest.raises(UserError, match=r"model.ignored_inputs=\[1, 3\] must lie below 3"):
        kind(Spec(Box((3,)), Box.unit(1)), width=8, ignored_inputs=[3, 1])


def test_ignoring_does_not_turn_standardising_on():
    folder = train("run", "experiment=fql", *SMALL, "model.standardize=false")
    assert not voltrl.load_policy(folder / "checkpoints" / "last.ckpt").encoder.scale.is_fitted
