"""The process of one side of a row. It works a lap whenever a line comes in, and answers with a line of JSON."""

import importlib
import json
import os
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode


class Laps:
    """The work calls `tick` after each of its steps. That returns at once within a lap, and otherwise waits."""

    def __init__(self, ticks: int, warmup: int, device: str) -> None:
        self.ticks, self.left, self.device = ticks, warmup, device
        self._answers = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # whatever the work prints goes to the log
        self._started, self._counter = time.perf_counter(), None

    def tick(self) -> None:
        self.left -= 1
        if self.left > 0:
            return
        if self.device == "cuda":
            torch.cuda.synchronize()
        answer = {"seconds": time.perf_counter() - self._started, "peak_bytes": self._peak_bytes()}
        if self._counter is not None:
            answer["flops"] = self._counter.get_total_flops()
        print(json.dumps(answer), file=self._answers)
        command = sys.stdin.readline().strip()
        if not command:
            os._exit(0)
        if command == "count":  # this slows the work, so it is the last lap
            self._counter = FlopCounterMode(display=False).__enter__()
        self.left, self._started = self.ticks, time.perf_counter()

    def repeat(self, step: Callable[[], Any]) -> None:
        while True:
            step()
            self.tick()

    def _peak_bytes(self) -> int:
        if self.device == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    side = json.loads(sys.argv[1])
    laps = Laps(side["ticks"], side["warmup"], side["device"])
    getattr(importlib.import_module(f"speed.{side['module']}"), side["function"])(laps, *side["arguments"])
