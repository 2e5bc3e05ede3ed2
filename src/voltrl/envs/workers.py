"""`WorkerEnvs` steps Gymnasium environments in other processes, through Gymnasium's `AsyncVectorEnv`.

That class has one environment in each process, and steps them all. So here each of its environments is a `Shard`: a
group of our copies, whose "action" says which of them take part. `shard.py` has the workers' side.
"""

import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import os
import pickle
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv
from torch import Tensor

from voltrl.core import EnvConfig, Spec
from voltrl.core.record import on_host
from voltrl.envs.protocol import BatchedEnv, Outcome, chosen
from voltrl.envs.shard import Request, Shard, WorkerError, shipped
from voltrl.envs.state.statistics import Statistics
from voltrl.errors import UserError
from voltrl.system.console import say_once
from voltrl.system.processes import end_with_children, how_it_ended, leave_joblib_s_start_method
from voltrl.system.tree import Tree, map_tree

_CLOSING_SECONDS = 5


class WorkerEnvs(BatchedEnv):
    """Each worker has a `SequentialEnvs` of consecutive copies, so the result does not depend on their number.

    Observations come back through shared memory. `options` are those of `SequentialEnvs`.
    """

    def __init__(self, config: EnvConfig, count: int, spec: Spec, **options: Any) -> None:
        self.config, self.spec, self.can_resume = config, spec, options["can_resume"]
        groups = np.array_split(np.arange(count), min(config.workers or 1, count))
        self._firsts = np.array([*(group[0] for group in groups), count])
        self._worker_of = np.repeat(np.arange(len(groups)), np.diff(self._firsts))
        recipe, shard = shipped(config, options), partial(Shard, spec, len(groups[0]), dict(os.environ))
        with self._starting():
            self._pool = AsyncVectorEnv([shard] * len(groups), copy=False, context=_start_method(), daemon=False)
        # Python would wait for the workers when it exits. This ends them before that, also in a rank's process.
        self._end = multiprocessing.util.Finalize(self, _end_workers, (self._pool,), exitpriority=0)
        try:
            self.normalizers = self._ask("build", [(recipe, int(group[0]), len(group)) for group in groups])[0]
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self._worker_of)

    def reset(self, mask: Tensor, seeds: Sequence[int], tasks: Sequence[int] | None = None) -> Tree:
        return self._advance("reset", mask, list(seeds), *[] if tasks is None else [list(tasks)])[0]

    def step(self, actions: Tensor, mask: Tensor | None = None) -> Outcome:
        array = on_host(actions).numpy()
        observation, parts = self._advance("step", mask, array.tolist(), common=(array.dtype.str,))
        columns = zip(*(row for rows in parts for row in rows), strict=True)
        return Outcome(observation, *map(torch.from_numpy, map(np.array, columns)))

    def episode_infos(self, indices: Sequence[int]) -> list[dict[str, float]]:
        shares = [([i - first for i in indices if first <= i < stop],) for first, stop in self._ranges()]
        return [info for infos in self._ask("episode_infos", shares) for info in infos]

    def statistics(self) -> list[Statistics]:
        return [each for part in self._ask_all("statistics") for each in part]

    def use_statistics(self, statistics: Statistics, *, frozen: bool) -> None:
        self._ask_all("use_statistics", statistics, frozen)

    def rewind(self) -> None:
        self._ask_all("rewind")

    def state_dict(self) -> dict[str, Any]:
        parts = self._ask_all("state_dict")
        return {key: [each for part in parts for each in part[key]] for key in parts[0]}

    def load_state_dict(self, state: dict[str, Any]) -> Tensor:
        lists = {key: state[key] for key in ("episodes", "copies") if key in state}
        shares = [({key: each[first:stop] for key, each in lists.items()},) for first, stop in self._ranges()]
        masks, hidden = zip(*self._ask("load_state_dict", shares), strict=True)
        self.hidden_state = {name: change for changes in hidden for name, change in changes.items()}
        return torch.cat(masks)

    def close(self) -> None:
        self._end()

    def _ranges(self) -> Iterator[tuple[int, int]]:
        return pairwise(self._firsts.tolist())

    def _advance(
        self, method: str, mask: Tensor | None, *columns: list[Any], common: tuple[Any, ...] = ()
    ) -> tuple[Tree, list[Any]]:
        """Reset or step the chosen copies. Return their observations, and the other results of their workers."""
        indices = chosen(mask, len(self))
        workers, ends = self._worker_of[indices], indices.searchsorted(self._firsts)
        places = (indices - self._firsts[workers]).tolist()
        shares = [
            (places[start:stop], *(column[start:stop] for column in columns), *common) if stop > start else None
            for start, stop in pairwise(ends.tolist())
        ]
        results = [result for result in self._ask(method, shares) if result is not None]
        rows = np.arange(len(indices)) - ends[workers]
        return map_tree(lambda shared: torch.from_numpy(shared[workers, rows]), self._pool.observations), results

    def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return self._ask(method, [arguments] * self._pool.num_envs)

    def _ask(self, method: str, shares: Sequence[tuple[Any, ...] | None]) -> list[Any]:
        """Call a method of each `Shard` with its own arguments. A worker whose share is None does nothing."""
        requests: list[Request] = [None if share is None else pickle.dumps((method, share)) for share in shares]
        try:
            info = self._pool.step(tuple(requests))[4]
        except (EOFError, OSError):
            raise self._death() from None
        for warning in filter(None, info.get("warning", ())):
            say_once(warning)
        results = [pickle.loads(answer) for answer in info["answer"]]
        for result in results:
            if isinstance(result, UserError | WorkerError):
                raise result
        return results

    def _death(self) -> UserError:
        ended = multiprocessing.connection.wait([process.sentinel for process in self._pool.processes], 1)
        causes = [how_it_ended(each.exitcode or 0) for each in self._pool.processes if each.sentinel in ended]
        return UserError(
            f"A worker process of {self.config.id} {causes[0] if causes else 'stopped answering.'}\n"
            "A run resumes from its last checkpoint if you give the same command and run_dir again. To debug the "
            "simulator in the main process, set env.workers=0."
        )

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """A new process would run the user's script again, unless the script is hidden while the process starts."""
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            yield
        except (EOFError, ConnectionError) as error:
            raise UserError(f"The worker processes of {self.config.id} could not start ({error!r}).") from None
        finally:
            sys.modules["__main__"] = main


def _start_method() -> str:
    """A fork of this process would inherit its OpenGL and CUDA, which do not survive that.

    A fork server imports torch once for all workers, which then start quickly and share that memory.
    """
    leave_joblib_s_start_method()
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return "spawn"
    from multiprocessing import forkserver

    server: Any = forkserver._forkserver  # there is no public way to add to the list
    if Shard.__module__ not in server._preload_modules:
        multiprocessing.set_forkserver_preload([*server._preload_modules, Shard.__module__])
    return "forkserver"


def _end_workers(pool: Any) -> None:
    """Let each worker close its simulators. Gymnasium's own `close` would hang on one that is stuck or dead."""
    pool.closed = True
    for pipe in pool.parent_pipes:
        with suppress(OSError):
            pipe.send(("close", None))
    deadline = time.monotonic() + _CLOSING_SECONDS
    for process, pipe in zip(pool.processes, pool.parent_pipes, strict=True):
        with suppress(OSError, EOFError):  # a worker cannot get to its next message until its last answer is read
            while pipe.poll(max(0.0, deadline - time.monotonic())):
                pipe.recv_bytes()
            end_with_children(process.pid)
        process.join()
        pipe.close()
