"""Exported files are run in a process that cannot import voltrl, over whole episodes, and held to `Policy.act`."""

import pickle
import sys
from collections import Counter
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from voltrl.algorithms.dreamer import DreamerV1, DreamerV3
from voltrl.algorithms.ppo import PPO
from voltrl.algorithms.qtransformer import QTransformer
from voltrl.algorithms.sac import SAC
from voltrl.algorithms.tdmpc2 import TDMPC2
from voltrl.cli.main import run
from voltrl.core import Box, Discrete, Policy, Spec, Task
from voltrl.errors import UserError
from voltrl.export import export_policy
from voltrl.system.tree import leaves, map_tree

from support import POINT, ROOT, shell, train

BOUNDED = Box((2,), low=(0.0, -4.0), high=(10.0, 4.0))
NESTED = {"arm": {"count": Discrete(4, start=3)}, "image": Box((16, 16, 3), "uint8"), "pair": Box((2,))}
PLAIN = Spec(Box((3,)), BOUNDED)
TASKS = Spec.of_tasks((Task("wide", Spec(Box((4,)), Box.unit(3))), Task("narrow", PLAIN)))
SMALL = {"width": 8, "encoder_width": 8, "latent_size": 8, "num_q": 3, "samples": 8, "elites": 4, "prior_samples": 2}
MODELS = {
    "sac": lambda: SAC(PLAIN, width=8),
    "qtransformer": lambda: QTransformer(PLAIN, history=3, width=8, heads=2, layers=1, bins=5),
    "ppo": lambda: PPO(
        Spec(NESTED, Discrete(3, start=5)), encoder="conv", width=8, greedy=True, normalize_observations=True
    ),
    "prior": lambda: TDMPC2(TASKS, **SMALL, mpc=False),
    "dreamer": lambda: DreamerV3(PLAIN, size="1m", state_size=8, width=8, latents=2),
    "planner": lambda: TDMPC2(PLAIN, **SMALL, iterations=1, horizon=2),
    "sampling_ppo": lambda: PPO(Spec(Box((3,)), Discrete(3)), width=8),
    "dreamer_v1": lambda: DreamerV1(PLAIN, state_size=4, width=8, rssm_width=4, latents=2),
}
RANDOM = ("dreamer", "planner", "sampling_ppo", "dreamer_v1")
CASES = [(name, suffix) for name in MODELS for suffix in ("pt2", "onnx") if (name, suffix) != ("planner", "onnx")]
"""The planner's rows share their draw of Q networks, so its two generators cannot be compared on one batch."""
SLOW = [("prior", "onnx"), *((name, suffix) for name, suffix in CASES if name in ("sampling_ppo", "dreamer_v1"))]

RUNNER = """
import json, pickle, sys
sys.modules["voltrl"] = sys.modules["tensordict"] = None
import numpy as np, onnxruntime, torch

def load(path):
    if path.endswith(".onnx"):
        session = onnxruntime.InferenceSession(path)
        signature = json.loads(session.get_modelmeta().custom_metadata_map["voltrl.json"])
        return signature, lambda given: session.run(None, given)
    extra = {"voltrl.json": ""}
    module = torch.export.load(path, extra_files=extra).module()
    signature = json.loads(extra["voltrl.json"])
    return signature, lambda given: [t.numpy() for t in module(*map(torch.from_numpy, given.values()))]

answers = {}
for path, steps in pickle.load(open("steps.pkl", "rb")).items():
    (signature, act), count, answers[path] = load(path), len(steps[0]["is_init"]), []
    inputs = signature["inputs"]
    state = {n: np.ones([count, *of["shape"][1:]], of["dtype"]) for n, of in inputs.items() if n.startswith("state")}
    torch.manual_seed(0)
    for step in steps:
        action, *parts = act({name: {**step, **state}[name] for name in inputs})
        state = dict(zip(state, parts, strict=True))
        answers[path].append(action)
pickle.dump(answers, open("actions.pkl", "wb"))
"""


def scrambled_policy(name):
    """Every weight and normaliser matters."""
    torch.manual_seed(0)
    policy = MODELS[name]().policy().eval()
    for key, tensor in policy.state_dict().items():
        tensor.add_(
            0.4 * (torch.rand_like(tensor) if key.endswith(("std", "variance", "count")) else torch.randn_like(tensor))
        )
    return policy


def episodes(name, policy):
    """Two episodes of 4 and 2 steps for a batch. A random policy sees the same ones in each of many rows."""
    generator, task = np.random.default_rng(0), "narrow" if name == "prior" else None
    rows, copies = (1, 3000) if name in RANDOM and name != "planner" else (5, 1)

    def observe(space):
        if isinstance(space, Discrete):
            return space.start + generator.integers(space.size, size=rows)
        values = generator.uniform(0, 255 if space.dtype == "uint8" else 3, (rows, *space.shape))
        return values.astype(space.dtype).repeat(copies, 0)

    steps, actions = [], []
    torch.manual_seed(0)
    for is_init in (True, False, False, False, True, False):
        if is_init:
            policy.reset()
        observation = map_tree(observe, (PLAIN if task else policy.spec).observation)
        actions.append(policy.act(observation, task=task))
        steps.append({**dict(leaves(observation, "observation", "_")), "is_init": np.full(rows * copies, is_init)})
    return steps, np.stack(actions), task


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param([c for c in CASES if c not in SLOW], id="usual"),
        pytest.param(SLOW, id="others", marks=pytest.mark.slow),
    ],
)
def test_exported_policies_act_as_ours_without_voltrl(cases):
    steps, expected = {}, {}
    for name, suffix in cases:
        policy = scrambled_policy(name)
        steps[f"{name}.{suffix}"], expected[name], task = episodes(name, policy)
        export_policy(policy, f"{name}.{suffix}", task=task)
        assert str(ROOT).encode() not in Path(f"{name}.{suffix}").read_bytes(), (name, suffix)
    Path("steps.pkl").write_bytes(pickle.dumps(steps))
    done = shell([sys.executable, "-c", RUNNER])
    assert done.returncode == 0, done.stderr
    for path, actions in pickle.loads(Path("actions.pkl").read_bytes()).items():
        ours, theirs = expected[Path(path).stem], np.stack(actions)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert np.ptp(ours) > 0.5, path
        if path.endswith(".onnx") and Path(path).stem in RANDOM:  # it has a generator of its own
            for moment in (np.mean, np.std):
                np.testing.assert_allclose(
                    moment(theirs, 1), moment(ours, 1), atol=0.12 * ours.std(1).max(), err_msg=path
                )
        else:
            np.testing.assert_allclose(theirs, ours, atol=2e-4, err_msg=path)


def test_the_command_and_its_refusals(capsys):
    checkpoint = f"ckpt_path={train('run', *POINT, 'trainer.max_steps=1')}/checkpoints/last.ckpt"
    run(["export", checkpoint, "out=é a/policy.pt2", "batch_size=1"])
    assert "observation [1, 2] float32" in capsys.readouterr().out
    assert torch.export.load("é a/policy.pt2").module()(torch.zeros(1, 2))[0].shape == (1, 1)
    for words, message in [
        (["out=é a/policy.pt2"], "overwrite=true"),
        (["out=policy.pt"], r"\.onnx"),
        (["out=policy.pt2", "task=1"], "single task"),
        ([], "out=FILE"),
    ]:
        with pytest.raises(UserError, match=message):
            run(["export", checkpoint, *words])


def test_onnx_draws_each_permutation_alike():
    onnxruntime = pytest.importorskip("onnxruntime")

    class Shuffles(Policy):
        def forward(self, step, state, *, explore):
            return TensorDict(action=step["observation"][:, torch.randperm(3)[:2]], batch_size=step.batch_size), state

    export_policy(Shuffles(Spec(Box((3,)), Box.unit(2))), "policy.onnx")
    session, given = onnxruntime.InferenceSession("policy.onnx"), {"observation": np.float32([[-1, 0, 1]])}
    counts = Counter(tuple(session.run(None, given)[0][0].tolist()) for _ in range(1200))
    assert set(counts) == set(permutations([-1, 0, 1], 2))
    assert min(counts.values()) > 120  # six standard deviations below the mean of 200


def test_a_compiled_model_exports_without_its_dropout():
    model = QTransformer(PLAIN, width=8, heads=2, layers=1, bins=50, dropout=0.9)
    model.enable_compile("eager")
    export_policy(model.policy(), "policy.pt2", batch_size=1)
    assert "0.9" not in torch.export.load("policy.pt2").graph_module.code


def test_a_policy_that_branches_on_a_value_is_refused():
    class Branches(Policy):
        def forward(self, step, state, *, explore):
            action = step["observation"][:, :2]
            return TensorDict(action=action if action.sum() > 0 else -action, batch_size=step.batch_size), state

    with pytest.raises(UserError, match="must not branch"):
        export_policy(Branches(PLAIN), "policy.pt2")
