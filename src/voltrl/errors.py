"""Errors that a person can fix, as opposed to bugs."""

import difflib
import errno
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in a setting, a file or the installation. The command line prints the message without a traceback."""


class DivergedError(UserError):
    """A loss, a weight or an action is not finite."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} No checkpoint was replaced.\nTry trainer.precision=32, smaller rewards, or a new run with "
            "a lower learning rate (init_from= keeps the weights)."
        )


class Interrupted(SystemExit):
    """A signal stopped training, after a checkpoint was saved. Exits with the shell's status for that signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal = signal.Signals(signal_number)


class OutOfTime(SystemExit):
    """`trainer.max_time` stopped training, after a checkpoint was saved."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def listing(items: Sequence[str], most: int = 8) -> str:
    """The items on indented lines of their own, to follow a colon."""
    shown = items if len(items) <= most else [*items[:most], f"and {len(items) - most} more"]
    return "".join(f"\n  {item}" for item in shown)


def did_you_mean(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the closest choice, with a leading space, or nothing."""
    close = difflib.get_close_matches(name, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]}?" if close else ""


_ELSEWHERE = {
    **{"learning_rate": "lr", "gamma": "discount", "tau": "target_rate", "buffer_size": "capacity"},
    **{"learning_starts": "warmup_steps", "total_timesteps": "env_steps", "n_envs": "num_envs"},
}
"""What Stable-Baselines3 and CleanRL call our settings."""


def did_you_mean_setting(key: str, known: Iterable[str]) -> str:
    """Like `did_you_mean`, for a dotted key. Its last part decides, since a shared section makes any two look alike."""
    section, dot, name = key.rpartition(".")
    name, ends = _ELSEWHERE.get(name, name), {each: each.rpartition(".")[2] for each in known}
    closest = difflib.get_close_matches(name, ends.values(), n=1, cutoff=0.7)
    return did_you_mean(section + dot + name, [each for each, end in ends.items() if end in closest], cutoff=0)


def is_out_of_memory(error: BaseException) -> bool:
    """torch reports a failed allocation as a RuntimeError, whose wording depends on the device."""
    phrases = ("can't allocate memory", "out of memory", "std::bad_alloc", "Storage size calculation overflowed")
    return (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases))
    )


@contextmanager
def explaining_memory() -> Iterator[None]:
    """For the sizes that no estimate has caught."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = (str(error) or type(error).__name__).splitlines()[0][:200]
        raise UserError(
            f"Memory ran out: {cause}\nLower data.batch_size, data.num_envs, data.capacity or the model's sizes, such "
            "as model.width. Or give the job more memory."
        ) from None
