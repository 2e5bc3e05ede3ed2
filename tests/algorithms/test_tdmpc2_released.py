"""Checkpoints in the reference implementation's two formats."""

import itertools

import numpy as np
import pytest
import torch

import voltrl
from voltrl.algorithms.tdmpc2.networks import join
from voltrl.cli.main import run
from voltrl.errors import UserError
from voltrl.functional.bins import two_hot_value

from support import SHARED, last_checkpoint, needs_real_files, result, train


@needs_real_files
@pytest.mark.parametrize("name", ["single-old", "single-new", "multi-old", "multi-new"])
def test_outputs_match_the_reference_s(name):
    path = SHARED / "tdmpc2" / "checkpoints" / f"{name}.pt"
    saved = {key: torch.tensor(array) for key, array in np.load(path.with_suffix(".npz")).items()}
    policy = voltrl.load_policy(path, mpc=False, **{"action_sizes": [6, 1, 2]} if name == "multi-old" else {})
    model, task = policy.model, policy.model.task_inputs(saved.get("task"))
    latent = model.encode(saved["observation"][:, None], task)
    inputs = join(latent, task, saved["action"][:, None])
    ours = {
        "latent": latent,
        "next_latent": model.dynamics(inputs),
        "policy_mean": model.sample_prior(latent, task).mean_action,
    }
    ours |= {"reward": two_hot_value(model.reward(inputs)), "q": two_hot_value(model.q(inputs))}
    for key, value in ours.items():
        torch.testing.assert_close(value.squeeze(-2), saved[key], atol=1e-4, rtol=1e-4)
    action = policy.act(saved["observation"][1].numpy(), task=int(saved["task"][1]) if "task" in saved else None)
    np.testing.assert_allclose(action, saved["policy_mean"][1, : len(action)], atol=1e-4)


def reference_file(old, observations=5, actions=1, tasks=0, pixels=False, masks=None):
    """Random weights under the reference's names: 3 Q networks, 24 wide, and task embeddings of 4."""
    latent, task, weights = 512 if pixels else 8, 4 * bool(tasks), {}

    def network(*sizes, normed, stack=()):
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
            shapes = {"weight": (outputs, inputs), "bias": (outputs,), "ln.weight": (outputs,), "ln.bias": (outputs,)}
            for position, (part, shape) in enumerate(list(shapes.items())[: 4 if layer < normed else 2]):
                yield f"{layer}.{part}", 4 * layer + position, 0.2 * torch.randn(*stack, *shape)

    hidden = (latent + task + actions, 24, 24)
    heads = {"_dynamics": (*hidden, latent), "_reward": (*hidden, 101), "_pi": (latent + task, 24, 24, 2 * actions)}
    for head, sizes in (
        heads if pixels else {**heads, "_encoder.state": (observations + task, 12, 12, latent)}
    ).items():
        weights |= {f"{head}.{name}": tensor for name, _, tensor in network(*sizes, normed=2 + (sizes[-1] == latent))}
    for number, (channels, kernel) in enumerate([(9, 7), (32, 5), (32, 3), (32, 3)] if pixels else [], 1):
        weights[f"_encoder.rgb.{2 * number}.weight"] = 0.05 * torch.randn(32, channels, kernel, kernel)
        weights[f"_encoder.rgb.{2 * number}.bias"] = torch.zeros(32)
    for prefix in (
        ("_Qs.params", "_target_Qs.params") if old else ("_Qs.params", "_target_Qs_params", "_detach_Qs_params")
    ):
        weights |= {f"{prefix}.{k if old else name}": t for name, k, t in network(*hidden, 101, normed=2, stack=[3])}
    weights |= {"_task_emb.weight": torch.randn(tasks, 4)} if tasks else {}
    weights |= {"_action_masks": torch.tensor(masks)} if masks else {}
    torch.save({"model": weights}, "released.pt")
    return weights


@pytest.mark.parametrize("old", [True, False])
def test_eval_and_init_from_take_their_sizes_from_the_tensors(old):
    weights, short = reference_file(old), "env.max_episode_steps=4"
    with pytest.raises(UserError, match=r"Set env\.id"):
        run(["eval", "ckpt_path=released.pt"])
    with pytest.raises(UserError, match=r"observations \[5\].*observations \[24\]"):
        run(["eval", "ckpt_path=released.pt", "env.id=dmc/walker-walk"])
    for mpc in ("true", "false"):
        run(
            [
                "eval",
                "ckpt_path=released.pt",
                "env.id=dmc/cartpole-balance",
                short,
                "episodes=1",
                f"mpc={mpc}",
                f"run_dir=mpc-{mpc}",
            ]
        )
    assert result("mpc-true")["return_mean"] != result("mpc-false")["return_mean"]
    command = ["experiment=tdmpc2", "init_from=released.pt", "model.lr=1e-12", "model.target_rate=0"]
    train("run", *command, "trainer.max_steps=2")
    trained = last_checkpoint(train("run", *command, "trainer.max_steps=3"))["state_dict"]
    torch.testing.assert_close(trained["model.encoder.2.weight"], weights["_encoder.state.2.weight"])
    target = weights["_target_Qs.params.6" if old else "_target_Qs_params.1.ln.weight"]
    assert torch.equal(trained["target_q.network.ln_weight.1"], target)
    with pytest.raises(UserError, match="holds a TDMPC2 model"):
        train("other", "experiment=sac", "init_from=released.pt")


def test_what_a_multi_task_file_lacks_is_asked_for():
    reference_file(True, 5, 2, tasks=3)
    for settings in ({}, {"action_sizes": [1, 2]}, {"action_sizes": [1, 2, 3]}):
        with pytest.raises(UserError, match=r"for 3 tasks.*\n.*env=.*action_sizes="):
            voltrl.load_policy("released.pt", mpc=False, **settings)
    assert voltrl.load_policy("released.pt", mpc=False, action_sizes=[1, 2, 1]).act(np.ones(5), task=1).shape == (2,)
    policy = voltrl.load_policy("released.pt", env="mt3")
    assert policy.act(np.ones(3), task="dmc/pendulum-spin").shape == (1,)
    assert policy.model.embedding.norm(dim=1).max() <= 1
    with pytest.raises(UserError, match="no setting mcp"):
        voltrl.load_policy("released.pt", mcp=False)
    with pytest.raises(UserError, match="samples=many is not valid"):
        voltrl.load_policy("released.pt", env="mt3", samples="many")
    reference_file(False, 5, 2, tasks=3, masks=[[1.0, 1], [1, 0], [1, 0]])
    with pytest.raises(UserError, match=r"action sizes are \[2, 1, 1\]"):
        voltrl.load_policy("released.pt", env="mt3")


def test_a_pixel_model_loads_and_a_partial_one_does_not():
    weights = reference_file(True, pixels=True)
    assert voltrl.load_policy("released.pt", mpc=False).act(np.zeros((9, 64, 64), np.uint8)).shape == (1,)
    with pytest.raises(UserError, match="time limit"):
        voltrl.load_policy("released.pt")
    del weights["_reward.1.bias"]
    torch.save({"model": weights}, "released.pt")
    with pytest.raises(UserError, match=r"not a whole TD-MPC2 model.*reward\.1\.bias"):
        voltrl.load_policy("released.pt", discount=0.99)
