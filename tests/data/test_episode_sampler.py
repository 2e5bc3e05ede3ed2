from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from voltrl.core import td_mean, td_target
from voltrl.data import Episodes, OfflineDataModule, Window
from voltrl.data.buffers.episode_sampler import EpisodeSampler, Prefetcher
from voltrl.data.buffers.replay import Replay
from voltrl.data.buffers.span import Span
from voltrl.data.buffers.steps import StepSampler
from voltrl.errors import UserError

from layouts import any_episodes, flat, make_episodes
from support import differences

WINDOWS = st.none() | st.builds(Window, st.integers(1, 3), st.integers(0, 2), st.integers(0, 2))


@given(any_episodes(), WINDOWS, st.booleans(), st.sampled_from([3, 200]), st.integers(0, 9))
def test_gives_the_batches_of_a_replay_with_the_same_rows(episodes, window, bootstraps, size, seed):
    data, random = OfflineDataModule(flat(episodes), None), np.random.default_rng(seed)
    count, steps = len(episodes), data.episodes.steps
    optional = {
        "has_final": random.random(count) < 0.5,
        "tasks": np.arange(count),
        "terminals": random.random(steps) < 0.3,
    }
    found = replace(data.episodes, **{key: value for key, value in optional.items() if random.random() < 0.6})
    assume(found.lengths.max() > (window.length if window else 1))
    extras = {"number": np.arange(steps, dtype=np.float32) + 1}
    rows = found.to_rows(data.spec, extras, bootstraps=bootstraps)
    replay = Replay(len(rows["back"]), window)
    replay.append(rows)
    batches = []
    for store in (replay, EpisodeSampler(found, data.spec, window, extras, bootstraps=bootstraps)):
        torch.manual_seed(seed)
        batches.append(store.sample(size).to_dict())
    assert differences(*batches) == []


def test_a_span_ends_with_its_episode_and_its_rewards_stop_at_a_termination():
    """Step k sees k, does k/10 and earns k. Step 2 terminates and goes on, 5 runs out of time, and 7 ends for good."""
    numbers = np.arange(1, 8, dtype=np.float32)
    ends = {"lengths": np.array([5, 2]), "terminated": np.array([False, True]), "terminals": numbers == 2}
    finals = np.float32([[50], [70]])
    episodes = Episodes(numbers[:, None], numbers[:, None] / 10, numbers, final_observations=finals, **ends)
    spec = OfflineDataModule(episodes, None, action_bounds=[-1, 1]).spec
    expected = {  # the chunk, how much of it is known, and the target with γ = ½ and V′ = 8 × the next observation
        1: ([1, 2, 3], 3, 1 + 2 / 2),
        2: ([2, 3, 4], 3, 2),
        3: ([3, 4, 5], 3, 3 + 4 / 2 + 5 / 4 + 50),
        4: ([4, 5, 5], 2, 4 + 5 / 2 + 100),
        5: ([5, 5, 5], 1, 5 + 200),
        6: ([6, 7, 7], 3, 6 + 7 / 2),
        7: ([7, 7, 7], 3, 7),
    }
    (replay := Replay(9)).append(episodes.to_rows(spec))
    for sampler in (EpisodeSampler(episodes, spec, span=Span(chunk=3)), StepSampler(replay, 1, None, None, 3)):
        torch.manual_seed(0)
        batch = sampler.sample(60)
        columns = (
            batch["observation"][:, 0],
            (10 * batch["chunk", "action"][..., 0]).round(),
            batch["chunk", "mask"].sum(1),
            td_target(batch, 8 * batch["next", "observation"], 0.5)[:, 0],
        )
        assert {step: tuple(rest) for step, *rest in zip(*(each.tolist() for each in columns), strict=True)} == expected
        is_cut = ((batch["observation"] == 4) | (batch["observation"] == 5)).float()
        assert (td_mean(batch, is_cut, is_cut), td_mean(batch, 1 - is_cut, is_cut)) == (0, (1 - is_cut).mean())


def test_every_window_of_every_file_is_equally_likely():
    files = [flat(make_episodes(lengths, seed=seed)) for seed, lengths in enumerate([[4], [2, 30, 9], [3] * 8])]
    data = OfflineDataModule(files, None)
    sampler = EpisodeSampler(data.episodes, data.spec, Window(3), {"number": np.arange(data.episodes.steps)})
    torch.manual_seed(0)
    counts = Counter(number for _ in range(1500) for number in sampler.sample(30)["number"][:, 0].tolist())
    assert len(counts) == 2 + 28 + 7 + 8
    assert sum((count - 1000) ** 2 / 1000 for count in counts.values()) < 79  # χ² with 44 degrees, at 0.1%
    with pytest.raises(UserError, match="no episode with 31 consecutive steps"):
        EpisodeSampler(data.episodes, data.spec, Window(31))


def test_a_prefetched_batch_is_used_only_where_it_would_have_been_drawn():
    prefetcher = Prefetcher(lambda generator: torch.rand(2, generator=generator), lambda update: 100 + update)
    for update in (0, 1, 7):
        torch.manual_seed(100 + update)
        found = torch.cat([prefetcher.batch(update), torch.rand(2), prefetcher.batch(update)])
        torch.manual_seed(100 + update)
        assert torch.equal(found, torch.rand(6))
    prefetcher.close()
