"""Errors that a person can fix, as opposed to bugs."""

import difflib
import signal
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in a setting, a file or the installation. The command line prints the message without a traceback."""


class Interrupted(SystemExit):
    """A signal stopped training, after a checkpoint was saved. Exits with the shell's status for that signal."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)
        self.signal = signal.Signals(signal_number)


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_positive(**settings: float | None) -> None:
    """Refuse the first setting that is given and not above zero."""
    for name, value in settings.items():
        require(value is None or value > 0, f"{name} must be greater than 0, not {value}.")


def require_not_negative(**settings: float) -> None:
    for name, value in settings.items():
        require(value >= 0, f"{name} must not be negative, and is {value}.")


def require_fraction(**settings: float) -> None:
    for name, value in settings.items():
        require(0 <= value <= 1, f"{name} must be between 0 and 1, not {value}.")


def did_you_mean(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the closest choice, with a leading space, or nothing."""
    close = difflib.get_close_matches(name, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]}?" if close else ""
