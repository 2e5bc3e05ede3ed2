"""The recipes' targets on their real tasks, for one seed. docs/recipes.md has three. Run with `make test-slow`."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from voltrl.cli.main import run
from voltrl.core import EnvConfig
from voltrl.evaluation.baselines import measure_baselines

from support import ROOT, command, metrics, read, result

pytestmark = pytest.mark.slow
CLAIMS = re.findall(r"^def (\w+)\(trial: Trial\)", (ROOT / "benchmarks/claim_rows.py").read_text("utf-8"), re.MULTILINE)


def final(*overrides):
    run(["train", "run_dir=run", "trainer.accelerator=cpu", *overrides])
    return result("run")


@pytest.mark.parametrize("name", CLAIMS)
def test_a_paper_s_claim_holds_and_its_control_fails(name):
    subprocess.run([sys.executable, ROOT / "benchmarks/claims.py", "--seeds", "20", name], check=True)


def test_qtransformer_swings_up_from_random_data():
    assert final("experiment=qtransformer_pendulum")["return_mean"] >= -300


def test_cloning_random_data_does_not():
    cloning = ["experiment=qtransformer_bc", "data.dataset=pendulum-random-local", "model.bins=16"]
    assert final(*cloning, "trainer.max_steps=10000")["return_mean"] < -1000


def test_tdmpc2_swings_up_the_cartpole():
    assert final("experiment=tdmpc2")["return_mean"] >= 750


def test_tdmpc2_hour_nears_the_published_return_on_walker():
    assert final("experiment=tdmpc2_hour")["return_mean"] >= 900


def test_tdmpc2_learns_a_task_that_terminates():
    assert final("experiment=tdmpc2", "env.id=InvertedPendulum-v5")["return_mean"] >= 900


def test_tdmpc2_nears_the_best_of_its_data_on_every_task():
    outcome, data = final("experiment=tdmpc2_multitask"), read("mt3-scripted-local")
    for number, task in enumerate(outcome["tasks"].values()):
        returns = np.sort(data.returns[data.tasks == number])
        assert task["return_mean"] >= 0.8 * returns[-len(returns) // 10 :].mean()


def test_dreamer_balances_the_pole():
    assert final("experiment=dreamer")["return_mean"] >= 400


def test_dreamer_v1_swings_up():
    assert final("experiment=dreamer_v1")["return_mean"] >= -300


@pytest.mark.parametrize("experiment", ["dreamer_pixels", "dreamer_v1_pixels"])
def test_dreamer_beats_every_constant_action_and_every_constant_image_on_cartpole(experiment):
    """A model that follows only the cart would pass. The claim `pixels` is the test of predicting a pole."""
    outcome = final(f"experiment={experiment}")
    assert outcome["return_mean"] >= 2 * outcome["baselines"]["random"]["return_mean"]
    assert outcome["return_mean"] >= 1.2 * outcome["baselines"]["constant"]["return_mean"]
    errors = {name: float(value) for name, value in metrics("run")[-1].items()}
    assert errors["dream/image_reconstruction_error"] < 0.75 * errors["dream/image_constant_error"]
    for kind in ("error", "error_last"):
        assert errors[f"dream/image_open_loop_{kind}"] < errors[f"dream/image_repeat_{kind}"]


def test_dcpg_beats_every_constant_action_on_its_training_levels():
    """On unseen levels, this small recipe does not."""
    blind = measure_baselines(EnvConfig("procgen/coinrun", num_levels=8), 100)
    assert final("experiment=dcpg")["training_levels"]["return_mean"] >= blind["constant"]["return_mean"] + 2


@pytest.mark.parametrize("experiment", ["daac", "ppg", "dcpg", "ddcpg"])
def test_its_family_reaches_a_goal_that_only_the_camera_shows(experiment):
    """Without the camera, SAC returns about 8."""
    assert final(f"experiment={experiment}", "env.id=voltrl/Reach-v0", "env_steps=204800")["return_mean"] >= 12


def test_ppo_balances_the_pole():
    assert final("experiment=ppo", "env.id=CartPole-v1", "env_steps=98304")["return_mean"] >= 475


def test_gac_swings_up_and_its_reward_teaches_a_new_policy():
    assert final("experiment=gac")["return_mean"] >= -250
    transfer = ["init_from=run/reward.pt", "model.reward_stop=0", "seed=10", "run_dir=new", "trainer.accelerator=cpu"]
    run(["train", "experiment=gac", *transfer])
    assert result("new")["return_mean"] >= -350


def test_gac_learns_nothing_good_from_random_demonstrations():
    run(["collect", "policy=random", "env.id=Pendulum-v1", "steps=2000", "out=random.hdf5"])
    assert final("experiment=gac", "data.dataset=random.hdf5")["return_mean"] < -800


def test_the_example_td3_swings_up():
    assert final("experiment=td3", f"--config-dir={ROOT / 'examples'}")["return_mean"] >= -300


def test_the_example_iql_reaches_the_level_of_its_data():
    outcome = final("experiment=iql", f"--config-dir={ROOT / 'examples'}")
    assert outcome["return_mean"] >= 0.9 * outcome["data_return"]


@pytest.mark.parametrize(
    "recipe",
    [
        "experiment=sac_pixels",
        "experiment=ppo env.id=voltrl/Reach-v0 env_steps=204800",
        "experiment=qtransformer_language data.dataset=reach-scripted-local trainer.max_steps=1500",
    ],
)
def test_a_goal_that_only_the_camera_shows_is_reached(recipe):
    """Without the camera, SAC returns about 8."""
    assert final(*recipe.split(), "callbacks.evaluation.episodes=100")["return_mean"] >= 13


def test_qtransformer_follows_instructions_also_in_new_words():
    """This downloads the sentence model, so it runs outside the tests' sealed environment."""
    training = command("train", "experiment=qtransformer_language", "run_dir=run")
    subprocess.run(training, check=True, env={**os.environ, "HF_HUB_OFFLINE": "0"})
    for name, setting in {"shuffled": "shuffled=true", "unseen": "wordings=unseen"}.items():
        run(["eval", "ckpt_path=run/checkpoints/last.ckpt", f"+env.kwargs.{setting}", f"run_dir={name}"])
    assert result("run")["return_mean"] >= 0.8
    assert result("shuffled")["return_mean"] < 0.42 < 0.6 < result("unseen")["return_mean"]


def test_recurrent_ppo_recalls_a_cue_which_plain_ppo_cannot():
    cue = ["experiment=ppo", "env.id=voltrl/Cue-v0", "env_steps=61440"]
    assert final(*cue, "model.recurrent=true")["return_mean"] >= 0.9
    run(["train", *cue, "run_dir=plain"])
    assert result("plain")["return_mean"] < 0.4


def test_sac_swings_up():
    assert final("experiment=sac")["return_mean"] >= -250
