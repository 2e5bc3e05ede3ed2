"""These functions show messages to the person who runs the job."""

import sys
import textwrap

import rich
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from voltrl.system.variables import concealed_in

already_said: set[str] = set()
_prefix = ""


def label_lines(label: str) -> None:
    """Begin each later line of this process with the label. This is for jobs that write to one terminal together."""
    global _prefix
    _prefix = f"[{label}] " if label else ""


def can_draw_bars() -> bool:
    """Jobs that share a terminal would draw over each other's bars."""
    console = rich.get_console()
    return (console.is_terminal or console.is_jupyter) and not _prefix


def say(message: str, style: str | None = None, *, every_rank: bool = False) -> None:
    """Print on rank 0, above any live progress bar. Set `every_rank` for a message about one rank's own work."""
    if every_rank or _is_first_rank():
        message = textwrap.indent(concealed_in(message), _prefix)
        rich.get_console().print(message, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _is_first_rank() -> bool:
    if "torch" not in sys.modules:  # then there are no ranks, and a message need not wait for the import
        return True
    from voltrl.system import distributed

    return distributed.rank() == 0


def say_once(message: str) -> None:
    """Print a message about a setting, which may come up many times in one command."""
    if message not in already_said:
        already_said.add(message)
        say(message)


def task_bar(*, hidden: bool = False) -> Progress:
    """Return a bar for a download or another short task. It vanishes when done, and is off outside a terminal."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeRemainingColumn())
    return Progress(*columns, transient=True, disable=hidden or not can_draw_bars())


def plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
