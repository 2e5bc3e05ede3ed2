"""The promises that every experiment keeps. A new experiment is covered by adding its YAML file.

VOLTRL_TEST_CONFIG_DIR adds the experiments of a folder outside voltrl.
"""

import math
import os
from contextlib import nullcontext
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import voltrl
from voltrl.checkpoint.format import read_checkpoint
from voltrl.cli.config.compose import CONFIGS, run_with_config
from voltrl.cli.config.rules import settle_budget
from voltrl.cli.main import run
from voltrl.cli.run.fit import build_experiment
from voltrl.cli.run.plan import settle_env, with_types
from voltrl.core import Text
from voltrl.export import export_policy
from voltrl.system.tree import map_tree
from voltrl.training.metrics import Means

from shortcuts import figures
from support import (
    ROOT,
    assert_same_run,
    callback,
    differences,
    last_checkpoint,
    learned_state,
    metrics,
    needs_gpu,
    needs_two_gpus,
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
CASES["gac"].append("env.max_episode_steps=40")  # its callbacks play and measure three kinds of episodes
for name in ("sac", "qtransformer", "qtransformer_finetune", "ppo_robot", "ppo_go1", "sac_robot", "rlpd"):
    CASES[name].append("callbacks.evaluation.max_length=15")  # or they mostly evaluate
CASES["tdmpc2_multitask"].append("model.iterations=1")  # exporting unrolls the planner
CASES["dqn_her"] += ["data.n_step=3", "data.prioritized=true", "data.capacity=100"]  # it is overwritten on the way
CASES["sac_sampling"] = ["experiment=sac", "data.n_step=3", "data.prioritized=true"]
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
VARIANTS += ["qtransformer_language", "qtransformer_stitching", "sac_sampling", "td3", "examples_iql"]
VARIANTS += ["bc", "iql", "td3bc", "fql", "dqn", "iql_finetune", "td3bc_finetune", "fql_finetune"]
VARIANTS += ["qc", "qtransformer_ogbench", "bc_flow", "fql_chunks_online", "qtransformer_chunks_online"]
"""Another case with a new task or loss. CI gives each one short test, and their other tests count as slow."""
SLOW = ["dreamer_atari100k", "dreamer_v1_pixels", "qtransformer_pendulum", "qtransformer_stitching", "fql_finetune"]
SLOW += ["ppo_go1", "qtransformer_ogbench", "bc_flow", "fql_chunks_online"]
"""Variants whose parts all occur in other cases. CI only builds these."""
ON_CAMERA = ["sac", "ppo", "ddcpg", "qtransformer", "tdmpc2", "dreamer", "gac"]
"""Each family's test on a camera and joints runs in CI, and those of its other methods count as slow."""
ALSO_ON_CAMERA = ["daac", "ppg", "dcpg", "qtransformer_bc", "qtransformer_finetune", "dreamer_v1"]
ALSO_ON_CAMERA += ["bc", "iql", "td3bc", "fql"]
CUDA, EVALUATED_ONCE = "trainer.accelerator=cuda", "data.eval_every=1000"
HALF_TYPES = (torch.bfloat16, torch.float16)


def cases(names, slow):
    return [pytest.param(name, marks=pytest.mark.slow if name in slow else ()) for name in names]


@pytest.fixture(scope="module", params=cases(CASES, slow=VARIANTS))
def experiment(request):
    return CASES[request.param]


@pytest.fixture(scope="module")
def straight(experiment, tmp_path_factory):
    """The uninterrupted run that the others are held to."""
    with figures():
        return train(tmp_path_factory.mktemp("straight"), *experiment, *callback("Probe"))


@pytest.fixture(scope="module")
def two_ranks(experiment, tmp_path_factory):
    return train(tmp_path_factory.mktemp("two"), *experiment, "trainer.devices=2", *callback("Probe"))


def assert_exported_acts_alike(policy, inputs, task):
    """On a batch of two, which is not the size that was traced."""
    spec = policy.reads if task is None else policy.spec.tasks[task].spec
    given = {name: torch.ones(2, *of["shape"][1:], dtype=getattr(torch, of["dtype"])) for name, of in inputs.items()}
    names = iter(given)

    def observed(space):
        name = next(names)
        if not isinstance(space, Text):
            return given[name].numpy()
        given[name] = torch.from_numpy(policy.embed(["left", "right"]))
        return ["left", "right"]

    observation, exported = map_tree(observed, spec.observation), torch.export.load("policy.pt2").module()
    torch.manual_seed(0)
    expected = policy.act(observation, task=task)
    torch.manual_seed(0)
    np.testing.assert_allclose(exported(*given.values())[0], expected, atol=1e-4)


def assert_exports(folder, suffix):
    """tests/test_export.py runs the ONNX files."""
    policy = voltrl.load_policy(folder / "checkpoints" / "last.ckpt")
    torch.manual_seed(0)
    for weight in policy.parameters():  # or a planner's candidates nearly tie, and rounding chooses among them
        weight.add_(0.1 * torch.randn_like(weight))
    task = 0 if policy.spec.tasks else None
    inputs = export_policy(policy, f"policy.{suffix}", task=task)["inputs"]
    assert {array["shape"][0] for array in inputs.values()} == {"batch"}
    if suffix == "pt2":
        assert_exported_acts_alike(policy, inputs, task)


def evaluated_at(folder):
    return [int(row["step"]) for row in metrics(folder) if "eval/return_mean" in row]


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


def test_leaves_a_complete_run_folder(straight):
    for name in ("config.yaml", "checkpoints/best.ckpt", "media/learning_curve.png"):
        assert (straight / name).stat().st_size > 0
    keys = {"experiment", "env", "seed", "updates", "env_steps", "wall_seconds", "return_std", "episodes", "score"}
    assert keys <= result(straight).keys()
    assert result(straight)["return_mean"] == float(metrics(straight)[-1]["eval/return_mean"])
    assert torch.load(straight / "checkpoints" / "last.ckpt", weights_only=True)["voltrl"]["format"] >= 1


@pytest.mark.parametrize("suffix", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
def test_exports_for_a_batch_of_any_size(straight, suffix):
    assert_exports(straight, suffix)


@pytest.mark.parametrize("name", cases(VARIANTS, slow=SLOW))
def test_a_variant_resumes_exactly_and_exports(name):
    updates = 2 if name in OTHER_TASKS else 12  # a method with phases goes through them all
    settings = [*CASES[name], f"trainer.max_steps={updates}", EVALUATED_ONCE, "callbacks.evaluation.max_length=10"]
    straight = train("straight", *settings)
    assert result(straight)["return_mean"] == float(metrics(straight)[-1]["eval/return_mean"])
    train_until(updates // 2, "run", *settings)
    assert_same_run(straight, train("run", *settings))
    assert_exports(straight, "pt2")


def test_update_budget_is_exact(straight):
    assert probes(straight)[0]["updates"] == result(straight)["updates"] == 30


def test_environment_budget_is_exact(experiment, straight):
    if not (steps := result(straight)["env_steps"]):
        pytest.skip("learns offline")
    assert result(train("run", *experiment, f"env_steps={steps + 28}", EVALUATED_ONCE))["env_steps"] == steps + 28


def test_another_seed_gives_other_weights(experiment):
    settings = [*experiment, "trainer.max_steps=1", "callbacks.evaluation.max_length=1"]
    assert differences(*(learned_state(train(seed, *settings, f"seed={seed}"))["weights"] for seed in "01"))


def test_evaluation_does_not_change_training(experiment, straight):
    other = train("run", *experiment, "data.eval_every=17", "callbacks.evaluation.episodes=1")
    assert evaluated_at(other) == [17, 30]
    assert differences(learned_state(straight), learned_state(other)) == []


def test_resume_is_exact(experiment, straight):
    """So the same seed gives the same bits, too."""
    for update in (7, 10, 29):  # within an epoch, at its end, and just before the last update
        train_until(update, "run", *experiment)
    assert_same_run(straight, train("run", *experiment))


def test_accumulation_and_another_optimiser_work_and_resume_exactly(experiment, capsys):
    settings = ["trainer.accumulate_grad_batches=2", "data.batch_size=8", "optimizers.all.kind=AdamW"]
    settings += ["trainer.gradient_clip_val=5", "trainer.max_steps=12"]
    train_until(7, "run", *experiment, *settings)
    assert_same_run(train("whole", *experiment, *settings), train("run", *experiment, *settings))
    assert all(state["param_groups"][0]["weight_decay"] > 0 for state in last_checkpoint("run")["optimizer_states"])
    assert (result("run")["updates"], evaluated_at("run")) == (12, [10, 12])
    assert "no optimiser has" not in capsys.readouterr().out


def test_two_ranks_agree_and_see_different_data(two_ranks, straight):
    first, second = probes(two_ranks)
    assert differences(first["weights"], second["weights"]) == []
    assert differences(first["batch"], second["batch"])
    assert 2 * len(first["batch"]["action"]) == len(probes(straight)[0]["batch"]["action"])
    for key in ("updates", "env_steps", "episodes"):
        assert result(two_ranks)[key] == result(straight)[key]


def test_resume_is_exact_on_two_ranks(experiment, two_ranks):
    train_until(13, "run", *experiment, "trainer.devices=2")
    assert_same_run(two_ranks, train("run", *experiment, "trainer.devices=2"))


@pytest.mark.parametrize("precision", ["bf16-mixed", pytest.param("16-mixed", marks=pytest.mark.slow)])
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_mixed_precision_runs_with_its_losses_in_float32(experiment, straight, precision, accelerator, monkeypatch):
    add, narrow = Means.add, set()

    def note_types(means, values):
        narrow.update(name for name, value in values.items() if getattr(value, "dtype", None) in HALF_TYPES)
        add(means, values)

    monkeypatch.setattr(Means, "add", note_types)
    folder = train("run", *experiment, f"trainer.precision={precision}", f"trainer.accelerator={accelerator}")
    assert (last_checkpoint(folder)["run"]["layout"]["precision"], narrow) == (precision, set())
    assert all(math.isfinite(float(value)) for row in metrics(folder) for value in row.values())
    assert differences(learned_state(straight)["weights"], learned_state(folder)["weights"])


@pytest.mark.parametrize("name", ["last.ckpt", "best.ckpt"])
def test_checkpoint_alone_reproduces_its_evaluation(straight, two_ranks, name, tmp_path):
    for folder in (straight, two_ranks):
        alone = tmp_path / "alone.ckpt"
        alone.write_bytes((folder / "checkpoints" / name).read_bytes())
        run(["eval", f"ckpt_path={alone}", "run_dir=evaluated", "seed=0"])
        logged = {int(row["step"]): row for row in metrics(folder) if "eval/return_mean" in row}
        step = read_checkpoint(alone)["global_step"]
        assert result("evaluated")["return_mean"] == float(logged[step]["eval/return_mean"])
        if name == "last.ckpt" or "imitation" in result(folder):  # GAC may not see the return
            assert step == 30
        else:
            column = f"eval/{'training_levels/' * ('training_levels' in result(folder))}return_mean"
            assert float(logged[step][column]) == max(float(row[column]) for row in logged.values())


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


@needs_gpu
def test_a_run_moves_between_gpu_and_cpu(experiment):
    train_until(7, "run", *experiment, CUDA)
    train_until(14, "run", *experiment)
    assert result(train("run", *experiment, CUDA))["updates"] == 30
    assert voltrl.load_policy("run/checkpoints/last.ckpt").device.type == "cpu"


@needs_two_gpus
def test_two_gpus_agree(experiment):
    train_until(13, "run", *experiment, CUDA, "trainer.devices=2")
    first, second = probes(train("run", *experiment, CUDA, "trainer.devices=2", *callback("Probe")))
    assert differences(first["weights"], second["weights"]) == []
    assert differences(first["batch"], second["batch"])
