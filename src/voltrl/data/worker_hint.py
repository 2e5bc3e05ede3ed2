"""A run says once when `env.workers` would make it faster."""

import time
from collections.abc import Callable

from voltrl.data.collector import Collector
from voltrl.envs.sequential import SequentialEnvs
from voltrl.system.console import say

_SLOW_STEP = 1e-3  # seconds; talking to a worker takes about a fifth of this
_JUDGED_AFTER, _SHORTEST_RUN = 20, 0.25  # seconds


class WorkerHint:
    """Compares the time in the environments with the time that passes. A warm-up is all stepping, and is left out."""

    def __init__(self, collector: Collector, count_updates: Callable[[], int]) -> None:
        self._collector, self._count_updates, self._updates = collector, count_updates, count_updates()
        self._is_open = isinstance(collector.envs, SequentialEnvs) and len(collector.envs) > 1
        self._whole = self._reading()
        self._since: tuple[float, float, int] | None = None

    def before_step(self) -> None:
        """Measure from one stretch of collection to a later one, so that the updates between them count in full."""
        if self._is_open and (updates := self._count_updates()) != self._updates:
            self._updates, self._since = updates, self._since or self._reading()
            self._judge(self._since, _JUDGED_AFTER)

    def at_the_end(self) -> None:
        if self._is_open:
            self._judge(self._whole, _SHORTEST_RUN)

    def _reading(self) -> tuple[float, float, int]:
        return time.perf_counter(), self._collector.seconds_stepping, self._collector.rounds * len(self._collector.envs)

    def _judge(self, since: tuple[float, float, int], shortest: float) -> None:
        passed, stepping, steps = (now - then for now, then in zip(self._reading(), since, strict=True))
        if passed < shortest or not steps:
            return
        self._is_open, envs = False, self._collector.envs
        if stepping > passed / 2 and stepping / steps > _SLOW_STEP:
            say(
                f"Stepping {envs.config.id} takes {stepping / passed:.0%} of the time, at "
                f"{1000 * stepping / steps:.1f} ms a step. Add env.workers={min(len(envs), 8)} to step its copies in "
                "parallel. The result stays the same, so you can add it when you resume."
            )
