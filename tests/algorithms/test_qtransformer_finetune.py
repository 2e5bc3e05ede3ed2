import shutil

import numpy as np
import pytest
import torch
import yaml

from voltrl.algorithms.qtransformer import QTransformer, QTransformerBC, QTransformerOnlineDataModule
from voltrl.cli.main import run
from voltrl.core import Box, Spec
from voltrl.errors import UserError

from support import (
    callback,
    differences,
    last_checkpoint,
    probes,
    quiet_trainer,
    replay_rows,
    result,
    train,
    train_until,
)

FINETUNE = "experiment=qtransformer_finetune"


@pytest.fixture
def offline():
    run(
        [
            "collect",
            "policy=random",
            "env.id=toy_envs:Point-v0",
            "+env.kwargs.reward_scale=3",
            "steps=100",
            "out=p.hdf5",
        ]
    )
    settings = ["data.dataset=p.hdf5", "data.num_episodes=4", "model.bins=5", "model.discount=0.9", "model.lr=0.5"]
    return (
        train("offline", "experiment=qtransformer", *settings, "data.select=random", "seed=7", "trainer.max_steps=2")
        / "checkpoints/last.ckpt"
    )


def test_it_takes_on_the_run_s_task_data_model_and_scales(offline):
    given = ["model.conservative_weight=0.3", "+env.kwargs.unrepeatable=null", "data.dataset_fraction=0.25"]
    train_until(7, "run", FINETUNE, f"init_from={offline}", *given)
    before, data_return = last_checkpoint("offline")["state_dict"], result("offline")["data_return"]
    shutil.rmtree("offline")  # a run that continues does not need it
    folder = train("run", FINETUNE, *given, *callback("Probe"))
    config, after = yaml.safe_load((folder / "config.yaml").read_text()), last_checkpoint(folder)["state_dict"]
    assert config["env"]["kwargs"] == {"reward_scale": 3, "unrepeatable": None}
    assert (config["data"]["dataset"], config["data"]["num_episodes"]) == ("p.hdf5", 4)
    assert result(folder)["data_return"] == data_return
    expected = {"bins": 5, "discount": 0.9, "conservative_weight": 0.3, "lr": 1e-3, "exploration": 0.03}
    assert {key: config["model"][key] for key in expected} == expected
    assert {name.split(".")[0] for name in differences(dict(before), dict(after))} == {"network", "target_network"}
    assert probes(folder)[0]["batch"]["from_dataset"][:, 0, 0].tolist() == [False] * 12 + [True] * 4
    assert result(folder)["env_steps"] == (replay_rows(folder)[0]["step_count"] > 0).sum() == 320


def test_it_keeps_its_scales_on_other_data(offline):
    run(["collect", "policy=random", "env.id=toy_envs:Point-v0", "steps=50", "out=other.hdf5", "seed=1"])
    folder = train("run", FINETUNE, f"init_from={offline}", "data.dataset=other.hdf5", "trainer.max_steps=1")
    before, after = (last_checkpoint(run)["state_dict"] for run in ("offline", folder))
    assert not [name for name in differences(dict(before), dict(after)) if "state_scale" in name]
    assert after["value_scale.span"] > before["value_scale.span"]  # this data has better returns than the weights
    assert yaml.safe_load((folder / "config.yaml").read_text())["data"]["num_episodes"] is None
    with pytest.raises(UserError, match="model=qtransformer"):
        train("cloning", FINETUNE, "model=qtransformer_bc", "data.dataset=other.hdf5")


@pytest.mark.parametrize("capacity", [1000, 40])
def test_new_steps_get_their_returns_once_their_episode_ends(capacity):
    """Counting pays 1, 2, 3, …, and an observation tells when and how its episode ends."""
    run(["collect", "policy=random", "env.id=toy_envs:Counting-v0", "steps=30", "out=c.hdf5"])
    settings = {"num_envs": 3, "warmup_steps": 70, "updates_per_step": 0.25, "batch_size": 8, "capacity": capacity}
    data = QTransformerOnlineDataModule("toy_envs:Counting-v0", dataset="c.hdf5", **settings)
    quiet_trainer(max_steps=9).fit(QTransformer(data.spec, width=4, heads=1, discount=0.5), data)
    rows, batch = data.replay.rows(data.replay.oldest, data.replay.written), data.sample_mixed(400)[:, 0]
    ended = set(rows["observation"][rows["terminated"] | rows["truncated"], 0].tolist())
    seen = set()
    for step in batch[~batch["from_dataset"][:, 0]]:
        tag, taken = map(int, step["observation"])
        length = 8 if tag % 2 else 2 + tag % 5
        total = sum(0.5**k * reward for k, reward in enumerate(range(taken + 1, length + 1)))
        expected = (total, 0.5 ** (length - taken) * (tag % 2)) if tag in ended else (0, 1)
        assert (step["return_to_go"].item(), step["tail_discount"].item()) == pytest.approx(expected)
        seen.add(tag % 2 if tag in ended else "open")
    assert seen == {0, 1, "open"}


@pytest.mark.parametrize(("kind", "to_logits"), [(QTransformer, torch.logit), (QTransformerBC, torch.log)])
def test_with_a_temperature_evaluation_draws_by_a_power_of_q_or_of_cloning_s_probabilities(kind, to_logits):
    torch.manual_seed(0)
    model = kind(Spec(Box((2,)), Box.unit(2)), bins=3, width=8, heads=1, temperature=0.5).eval()
    model.network.head.bias.data = to_logits(torch.tensor([0.1, 0.6, 0.3]))
    shares = np.unique(model.policy().act(np.ones((4000, 2)))[:, 0], return_counts=True)[1] / 4000
    assert shares == pytest.approx(np.array([1, 36, 9]) / 46, abs=0.03)


def test_exploring_draws_bins_by_a_power_of_q_and_later_ones_respond():
    torch.manual_seed(0)
    model = QTransformer(Spec(Box((2,)), Box.unit(2)), bins=3, width=8, heads=1, exploration=0.5).eval()
    model.network.head.bias.data = torch.tensor([0.1, 0.6, 0.3]).logit()
    policy, observations = model.policy(), np.ones((4000, 2))
    assert not policy.act(observations).any()  # the middle bin
    policy.reset()
    shares = np.unique(policy.act(observations, explore=True)[:, 0], return_counts=True)[1] / 4000
    assert shares == pytest.approx(np.array([1, 36, 9]) / 46, abs=0.03)
    history = torch.randn(50, 1, 2), torch.zeros(50, dtype=torch.long)
    bins, logits = model.network.greedy(*history, exploration=1)
    torch.testing.assert_close(logits, model.network(*history, bins[:, :1]))
