"""Dreamer's parts against worked values, the published parameter counts, and plain loops."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Normal, kl_divergence

from voltrl.algorithms.dreamer import DreamerV1, DreamerV3, heads
from voltrl.algorithms.dreamer.images import EnlargingConv
from voltrl.algorithms.dreamer.latents import CategoricalLatent, GaussianLatent
from voltrl.algorithms.dreamer.layers import BlockGRUCore, BlockLinear, GRUCore
from voltrl.core import Box, Discrete, Spec
from voltrl.errors import UserError
from voltrl.nn import LaProp
from voltrl.nn.laprop import clip_adaptively_

VECTOR, IMAGE = Spec(Box((24,)), Box.unit(6)), Spec(Box((3, 64, 64), "uint8"), Box.unit(6))


def close(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), atol=1e-4, rtol=1e-5)


def count(module):
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad)


def counts(agent):
    model = agent.model
    parts = (model.encoder, model.rssm, model.decoder, model.reward, model.continuation, agent.actor, agent.critic)
    return list(map(count, parts))


def scrambled(module):
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.data.add_(0.3 * torch.randn_like(weight))
    return module


def test_parameters_of_each_part():
    assert counts(DreamerV3(VECTOR, size="1m")) == [10_112, 364_416, 51_096, 57_663, 41_153, 50_316, 66_111]
    assert counts(DreamerV1(IMAGE)) == [690_144, 557_320, 3_795_555, 253_201, 413_601, 578_412, 413_601]


@pytest.mark.parametrize(
    ("size", "spec", "expected"),
    [
        ("1m", VECTOR, 640_867),
        ("1m", IMAGE, 686_846),
        ("12m", VECTOR, 9_738_019),
        ("12m", IMAGE, 10_494_158),
        ("200m", IMAGE, 165_948_686),
    ],
)
def test_parameters_of_the_presets(size, spec, expected):
    with torch.device("meta"):
        assert count(DreamerV3(spec, size=size)) == expected


def test_initial_weights():
    torch.manual_seed(0)
    agent, block = DreamerV3(VECTOR, size="1m"), BlockLinear(1024, 512).weight
    assert block.std().item() == pytest.approx(1 / 32, rel=0.02)  # by the whole input, and not a block's
    assert 1.9 < block.abs().max() * 32 / 1.1368 <= 2
    features = torch.randn(50, 640)
    assert not agent.critic(features).mean.any()
    assert not agent.model.reward(features).mean.any()
    assert agent.actor.network[-1].weight.std().item() == pytest.approx(0.01 / 8, rel=0.1)
    core = GRUCore(8, 8, 4, 2)
    recurrent = torch.cat([core.to_gates, core.to_candidate]).detach()
    close(recurrent.T @ recurrent, torch.eye(8))


def test_block_gru_a_block_at_a_time():
    core, h, z, action = scrambled(BlockGRUCore(16, 5, 6, 3)), torch.randn(4, 16), torch.randn(4, 6), torch.randn(4, 3)

    def norm_act(x, scale):
        return F.silu(scale * x / (x.square().mean(1, keepdim=True) + 1e-4).sqrt())

    def block(linear, number, x):
        return x @ linear.weight[number] + linear.bias[number]

    summary = [norm_act(linear(x), norm.scale) for (linear, norm), x in zip(core.inputs, (h, z, action), strict=True)]
    hidden = [block(core.hidden, g, torch.cat([own, *summary], 1)) for g, own in enumerate(h.chunk(8, 1))]
    hidden, expected = norm_act(torch.cat(hidden, 1), core.norm.scale), []
    for g, (own, x) in enumerate(zip(h.chunk(8, 1), hidden.chunk(8, 1), strict=True)):
        r, c, u = block(core.gates, g, x).chunk(3, 1)
        expected.append((u - 1).sigmoid() * (r.sigmoid() * c).tanh() + (1 - (u - 1).sigmoid()) * own)
    close(core(h, z, action), torch.cat(expected, 1))


def test_v1_s_gru_resets_before_its_recurrent_matrix():
    core, h, z, action = scrambled(GRUCore(4, 5, 6, 3)), torch.randn(2, 4), torch.randn(2, 6), torch.randn(2, 3)
    u, r, c = core.inputs(torch.cat([action, z], 1)).chunk(3, 1)
    update, reset = (u + h @ core.to_gates[:4].T).sigmoid(), (r + h @ core.to_gates[4:].T).sigmoid()
    close(core(h, z, action), (1 - update) * h + update * (c + (reset * h) @ core.to_candidate.T).tanh())


def test_the_folded_convolution_is_upsampling_and_then_convolving():
    layer, x = scrambled(EnlargingConv(4, 3)), torch.randn(2, 4, 3, 5)
    close(layer(x), F.conv2d(F.interpolate(x, scale_factor=2), layer.weight, layer.bias, padding=2))


@pytest.mark.parametrize(
    ("value", "weights"),
    [
        (0, {127: 1}),
        (1, {131: 0.61733, 132: 0.38267}),
        (-3.5, {117: 0.53137, 118: 0.46863}),
        (100, {156: 0.71053, 157: 0.28947}),
        (1e12, {254: 1}),
        (-1e12, {0: 1}),
    ],
)
def test_two_hot(value, weights):
    logits, expected = torch.zeros(255, requires_grad=True), torch.zeros(255)
    expected[list(weights)] = torch.tensor(list(weights.values()), dtype=torch.float32)
    uniform = heads.TwoHot(logits)
    loss = uniform.loss(torch.tensor(float(value)))
    close(1 / 255 - torch.autograd.grad(loss, logits)[0], expected)
    close(torch.stack([loss, uniform.bins[128]]), [5.54126, 0.17056])
    assert uniform.mean == 0
    assert heads.TwoHot(expected.log()).mean.item() == pytest.approx(max(min(value, 4.85165e8), -4.85165e8), rel=1e-4)


def test_unimix():
    latent = CategoricalLatent(4, count=1)
    peaked, uniform = latent.distribution(torch.tensor([10.0, 0, 0, 0])), latent.distribution(torch.zeros(4))
    close(peaked[:, 0], [0.992365, 0.002545, 0.002545, 0.002545])
    close(torch.stack([latent.kl(peaked, uniform), latent.kl(uniform, peaked)]), [1.33308, 3.09586])
    close(latent.entropy(uniform), math.log(4))


def test_categorical_samples_are_one_hot_with_the_gradient_of_their_probabilities():
    torch.manual_seed(0)
    latent, probabilities = CategoricalLatent(3, count=2), torch.tensor([[0.1, 0.6], [0.2, 0.3], [0.7, 0.1]])
    samples = latent.sample(probabilities.requires_grad_().expand(20_000, 3, 2))
    assert set(samples.unique().tolist()) == {0, 1}
    assert (samples.view(-1, 3, 2).sum(1) == 1).all()
    torch.testing.assert_close(samples.mean(0), probabilities.flatten(), atol=0.01, rtol=0)
    close(torch.autograd.grad(samples[0] @ torch.arange(6.0), probabilities)[0].flatten(), torch.arange(6.0))
    with_initial = torch.cat([samples[:50].detach(), torch.zeros(1, 6)])
    assert torch.equal(latent.unpack(latent.pack(with_initial)), with_initial)
    actions = heads.Categorical(probabilities[:, 0].log().expand(20_000, 3)).sample()
    torch.testing.assert_close(actions.bincount() / 20_000, probabilities[:, 0], atol=0.01, rtol=0)


def test_gaussian_latents():
    latent = GaussianLatent(2)
    close(latent.distribution(torch.zeros(4))[1], [0.79315] * 2)
    q, p = torch.tensor([[1, 0], [0.5, 1]]), torch.tensor([[0.0, 0], [1, 2]])
    close(latent.kl(q, p), 1.13629)
    close(latent.kl(p, q), kl_divergence(Normal(*p), Normal(*q)).sum())
    close(latent.entropy(q), Normal(*q).entropy().sum())


def test_action_distributions():
    close(heads.BoundedNormal(torch.zeros(2)).std, [0.89272])
    close(heads.TanhNormal(torch.zeros(2)).std, [5.0001])
    torch.manual_seed(0)
    policy, action = heads.BoundedNormal(torch.randn(7, 6)), torch.randn(7, 3)
    close(policy.log_prob(action), Normal(policy.mean, policy.std).log_prob(action).sum(1))
    close(policy.entropy(), Normal(policy.mean, policy.std).entropy().sum(1))
    narrow = heads.TanhNormal(torch.tensor([[0.5, -8.0], [-1.0, -8.0]]).repeat(50, 1))
    assert (narrow.for_evaluation() - narrow.mean.tanh()).abs().max() < 0.01
    assert (narrow.sample() - narrow.mean.tanh()).abs().max() > 0.03


def test_laprop_with_adaptive_clipping():
    weight, grad = torch.nn.Parameter(torch.tensor([3.0, 4.0])), torch.tensor([6.0, 8.0])
    clip_adaptively_([weight.data], [grad], 0.3)
    close(grad, [0.9, 1.2])
    optimizer = LaProp([weight], lr=0.1)
    for grad, expected in (([6.0, 8.0], [2.9, 3.9]), ([-0.3, 0.4], [2.87617, 3.82909])):
        weight.grad = torch.tensor(grad)
        optimizer.step()
        close(weight.data, expected)


def test_laprop_warms_up_from_zero():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer, path = LaProp([weight], lr=1.0, clip=None, warmup=4), []
    for _ in range(6):
        weight.grad = -torch.ones(1)
        optimizer.step()
        path.append(weight.item())
    assert path == pytest.approx([0, 0.25, 0.75, 1.5, 2.5, 3.5], abs=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "shape"),
    [(DreamerV1, shape) for shape in [(3, 16, 16), (1, 33, 50), (84, 84, 4), (20, 20)]]
    + [(DreamerV3, shape) for shape in [(3, 16, 16), (1, 32, 48), (96, 96, 3)]],
)
def test_images_of_any_size_and_layout_come_back_in_their_shape(algorithm, shape):
    spec = Spec({"image": Box(shape, "uint8"), "more": {"count": Discrete(5), "grid": Box((2, 2))}}, Box.unit(1))
    model = algorithm(spec, state_size=8, width=8, depth=8, latents=2).model
    more = {"count": torch.ones(2, 3).long(), "grid": torch.ones(2, 3, 2, 2)}
    arrays = model.inputs({"image": torch.full((2, 3, *shape), 255, dtype=torch.uint8), "more": more})
    assert model.encoder(arrays).shape == (2, 3, model.encoder.size)
    decoded = model.decoder(model.rssm.initial(6).features.view(2, 3, -1))
    assert {name: x.shape for name, x in decoded.items()} == {name: x.shape for name, x in arrays.items()}
    assert arrays["image"].shape[2] == (min(shape) if len(shape) == 3 else 1)
    assert (arrays["image"] == 1).all()


@pytest.mark.parametrize("algorithm", [DreamerV1, DreamerV3])
def test_cameras_of_different_sizes_are_decoded_at_any_depth(algorithm):
    shapes = {"front": (3, 84, 84), "wrist": (3, 32, 32)}
    spec = Spec({name: Box(shape, "uint8") for name, shape in shapes.items()}, Box.unit(1))
    model = algorithm(spec, state_size=8, width=8, depth=3, latents=2).model
    decoded = model.decoder(model.rssm.initial(6).features.view(2, 3, -1))
    inputs = model.inputs({name: torch.zeros(2, 3, *shape, dtype=torch.uint8) for name, shape in shapes.items()})
    assert {image.shape[2:] for image in (*decoded.values(), *inputs.values())} == {shapes["front"]}


@pytest.mark.parametrize(
    ("algorithm", "spec", "settings", "message"),
    [
        (DreamerV1, Spec(Box((2,)), Discrete(2)), {}, "needs continuous actions.*experiment=dreamer"),
        (DreamerV1, VECTOR, {"horizon": 1}, "model.horizon must be at least 2"),
        (DreamerV3, VECTOR, {"size": "2m"}, "one of 1m, 12m"),
        (DreamerV3, VECTOR, {"size": "1m", "state_size": 100}, "multiple of 8"),
        (DreamerV3, VECTOR, {"size": "1m", "width": 0}, "model.width must be greater than 0"),
        (DreamerV3, VECTOR, {"size": "1m", "classes": 1}, "model.classes must be at least 2"),
        (DreamerV3, VECTOR, {"size": "1m", "dynamics_weight": -1}, "dynamics_weight must not be negative"),
    ],
)
def test_what_cannot_work_is_refused(algorithm, spec, settings, message):
    with pytest.raises(UserError, match=message):
        algorithm(spec, **settings)
