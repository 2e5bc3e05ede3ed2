"""The recipes' targets on their real tasks, for one seed. docs/results.md has three. Run with `make test-slow`."""

import pytest

from voltrl.cli.main import run

from support import result

pytestmark = pytest.mark.slow


def final(*overrides):
    run(["train", "run_dir=run", "trainer.accelerator=cpu", *overrides])
    return result("run")


def test_qtransformer_beats_its_hopper_data():
    outcome = final("experiment=qtransformer")
    assert outcome["return_mean"] >= outcome["data_return"]


def test_qtransformer_swings_up_from_random_data():
    assert final("experiment=qtransformer_pendulum")["return_mean"] >= -300


def test_cloning_random_data_does_not():
    cloning = ["experiment=qtransformer_bc", "data.dataset=pendulum-random-local", "model.bins=16"]
    assert final(*cloning, "trainer.max_steps=10000")["return_mean"] < -1000


def test_sac_swings_up():
    assert final("experiment=sac")["return_mean"] >= -250
