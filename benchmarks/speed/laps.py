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

from voltrl.cli.run.allocator import keep_freed_memory


class Laps:
    """The work calls `tick` after each of its steps. That returns at once within a lap, and otherwise waits.

    With `counts_flops`, the work must run eagerly, because the counter cannot see into a compiled graph.
    """

    def __init__(self, ticks: int, warmup: int, device: str, counts_flops: bool, cpu_time: bool) -> None:
        self.ticks, self.left, self.device, self.counts_flops = ticks, warmup, device, counts_flops
        self._answers = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # whatever the work prints goes to the log
        self._clock = time.process_time if cpu_time else time.perf_counter
        self._started, self._counter = self._clock(), None

    def tick(self) -> None:
        self.left -= 1
        if self.left > 0:
            return
        if self.device == "cuda":
            torch.cuda.synchronize()
        answer = {"seconds": self._clock() - self._started, "peak_bytes": self._peak_bytes()}
        if self._counter is not None:
            answer["flops"] = self._counter.get_total_flops()
        print(json.dumps(answer), file=self._answers)
        if not sys.stdin.readline():
            os._exit(0)
        if self.counts_flops:
            self._counter = flop_counter().__enter__()
        self.left, self._started = self.ticks, self._clock()

    def repeat(self, step: Callable[[], Any]) -> None:
        while True:
            step()
            self.tick()

    def _peak_bytes(self) -> int:
        if self.device == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def flop_counter() -> Any:
    """Return torch's counter, which here also knows oneDNN's linear layer."""
    from torch.utils.flop_counter import FlopCounterMode

    def linear(inputs: torch.Size, *_: Any, out_shape: torch.Size, **__: Any) -> int:
        return 2 * inputs[-1] * out_shape.numel()

    known = {torch.ops.mkldnn._linear_pointwise: linear} if torch.backends.mkldnn.is_available() else {}
    return FlopCounterMode(display=False, custom_mapping=known)


if __name__ == "__main__":
    side = json.loads(sys.argv[1])
    laps = Laps(side["ticks"], side["warmup"], side["device"], side["counts_flops"], side["cpu_time"])
    work = getattr(importlib.import_module(f"speed.{side['module']}"), side["function"])
    keep_freed_memory()  # every side gets the allocator's settings of `voltrl train`
    work(laps, *side["arguments"])
