"""Dreamer predicts the action mask, and its actor obeys it in imagination."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import voltrl
from voltrl.algorithms.dreamer import DreamerV3
from voltrl.algorithms.dreamer.heads import Flags
from voltrl.checkpoint.format import read_tensors, write_tensors
from voltrl.core import Box, Discrete, Spec
from voltrl.core.record import step_record

from support import last_checkpoint, train, train_until

SPEC = Spec(Box((2,)), Discrete(3)).with_mask()


def windows(count=8, length=4):
    """Action 2 is never allowed, and action 1 only where the first value is positive, which lasts for the window."""
    side = (torch.arange(count) % 2).bool()[:, None].expand(count, length)
    values = torch.stack([side * 4.0 - 2, torch.zeros(count, length)], -1)
    seen = {"observation": values, "action_mask": torch.stack([side | True, side, side & False], -1)}
    flags = dict.fromkeys(("terminated", "truncated"), side & False)
    steps = {"action": torch.zeros(count, length, dtype=torch.int64), "step_count": torch.ones(count, length).long()}
    return step_record(
        observation=seen, next_observation=seen, reward=torch.zeros(count, length), mask=side | True, **flags, **steps
    )


def test_imagination_keeps_to_the_masks_that_the_model_has_learned():
    torch.manual_seed(0)
    model, batch = DreamerV3(SPEC, size="1m", state_size=16, width=16, latents=4, horizon=2), windows()
    optimizer = torch.optim.Adam(model.model.parameters(), 0.02)
    for _ in range(80):
        optimizer.zero_grad()
        model.total(model.model_losses(model.filter(batch)), model.weights).backward()
        optimizer.step()
    rows = model.filter(windows(64))
    features, actions, masks = model.imagine(rows)
    assert masks[0].equal(rows.allowed.flatten(0, 1))
    assert masks.gather(-1, actions[..., None]).all()
    assert (actions[1] == 2).float().mean() < 0.02
    assert (masks[1] == masks[0]).all(-1).float().mean() > 0.75  # a model that ignored the state would get half
    model.entropy_weight, model.actor.network[-1].bias.data[0] = 1, 1  # with no reward, only the entropy has a gradient
    model.imagination_losses(features[:2], actions[:1], masks[:1])[0]["actor"].backward()
    assert (model.actor.network[-1].bias.grad.abs() > 1e-6).tolist() == [True, True, False]


def test_a_predicted_mask_follows_its_chances_and_leaves_each_choice_an_option():
    torch.manual_seed(0)
    chances = torch.tensor([0.04, 0.01, 0.96, 0.5, 0.99]).expand(2000, 5)
    shares = Flags((2, 3), chances.logit()).sample().float().mean(0)
    assert shares.tolist() == [1, 0, 1, pytest.approx(0.5, abs=0.05), 1]


def test_a_run_of_format_1_acts_the_same_and_continues_with_its_optimiser():
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    settings = ("experiment=dreamer", f"env.id={taxi}", "env.max_episode_steps=10", "trainer.max_steps=4")
    path = train_until(3, "run", *settings) / "checkpoints" / "last.ckpt"
    shutil.copy(path, "new.ckpt")
    old = read_tensors(path)
    head = [old["state_dict"].pop(name) for name in list(old["state_dict"]) if name.startswith("model.mask.")]
    optimizer, count = old["optimizer_states"][0], len(head)
    optimizer["state"] = {index - count: state for index, state in optimizer["state"].items() if index >= count}
    optimizer["param_groups"][0]["params"] = list(optimizer["state"])
    old["voltrl"]["format"] = 1
    write_tensors(path, old)
    actions = []
    for file in (path, Path("new.ckpt")):
        policy = voltrl.load_model(file).policy()
        torch.manual_seed(0)
        actions.append(policy.act(np.arange(50), action_mask=np.ones((50, 6), bool)))
    np.testing.assert_array_equal(*actions)
    after = last_checkpoint(train("run", *settings))["optimizer_states"][0]["state"]
    for index, before in optimizer["state"].items():  # a mean of squares loses at most 0.1% in a step
        assert (after[index + count]["square"] >= 0.998 * before["square"]).all()
