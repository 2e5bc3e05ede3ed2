"""This file draws windows of consecutive steps in constant time."""

from collections.abc import Callable

import numpy as np
import torch

from voltrl.core.record import Window
from voltrl.errors import UserError


def draw_windows(
    size: int, count: int, whole_windows: Callable[[np.ndarray], np.ndarray], generator: torch.Generator | None = None
) -> np.ndarray:
    """Draw `count` windows uniformly from `size` rows.

    `whole_windows` maps rows to the whole windows that they start.
    """
    tries = count + count // 4 + 8
    found: list[np.ndarray] = []
    while sum(map(len, found)) < count:
        if tries < size:
            found.append(whole_windows(torch.randint(size, (tries,), generator=generator).numpy()))
            tries *= 2
        else:  # at this point, checking every row costs no more than guessing
            if not len(windows := whole_windows(np.arange(size))):
                raise UserError(
                    "The data holds no episode with enough consecutive steps for a window.\n"
                    "Use shorter windows, more data, or a larger data.warmup_steps or data.capacity."
                )
            found.append(windows[torch.randint(len(windows), (count,), generator=generator).numpy()])
    return np.concatenate(found)[:count]


class WindowSampler:
    """Draws uniformly, with replacement, among the windows that a ring of rows holds.

    Rows are numbered in the order written, and each knows how far back and ahead its episode's neighbouring rows are,
    so episodes of several environments can interleave. A draw picks a row, follows the links, and tries again if the
    window is not whole. The cost depends on the fraction of rows that start a window, and not on their number.
    It has no generator of its own: the DataModule seeds torch's for each update.
    """

    def __init__(self, capacity: int, window: Window, first_row: int = 0) -> None:
        self.capacity, self.window, self.first_row = capacity, window, first_row
        self.written = first_row
        self.back, self.ahead, self.step_count = np.zeros((3, capacity), np.int32)

    @property
    def oldest(self) -> int:
        return max(self.first_row, self.written - self.capacity)

    def slots(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self.first_row) % self.capacity

    def link(self, back: np.ndarray, step_count: np.ndarray) -> np.ndarray:
        """Add rows, and return their numbers. `back` is the distance to the episode's previous row, or 0."""
        rows = np.arange(self.written, self.written + len(back))
        self.written += len(back)
        slots = self.slots(rows)
        self.back[slots], self.step_count[slots], self.ahead[slots] = back, step_count, 0
        held = (back > 0) & ((previous := rows - back) >= self.oldest)
        self.ahead[self.slots(previous[held])] = back[held]
        return rows

    def draw(self, count: int) -> np.ndarray:
        """Return row numbers `[count, T + 1]`: the row that each window starts from, then the row each step led to."""
        return draw_windows(self.written - self.oldest, count, lambda rows: self.whole_windows(self.oldest + rows))

    def whole_windows(self, rows: np.ndarray) -> np.ndarray:
        """Return the whole windows whose first unpadded step led to one of `rows`. Padding repeats the nearest row."""
        whole = (self.step_count[self.slots(rows)] > 0) | self.window.across_episodes
        chain = [rows]
        for _ in range(self.window.before + 1):
            slots = self.slots(chain[0])
            back = self.back[slots]
            held = (back > 0) & (chain[0] - back >= self.oldest)
            whole &= held | (self.step_count[slots] == 0)  # overwritten history must not pass for an episode's start
            chain.insert(0, chain[0] - back * held)
        for position in range(1, self.window.length + self.window.after):
            ahead = self.ahead[self.slots(chain[-1])]
            if position < self.window.length:
                whole &= ahead > 0
            chain.append(chain[-1] + ahead)
        return np.stack(chain, 1).compress(whole, 0)
