import math

import numpy as np
import pytest
import torch
from torch.nn.functional import silu

from voltrl.algorithms.qtransformer import QTransformer, QTransformerBC
from voltrl.algorithms.qtransformer.networks import attention_mask
from voltrl.core import Box, Spec


def spec(state_size, action_size):
    return Spec(Box((state_size,)), Box((action_size,), low=(-1,) * action_size, high=(1,) * action_size))


def random_network(action_size=3, **settings):
    """Weights large enough for every input to matter."""
    torch.manual_seed(0)
    network = QTransformerBC(
        spec(5, action_size), **{"width": 16, "heads": 2, "bins": 7, "history": 4, **settings}
    ).network
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return network.eval()


@pytest.mark.parametrize(
    ("state_size", "action_size", "width", "bins", "dueling", "count"),
    [
        (17, 6, 256, 4, False, 2_237_444),
        (17, 6, 256, 256, False, 2_366_720),
        (17, 6, 128, 128, True, 708_737),
        (11, 3, 128, 128, False, 658_304),
    ],
)
def test_parameter_counts(state_size, action_size, width, bins, dueling, count):
    model = QTransformer(spec(state_size, action_size), width=width, bins=bins, dueling=dueling, layers=3, history=4)
    assert sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad) == count


def test_layers_and_heads_reach_the_network():
    assert [block.heads for block in random_network(layers=5, heads=4).blocks] == [4] * 5


def test_mask():
    assert attention_mask(4, 3).tolist() == [[column < seen for column in range(6)] for seen in (4, 4, 4, 4, 5, 6)]


def test_forward_matches_the_equations_written_out():
    network, states, prefix = (
        random_network(layers=1, rotary_base=0.2, dueling=True),
        torch.randn(4, 5),
        torch.tensor([2, 6]),
    )
    block, head = network.blocks[0], network.head

    def rms(x, norm):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * norm.weight

    def turn(vector, position):
        turned = torch.complex(vector[:4], vector[4:]) * torch.exp(1j * position * 0.2 ** (-2 * torch.arange(4) / 8))
        return torch.cat([turned.real, turned.imag])

    x = torch.cat(
        [network.state_embedding(states) + network.step_embedding.weight[6:10], network.bin_embedding(prefix)]
    )
    q, k, v = block.query_key_value(rms(x, block.attention_norm)).view(6, 3, 2, 8).unbind(1)
    attended = torch.zeros(6, 2, 8)
    for i, seen in enumerate((4, 4, 4, 4, 5, 6)):
        for h in range(2):
            scores = torch.stack([turn(q[i, h], i) @ turn(k[j, h], j) / math.sqrt(8) for j in range(seen)])
            attended[i, h] = scores.softmax(0) @ v[:seen, h]
    x = x + block.attention_out(attended.flatten(1))
    gate, up = block.gate_up(rms(x, block.feedforward_norm)).chunk(2, -1)
    hidden = silu(head.hidden(rms(x + block.down(silu(gate) * up), network.norm)[3:]))
    expected = head.value(hidden) + head.advantage(hidden) - head.advantage(hidden).mean(-1, keepdim=True)
    torch.testing.assert_close(
        network(states[None], torch.tensor([9]), prefix[None])[0], expected, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"action_size": 1},
        {"history": 1, "action_size": 6},
        {"dueling": True},
        {"history": 1, "chunk": 2},
        {"chunk": 2},
    ],
)
def test_cached_acting_equals_the_uncached_passes(settings):
    network = random_network(**settings)
    states, step = torch.randn(32, network.history, 5), torch.arange(32)
    prefix = torch.zeros(32, 0, dtype=torch.long)
    for _ in range(network.action_size):
        logits = network(states, step, prefix)
        prefix = torch.cat([prefix, logits[:, -1:].argmax(-1)], 1)
    bins, cached_logits = network.greedy(states, step)
    assert torch.equal(bins, prefix)
    torch.testing.assert_close(cached_logits, logits, atol=1e-5, rtol=1e-4)


def test_a_row_sees_only_earlier_bins():
    network, states, step = random_network(), torch.randn(1, 4, 5), torch.tensor([5])
    changed = network(states, step, torch.tensor([[1, 2]])) != network(states, step, torch.tensor([[1, 3]]))
    assert changed.any(-1).tolist() == [[False, False, True]]


def test_states_before_the_episode_are_ignored():
    network, states, prefix = random_network(), torch.randn(1, 4, 5), torch.tensor([[1, 2]])
    other = torch.cat([torch.randn(1, 2, 5), states[:, 2:]], 1)
    assert torch.equal(network(states, torch.tensor([1]), prefix), network(other, torch.tensor([1]), prefix))
    assert not torch.equal(network(states, torch.tensor([2]), prefix), network(other, torch.tensor([2]), prefix))


def test_episodes_may_outlast_the_step_table():
    network, states = random_network(step_embeddings=10), torch.randn(1, 4, 5)
    assert torch.equal(network.greedy(states, torch.tensor([5000]))[1], network.greedy(states, torch.tensor([12]))[1])


def test_acting_has_no_dropout_and_keeps_the_training_mode():
    model = QTransformerBC(spec(5, 3), dropout=0.9, history=4, bins=200)
    observations, actions = np.random.default_rng(0).normal(size=(50, 5)), []
    for _ in range(2):
        actions.append(model.policy().act(observations))
    assert np.array_equal(*actions)
    assert all(module.training for module in model.modules())
