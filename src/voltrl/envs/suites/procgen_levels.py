"""This file knows Procgen's games and levels (Cobbe et al., 2020). `batched/procgen.py` plays them."""

from dataclasses import replace
from typing import NamedTuple

from voltrl.core.env_config import EnvConfig
from voltrl.errors import did_you_mean, require

LEVELS = 2**31 - 1

# The returns that score 0 and 100 when easy and when hard, from openai/train-procgen's constants.py.
_GAMES = {
    "bigfish": ((1, 40), (0, 40)),
    "bossfight": ((0.5, 13), (0.5, 13)),
    "caveflyer": ((3.5, 12), (2, 13.4)),
    "chaser": ((0.5, 13), (0.5, 14.2)),
    "climber": ((2, 12.6), (1, 12.6)),
    "coinrun": ((5, 10), (5, 10)),
    "dodgeball": ((1.5, 19), (1.5, 19)),
    "fruitbot": ((-1.5, 32.4), (-0.5, 27.2)),
    "heist": ((3.5, 10), (2, 10)),
    "jumper": ((1, 10), (1, 10)),
    "leaper": ((1.5, 10), (1.5, 10)),
    "maze": ((5, 10), (4, 10)),
    "miner": ((1.5, 13), (1.5, 20)),
    "ninja": ((3.5, 10), (2, 10)),
    "plunder": ((4.5, 30), (3, 30)),
    "starpilot": ((2.5, 64), (1.5, 35)),
}


class Levels(NamedTuple):
    """A range of `size` levels that begins at number `start`. A `size` of 0 means all levels."""

    game: str
    difficulty: str
    start: int
    size: int


def is_procgen(config: EnvConfig) -> bool:
    return config.id.startswith("procgen/")


def levels_of(config: EnvConfig) -> Levels:
    game, start = config.id.removeprefix("procgen/"), config.start_level or 0
    size = 200 if config.num_levels is None else config.num_levels
    require(game in _GAMES, f"Procgen has no game {game}.{did_you_mean(game, _GAMES)} It has {', '.join(_GAMES)}.")
    require(
        start >= 0 and size >= 0 and start + size < LEVELS,
        f"Procgen's levels are numbered from 0 to {LEVELS - 1:,}, and env.start_level={start} with "
        f"env.num_levels={size} goes outside them or leaves none unseen.",
    )
    require(size or not start, "env.num_levels=0 plays all levels, so env.start_level has no effect. Leave it out.")
    return Levels(game, config.difficulty or "easy", start, size)


def unseen_levels(config: EnvConfig) -> EnvConfig:
    """Return the task that evaluation plays: in Procgen, the levels after the training ones, and else `config`."""
    if not is_procgen(config) or not (levels := levels_of(config)).size:
        return config
    first = levels.start + levels.size
    return replace(config, start_level=first, num_levels=max(1, LEVELS - 1 - first))


def levels_to_test(env: EnvConfig, trained: EnvConfig | None, start: int | None, size: int | None) -> list[EnvConfig]:
    """Return the game on the levels to test on. If those are all unseen, add the game on the levels of training.

    Args:
        trained: The environment of training, if it is known.
        start, size: The levels that the user has chosen. By default they are all those after the training ones.
    """
    seen = levels_of(trained) if trained is not None and is_procgen(trained) else None
    if start is None:
        start = seen.start + seen.size if seen is not None and size != 0 else 0
    if size is None:
        size = max(1, LEVELS - 1 - start) if start else 0
    tested = replace(env, start_level=start, num_levels=size)
    if seen is None or levels_of(tested)[:2] != seen[:2] or not (size and seen.size):
        return [tested]
    are_unseen = start >= seen.start + seen.size or start + size <= seen.start
    return [tested, replace(env, start_level=seen.start, num_levels=seen.size)] if are_unseen else [tested]


def return_range(config: EnvConfig) -> tuple[float, float] | None:
    levels = levels_of(config)
    return dict(zip(("easy", "hard"), _GAMES[levels.game], strict=True)).get(levels.difficulty)
