"""Scores are normalised as in D4RL (Fu et al., 2020) and Procgen, and Atari's by human play.

For dm_control, they are a tenth of the return.
"""

from voltrl.core.env_config import EnvConfig
from voltrl.envs.suites.atari_games import human_range
from voltrl.envs.suites.defaults import is_atari
from voltrl.envs.suites.procgen_levels import is_procgen, return_range
from voltrl.errors import require

# The returns of a random and an expert policy, from d4rl/infos.py, by the name of the task in Gymnasium.
_REFERENCE_RETURNS = {
    "HalfCheetah": (-280.178953, 12135.0),
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
    "Ant": (-325.6, 3879.7),
    "AdroitHandPen": (96.262799, 3076.8331017826877),
    "AdroitHandHammer": (-274.856578, 12794.134825156867),
    "AdroitHandDoor": (-56.512833, 2880.5693087298737),
    "AdroitHandRelocate": (-6.425911, 4233.877797728884),
}


def reference_returns(env: EnvConfig) -> tuple[float, float] | None:
    if env.reference_returns is None:
        if env.id.startswith("dmc/"):
            return 0.0, 1000.0
        if is_atari(env):
            return human_range(env.id.removeprefix("atari/"))
        if is_procgen(env):
            return return_range(env)
        if "AdroitHandPen-" in env.id and env.max_episode_steps != 100:  # D4RL's limit, which is half of Gymnasium's
            return None
        return _REFERENCE_RETURNS.get(env.id.removeprefix("envpool/").rpartition(":")[2].partition("-v")[0])
    low, high = env.reference_returns
    require(low < high, f"env.reference_returns is [random, expert], with the lower first, not [{low}, {high}].")
    return low, high


def normalized_score(episode_return: float, env: EnvConfig) -> float | None:
    """Scale a return so that random is 0 and expert is 100, unclipped.

    Return None if there are no reference returns.
    """
    if (references := reference_returns(env)) is None:
        return None
    low, high = references
    return 100 * (episode_return - low) / (high - low)
