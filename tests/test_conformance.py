"""The promises that every experiment keeps. A new experiment is covered by adding its YAML file.

VOLTRL_TEST_CONFIG_DIR adds the experiments of a folder outside voltrl.
"""

import os
from contextlib import nullcontext
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import voltrl
from voltrl.cli.config.compose import CONFIGS, run_with_config
from voltrl.cli.config.rules import settle_budget
from voltrl.cli.run.fit import build_experiment
from voltrl.cli.run.plan import settle_env, with_types
from voltrl.export import export_policy
from voltrl.testing import Conformance
from voltrl.testing.runs import assert_exports

from shortcuts import figures
from support import (
    ROOT,
    assert_same_run,
    callback,
    differences,
    metrics,
    probes,
    result,
    train,
    train_until,
)

FOLDERS = [CONFIGS, ROOT / "examples", *map(Path, filter(None, [os.environ.get("VOLTRL_TEST_CONFIG_DIR")]))]
ALL = {}
for folder in FOLDERS:
    for path in sorted(folder.glob("experiment/*.yaml")):
        name = f"{folder.name}_{path.stem}" if path.stem in ALL else path.stem
        ALL[name] = [f"experiment={path.stem}", *[f"--config-dir={folder.absolute()}"] * (folder != CONFIGS)]
PUBLISHED = [name for name in ALL if name.endswith(("_paper", "_mt30", "_mt80"))]
LAPTOP = [name for name in ALL if name not in PUBLISHED]
PROCGEN = ["daac", "dcpg", "ddcpg", "ppg", "ppo"]
"""These play a quicker task here. `on_procgen` is held to the same promises on their own."""
CASES = {name: [*ALL[name], *["env.id=CartPole-v1"] * (name in PROCGEN)] for name in LAPTOP}
CASES["dreamer_offline"] += ["env.id=Pendulum-v1", "callbacks.evaluation.max_length=10"]
for name in ("gac", "gac_hour"):
    CASES[name].append("env.max_episode_steps=40")  # its callbacks play and measure three kinds of episodes
for name in ("sac", "qtransformer", "qtransformer_finetune", "ppo_robot", "ppo_go1", "sac_robot", "rlpd"):
    CASES[name].append("callbacks.evaluation.max_length=15")  # or they mostly evaluate
CASES["tdmpc2_multitask"].append("model.iterations=1")  # exporting unrolls the planner
CASES["dqn_her"] += ["data.n_step=3", "data.prioritized=true", "data.capacity=100"]  # it is overwritten on the way
CASES["sac_sampling"] = ["experiment=sac", "data.n_step=3", "data.prioritized=true"]
CASES["plan2explore"].append("callbacks.evaluation.max_length=10")
CASES["on_procgen"] = ["experiment=ddcpg"]
for name in ("qc", "qtransformer_ogbench"):  # tests/data/test_ogbench.py has their own task
    CASES[name] += ["data.dataset=crossing-scripted-local", "model.chunk=3", "callbacks.evaluation.max_length=10"]
CASES["bc_flow"] = ["experiment=bc", "model.flow=true", "model.chunk=3", "data.dataset=crossing-scripted-local"]
for name in ("fql", "qtransformer"):
    CASES[f"{name}_chunks_online"] = [
        f"experiment={name}_finetune",
        "model.chunk=3",
        "data.dataset=crossing-scripted-local",
    ]
OTHER_TASKS = [name for name in LAPTOP if name.endswith(("_hopper", "_pendulum", "_pixels", "_atari", "_atari100k"))]
VARIANTS = [*OTHER_TASKS, "daac", "dcpg", "ppg", "ppo", "on_procgen", "dreamer_v1", "qtransformer_bc"]
VARIANTS += ["dreamer_offline", "tdmpc2_multitask", "ppo_robot", "ppo_go1", "sac_robot", "rlpd"]
VARIANTS += ["qtransformer_language", "qtransformer_stitching", "sac_sampling", "td3", "examples_iql", "plan2explore"]
VARIANTS += ["bc", "iql", "td3bc", "fql", "dqn", "iql_finetune", "td3bc_finetune", "fql_finetune"]
VARIANTS += ["qc", "qtransformer_ogbench", "bc_flow", "fql_chunks_online", "qtransformer_chunks_online"]
VARIANTS += ["tdmpc2_hour", "gac_hour"]
"""Another case with a new task or loss. CI gives each one short test, and their other tests count as slow."""
SLOW = ["dreamer_atari100k", "dreamer_v1_pixels", "qtransformer_pendulum", "qtransformer_stitching", "fql_finetune"]
SLOW += ["ppo_go1", "qtransformer_ogbench", "bc_flow", "fql_chunks_online", "gac_hour"]
"""Variants whose parts all occur in other cases. CI only builds these."""
ON_CAMERA = ["sac", "ppo", "ddcpg", "qtransformer", "tdmpc2", "dreamer", "gac"]
"""Each family's test on a camera and joints runs in CI, and those of its other methods count as slow."""
ALSO_ON_CAMERA = ["daac", "ppg", "dcpg", "qtransformer_bc", "qtransformer_finetune", "dreamer_v1"]
ALSO_ON_CAMERA += ["bc", "iql", "td3bc", "fql"]
EVALUATED_ONCE = "data.eval_every=1000"


def cases(names, slow):
    return [pytest.param(name, marks=pytest.mark.slow if name in slow else ()) for name in names]


class TestRecipes(Conformance):
    def recipes(self):
        return ALL

    def cases(self):
        return [
            pytest.param(words, id=name, marks=[pytest.mark.slow] * (name in VARIANTS)) for name, words in CASES.items()
        ]

    @pytest.fixture(scope="class")
    @classmethod
    def straight(cls, experiment, tmp_path_factory):
        with figures():
            return train(tmp_path_factory.mktemp("straight"), *experiment, *callback("Probe"))

    @pytest.mark.slow
    def test_exports_to_onnx(self, straight):
        """tests/test_export.py runs such files."""
        assert_exports(straight, "onnx")

    @pytest.mark.slow
    def test_float16_runs_on_the_cpu(self, experiment, straight, monkeypatch):
        self.test_mixed_precision_runs_with_its_losses_in_float32(experiment, straight, "16-mixed", "cpu", monkeypatch)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * n.endswith(("_mt30", "_mt80"))) for n in ALL]
)
def test_composes_and_builds_at_full_size(name):
    built = []

    def build(config, given):
        settle_budget(config, given)
        built.extend(build_experiment(settle_env(with_types(config), given)))

    is_large = name in ("dreamer_pixels_paper", "dreamer_atari100k")  # 166 million weights to draw
    with torch.device("meta") if is_large else nullcontext():
        run_with_config("train", [*ALL[name], *["model.text_encoder=words"] * name.endswith("_language")], build)
    model, data = built
    assert model.policy().spec == data.spec
    assert model.optimizations()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * name.endswith(("_mt30", "_mt80", "_pixels_paper", "_v1_paper")))
        for name in PUBLISHED
        if name.startswith(("tdmpc2", "dreamer"))
    ],
)
def test_a_published_recipe_that_needs_no_download_when_tiny_runs(name):
    outcome = result(train("run", f"experiment={name}", "trainer.max_steps=2", "callbacks.evaluation.episodes=1"))
    assert outcome["episodes"] == {"mt30": 30, "mt80": 80}.get(outcome["env"], 1)
    assert 0 <= outcome["score"] < 5


@pytest.mark.parametrize("name", cases(VARIANTS, slow=SLOW))
def test_a_variant_resumes_exactly_and_exports(name):
    updates = 2 if name in OTHER_TASKS else 12  # a method with phases goes through them all
    settings = [*CASES[name], f"trainer.max_steps={updates}", EVALUATED_ONCE, "callbacks.evaluation.max_length=10"]
    straight = train("straight", *settings)
    assert result(straight)["return_mean"] == float(metrics(straight)[-1]["eval/return_mean"])
    train_until(updates // 2, "run", *settings)
    assert_same_run(straight, train("run", *settings))
    assert_exports(straight, "pt2")


@pytest.mark.parametrize("name", cases(ON_CAMERA + ALSO_ON_CAMERA, slow=ALSO_ON_CAMERA))
def test_a_camera_and_joints_train_resume_on_two_ranks_load_and_export(name):
    has_data = name.startswith(("qtransformer", "gac", "bc", "iql", "td3bc", "fql"))
    settings = [*ALL[name], "env.id=voltrl/Reach-v0", "env.max_episode_steps=8", "trainer.max_steps=14"]
    settings += ["data.dataset=reach-scripted-local", "data.generated_steps=200"] * has_data
    settings += ["model.mpc=false"] * (name == "tdmpc2") + ["data.eval_every=14"]
    first, second = probes(straight := train("straight", *settings, "trainer.devices=2", *callback("Probe")))
    assert differences(first["weights"], second["weights"]) == []
    assert any(weight.ndim == 4 for weight in first["weights"].values())
    train_until(9, "run", *settings, "trainer.devices=2")
    assert_same_run(straight, train("run", *settings, "trainer.devices=2"))
    policy, env = voltrl.load_policy("run/checkpoints/last.ckpt"), gymnasium.make("voltrl.envs.tasks:voltrl/Reach-v0")
    observation, inputs = env.reset(seed=0)[0], export_policy(policy, "policy.pt2", batch_size=1)["inputs"]
    given = {key: torch.ones(of["shape"], dtype=getattr(torch, of["dtype"])) for key, of in inputs.items()}
    given |= {f"observation_{key}": torch.from_numpy(part[None]) for key, part in observation.items()}
    exported, actions = torch.export.load("policy.pt2").module(), []
    for act in (lambda: policy.act(observation), lambda: exported(*given.values())[0][0].numpy()):
        torch.manual_seed(0)
        actions.append(act())
    np.testing.assert_allclose(*actions, atol=1e-5)
