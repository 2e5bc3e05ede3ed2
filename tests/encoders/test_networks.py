"""Every algorithm takes every image network, with the settings that go with it."""

import math
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

import voltrl
from voltrl.algorithms.dreamer import DreamerV1, DreamerV3
from voltrl.algorithms.dreamer.observations import Decoder
from voltrl.algorithms.gac import GAC
from voltrl.algorithms.ppo import PPO
from voltrl.algorithms.qtransformer import QTransformer
from voltrl.algorithms.sac import SAC
from voltrl.algorithms.tdmpc2 import TDMPC2
from voltrl.checkpoint.format import write_tensors
from voltrl.cli.main import run
from voltrl.core import Box, Discrete, MultiDiscrete, Spec
from voltrl.encoders import Encoding, ObservationEncoder
from voltrl.encoders.foreign import Foreign, timm_network
from voltrl.errors import UserError
from voltrl.system.tree import map_tree

from support import last_checkpoint, train

CAMERAS = Spec(
    {
        "front": Box((2, 21, 35, 3), "uint8"),
        "joints": Box((3,)),
        "tiles": Box((5, 5), "uint8", read_as="image"),
        "wrist": Box.observed((1, 18, 16), "float32", 0, 4),
    },
    Box.unit(2),
)
MODELS = {
    "ppo": partial(PPO, width=8),
    "sac": partial(SAC, width=8),
    "gac": partial(GAC, width=8, reward_width=2),
    "qtransformer": partial(QTransformer, width=8, heads=2, layers=1, history=2),
    "tdmpc2": partial(TDMPC2, width=8, encoder_width=8, latent_size=8, num_q=2, mpc=False),
    "dreamer": partial(DreamerV3, size="1m", state_size=8, width=8, latents=2),
    "dreamer_v1": partial(DreamerV1, state_size=4, width=8, rssm_width=4, latents=2, depth=2),
}
ON_CAMERAS = ("experiment=sac", "env.id=rich_envs:Cameras-v0", "model.encoder=rich_envs:Pooled", "trainer.max_steps=3")


def observed(spec, *shape):
    return map_tree(
        lambda space: (torch.rand(*shape, *space.shape) * 3).to(getattr(torch, space.dtype)), spec.observation
    )


@pytest.mark.parametrize("encoder", ["auto", "mlp", "conv", "impala", "rich_envs:Pooled"])
@pytest.mark.parametrize("name", MODELS)
def test_each_algorithm_acts_on_several_cameras_with_each_encoder(name, encoder):
    policy = MODELS[name](CAMERAS, encoder=encoder).policy()
    kinds = {type(module).__name__ for module in policy.modules()}
    assert ("Conv2d" in kinds, "MaxPool2d" in kinds, "Pooled" in kinds) == (
        encoder != "mlp",
        encoder == "impala" or (name, encoder) == ("dreamer", "auto"),
        encoder == "rich_envs:Pooled",
    )
    assert policy.act(map_tree(torch.Tensor.numpy, observed(CAMERAS, 3))).shape == (3, 2)


@pytest.mark.parametrize("sides", [(84, 84), (17, 50), (5, 7), (60, 61)])
@pytest.mark.parametrize("name", ["dreamer", "dreamer_v1"])
def test_dreamer_reconstructs_an_image_of_any_size(name, sides):
    spec = Spec(Box((*sides, 3), "uint8", read_as="image"), Box.unit(1))
    world = MODELS[name](spec).model
    assert world.encoder(world.inputs(observed(spec, 2, 1))).shape == (2, 1, world.encoder.size)
    assert world.decoder(world.rssm.initial(2).features)[""].shape == (2, 3, *sides)


def test_for_vectors_the_encoder_has_no_weights_and_changes_nothing():
    encoder, values = ObservationEncoder(Spec(Box((3,)), Box.unit(1)), Encoding("impala")), torch.randn(2, 3)
    assert (encoder(values) is values, encoder.state_dict(), encoder.size) == (True, {}, 3)


def test_sac_shifts_images_in_updates_only_and_its_actor_does_not_train_the_encoder():
    torch.manual_seed(0)
    spec = Spec(Box((3, 42, 42), "uint8"), Box.unit(1))
    model, images = SAC(spec, width=8), torch.randint(256, (1, 3, 42, 42), dtype=torch.uint8).expand(400, -1, -1, -1)
    assert len(model.encoder(images).round(decimals=3).unique(dim=0)) >= 25  # ±2 pixels along each axis
    assert np.ptp(model.policy().act(images.numpy())) < 1e-5
    outcome = {"observation": images, "reward": torch.ones(400, 1), "terminated": torch.zeros(400, 1, dtype=bool)}
    batch = TensorDict({"observation": images, "action": torch.zeros(400, 1), "next": outcome}, [400])
    model.actor_loss(batch)[0].backward()
    assert all(weight.grad is None for weight in model.encoder.parameters())
    model.critic_loss(batch).backward()
    assert all(weight.grad.any() for weight in model.encoder.parameters())
    assert set(model.encoder.parameters()) <= set(model.optimizations()["critic"].parameters)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "gac"])
def test_the_image_network_can_be_frozen_or_have_its_own_rate(name):
    def rates(**settings):
        model = MODELS[name](CAMERAS, **settings)
        groups = [group for each in model.optimizations().values() for group in each.optimizer.param_groups]
        rate_of = {weight: group["lr"] for group in groups for weight in group["params"] if weight.requires_grad}
        first = next(module for module in model.policy().modules() if isinstance(module, nn.Conv2d))
        return rate_of.get(first.weight), set(rate_of.values())

    usual, all_usual = rates()
    assert usual is not None
    assert rates(encoder_lr=0.125) == (0.125, all_usual | {0.125})
    assert rates(encoder_frozen=True) == (None, all_usual)


def test_a_frozen_encoder_stays_as_it_is_and_batch_norm_keeps_its_statistics():
    def weights(folder, *settings):
        saved = last_checkpoint(train(folder, *ON_CAMERAS, *settings))["state_dict"]
        return [
            saved[f"encoder.0.{name}"] for name in ("convolutions.network.layers.0.weight", "output.1.weight")
        ], saved

    (early, early_output), _ = weights("early", "model.encoder_frozen=true", "trainer.max_steps=1")
    (frozen, frozen_output), _ = weights("frozen", "model.encoder_frozen=true")
    (trained, _), saved = weights("trained")
    assert (early.equal(frozen), early_output.equal(frozen_output), early.equal(trained)) == (True, False, False)
    assert not saved["encoder.0.convolutions.network.layers.1.running_mean"].any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": "impale"}, "Did you mean impala"),
        ({"encoder": "rich_envs:Unpooled"}, r"gave \[2, 5, 19, 33\] for 2 images"),
        ({"encoder": "rich_envs:Cameras"}, "is not a torch.Module class"),
        ({"encoder": "drq"}, "at least 15×15"),
        ({"encoder_pretrained": True}, "Only timm's"),
        ({"encoder_frozen": True, "encoder_lr": 0.1}, "only one of them"),
        ({"random_shift": -1}, "must not be negative"),
    ],
)
def test_a_wrong_setting_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        SAC(CAMERAS, **settings)


def test_a_setting_without_effect_gets_a_warning(capsys):
    train("run", "experiment=sac", "model.encoder=timm/resnet18", "trainer.max_steps=1")
    assert "model.encoder has no effect" in capsys.readouterr().out
    plain, memory = Spec(Box((2,)), Box.unit(1)), {"memory_size": 8, "sequence_length": 4}
    assert list(PPO(plain, encoder="drq", **memory).unused_settings()) == ["encoder", *memory]
    assert list(QTransformer(plain, image_tokens=2).unused_settings()) == ["image_tokens"]
    assert not PPO(plain, recurrent=True, **memory).unused_settings() | QTransformer(plain).unused_settings()


@pytest.mark.parametrize(
    ("space", "classes"),
    [(MultiDiscrete((2,), (2, 5), (0, 0)), [2, 5]), (Box((2,), limits=((0,), (2,)), read_as="category"), [3, 3])],
)
def test_dreamer_predicts_a_class_for_each_element_of_an_array_of_categories(space, classes):
    model = DreamerV3(Spec(space, Discrete(2)), size="1m")
    decoder = next(each for each in model.modules() if isinstance(each, Decoder))
    decoder.vector, arrays = nn.Identity(), decoder.inputs(torch.tensor([[1, 2]]))
    assert arrays[""].sum() == 2
    assert decoder.loss(torch.zeros(1, sum(classes)), arrays).item() == pytest.approx(math.log(math.prod(classes)))


def test_gac_s_reward_file_has_the_encoder_that_it_reads_images_with():
    run(["collect", "policy=random", "env.id=rich_envs:Cameras-v0", "steps=10", "out=demos.hdf5"])
    settings = ["experiment=gac", "data.dataset=demos.hdf5", "trainer.max_steps=4", "callbacks.imitation=null"]
    model = voltrl.load_model(train("run", *settings) / "checkpoints" / "last.ckpt")
    pair = map_tree(torch.Tensor.numpy, observed(model.spec, 4)), np.zeros((4, 2))
    train("next", *settings, "init_from=run/reward.pt", "model.reward_stop=0", "seed=1")
    expected = model.reward.of(*pair)
    assert np.ptp(expected) > 0
    for path in ("run/reward.pt", "run/checkpoints/last.ckpt", "next/reward.pt"):
        np.testing.assert_array_equal(voltrl.load_reward(path).of(*pair), expected)


@pytest.fixture
def timm(monkeypatch):
    """timm imports torchvision, whose builds suit only some of torch's. Its models do not use it."""
    with monkeypatch.context() as patch:
        for name in (
            () if find_spec("torchvision") else ("", ".ops", ".ops.misc", ".transforms", ".datasets", ".models")
        ):
            stand_in = MagicMock(FrozenBatchNorm2d=nn.Identity)
            for inner in (name, f"{name}.functional", f"{name}.feature_extraction"):
                patch.setitem(sys.modules, f"torchvision{inner}", stand_in)
        return pytest.importorskip("timm")


def test_a_timm_model_is_downloaded_once_and_then_comes_from_the_checkpoint(timm, monkeypatch):
    create, downloads = timm.create_model, []

    def create_model(name, pretrained, **options):
        downloads.append(pretrained)
        return create(name, pretrained=False, **options)

    monkeypatch.setattr(timm, "create_model", create_model)
    spec = Spec(Box((20, 20, 3), "uint8"), Box.unit(1))
    for name in ("timm/test_resnet", "timm/test_vit"):  # the second takes only images of its own size
        model, checkpoint, image = SAC(spec, width=8, encoder=name), {}, observed(spec, 2).numpy()
        model.on_save_checkpoint(checkpoint)
        write_tensors(path := Path("policy.ckpt"), checkpoint)
        np.testing.assert_array_equal(voltrl.load_policy(path).act(image), model.policy().act(image))
    assert downloads == [True, False] * 2
    for name in ("timm/resnet", "timm/hf-hub:someone/resnet18"):
        with pytest.raises(UserError, match="timm has no model"):
            SAC(spec, encoder=name)


def test_a_timm_network_from_random_weights_tells_images_apart(timm):
    torch.manual_seed(0)
    network = timm_network("timm/efficientnet_b0", (3, 32, 32), pretrained=False)
    features = network(images := torch.rand(4, 3, 32, 32))
    assert features.std(0).mean() > 0.01
    torch.testing.assert_close(network.eval()(images[:1]), features[:1], atol=1e-4, rtol=0)


def test_batch_norm_goes_by_groups_only_while_it_has_no_statistics():
    maps, layer = 5 * torch.randn(2, 32, 3, 3), nn.BatchNorm2d(32, eps=1e-9)
    network = Foreign(nn.Sequential(layer, nn.Flatten()), (32, 3, 3), "mine")
    torch.testing.assert_close(network(maps), nn.GroupNorm(2, 32)(maps).flatten(1))
    layer.load_state_dict({**layer.state_dict(), "running_var": torch.full([32], 4.0)})
    torch.testing.assert_close(network(maps), maps.flatten(1) / 2)


def test_batch_norm_of_format_1_keeps_its_first_statistics():
    model = SAC(Spec(Box((16, 16, 3), "uint8"), Box.unit(1)), width=8, encoder="rich_envs:Pooled")
    model.on_save_checkpoint(checkpoint := {"state_dict": model.state_dict()})
    checkpoint["voltrl"]["format"] = 1
    write_tensors(Path("old.ckpt"), checkpoint)
    for loaded in (voltrl.load_policy("old.ckpt"), voltrl.load_model("old.ckpt")):
        layer, maps = (
            next(each for each in loaded.modules() if isinstance(each, nn.BatchNorm2d)),
            torch.randn(2, 5, 3, 3),
        )
        torch.testing.assert_close(layer(maps), maps / (1 + layer.eps) ** 0.5)


class Dropping(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Conv2d(3, 1, 1), nn.Flatten(), nn.Dropout(0.5))


@pytest.mark.parametrize(("kind", "drops"), [(PPO, False), (SAC, True)])
def test_an_encoder_s_dropout_is_off_where_it_would_disturb_the_ratios(kind, drops):
    model = kind(Spec(Box((16, 16, 3), "uint8"), Box.unit(1)), width=8, encoder=f"{__name__}:Dropping").train()
    network = next(each for each in model.modules() if isinstance(each, Foreign))
    assert (network(torch.ones(1, 3, 16, 16)) == 0).any() == drops
