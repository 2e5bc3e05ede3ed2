"""These settings say how to read a dataset where its files do not."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from voltrl.errors import require, require_positive
from voltrl.limits import require_sizes

Columns = dict[str, str | list[str] | None]
Terminals = Literal["terminate", "truncate", "continue"]
ActionUnits = Literal["env", "normalized"]
ActionKind = Literal["discrete", "continuous"]
Select = Literal["first", "random", "best"]
Storage = Literal["memory", "disk"]


@dataclass(frozen=True)
class Reading:
    """`OfflineDataModule` describes each setting. If one is None, the file and the environment decide."""

    columns: Columns = field(default_factory=dict)
    episode_length: int | None = None
    terminals: Terminals | None = None
    action_units: ActionUnits | None = None
    num_episodes: int | None = None
    select: Select | None = None
    storage: Storage | None = None
    generated_steps: int | None = None
    select_seed: int | None = None
    actions: ActionKind | None = None

    def __post_init__(self) -> None:
        require_positive(episode_length=self.episode_length, num_episodes=self.num_episodes)
        require_sizes("data", generated_steps=self.generated_steps)
        kinds = {"terminals": Terminals, "action_units": ActionUnits, "select": Select, "storage": Storage}
        for name, kind in {**kinds, "actions": ActionKind}.items():
            value, choices = getattr(self, name), get_args(kind)
            require(value is None or value in choices, f"data.{name} is one of {', '.join(choices)}, not {value}.")
        require(self.num_episodes or not self.select, f"data.select={self.select} needs data.num_episodes=N.")
