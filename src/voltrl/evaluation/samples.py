"""`Samples` keeps a few steps of each episode, with the policy's state, so that a critic can be asked about them."""

from collections.abc import Iterator
from functools import partial
from operator import itemgetter

import numpy as np
from tensordict import TensorDict

from voltrl.core.record import on_host
from voltrl.data.collector import Collector, Transition
from voltrl.system.tree import Tree, map_tree

_STRIDE, _MOST = 16, 16
Played = Iterator[tuple[np.ndarray, Transition]]


class Samples:
    """Of episodes that are played side by side, keeps the first decision, a few later ones, and the last.

    A policy that chooses chunks decides only at the start of each.
    """

    def __init__(self, collector: Collector) -> None:
        self._collector, self._kept = collector, list[Tree]()

    def watch(self, played: Played) -> Played:
        policy, latest = self._collector.policy, None
        before, chunk = _arrays(policy.initial_state(len(self._collector.envs))), getattr(policy, "chunk", 1)
        for length, (episodes, step) in enumerate(played):
            after, (decision, waited) = _arrays(self._collector.state), divmod(length, chunk)
            if not waited:
                if latest is not None and len(latest["episode"]) > len(episodes):
                    self._kept.append(map_tree(itemgetter(~np.isin(latest["episode"], episodes)), latest))
                states = map_tree(itemgetter(episodes), {"state": before, "next": {"state": after}})
                seen = {"observation": step.observation, "action": step.action, "step_count": step.step_count}
                latest = map_tree(np.copy, {"episode": episodes, **seen, **states})
                if decision % _STRIDE == 0 and decision < _STRIDE * _MOST:
                    self._kept.append(latest)
                    latest = None
            before = after
            yield episodes, step
        self._kept += [] if latest is None else [latest]

    def by_episode(self) -> list[Tree]:
        """Return the rows of each episode, in their order."""
        whole = map_tree(lambda *parts: np.concatenate(parts), *self._kept)
        episodes = whole.pop("episode")
        return [map_tree(partial(np.compress, episodes == each, axis=0), whole) for each in np.unique(episodes)]


def _arrays(state: TensorDict) -> Tree:
    return map_tree(lambda column: on_host(column).numpy().copy(), state.to_dict())
