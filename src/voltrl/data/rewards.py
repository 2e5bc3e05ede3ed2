"""`data.rewards` changes the rewards that a method learns from, alike in a dataset and online."""

from dataclasses import dataclass
from typing import Any, Self, get_type_hints

from voltrl.datasets.episodes import Episodes, chunks
from voltrl.errors import require
from voltrl.system.arguments import checked

RewardSettings = dict[str, float | None]


@dataclass(frozen=True)
class Rewards:
    """With `sparse_at`, a reward becomes 1 if it is at least that, and otherwise 0. It is then scaled, and shifted."""

    sparse_at: float | None = None
    scale: float = 1.0
    shift: float = 0.0

    @classmethod
    def of(cls, settings: RewardSettings | None) -> Self:
        rewards = cls(**checked(settings or {}, get_type_hints(cls), "data.rewards", "data.rewards."))
        require(rewards.scale != 0, "A scale of 0 in data.rewards would leave nothing to learn from. Give another.")
        return rewards

    def __bool__(self) -> bool:
        return self != Rewards()

    def __call__(self, rewards: Any) -> Any:
        """Map an array or a tensor to one of the same type."""
        if self.sparse_at is not None:
            rewards = 0 * rewards + (rewards >= self.sparse_at)
        return self.scale * rewards + self.shift

    def applied_to(self, episodes: Episodes) -> Episodes:
        if not self:
            return episodes
        store = episodes.store.after(repr(self))
        arrays = store.keep("rewards", lambda: ({"rewards": self(rows)} for rows in chunks(episodes.rewards)))
        return episodes.changed(repr(self), recorded_returns=episodes.returns, **arrays)
