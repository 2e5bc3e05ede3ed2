"""`WorkerEnvs` steps Gymnasium environments in other processes, through Gymnasium's `AsyncVectorEnv`.

That class has one environment in each process, and steps them all. So here each of its environments is a `Shard`: a
group of our copies, whose "action" says which of them take part. `shard.py` has the workers' side.
"""

import math
import multiprocessing
import multiprocessing.connection
import multiprocessing.util
import os
import pickle
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, pairwise
from types import ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv
from torch import Tensor

from voltrl.core import EnvConfig, Spec
from voltrl.core.record import on_host
from voltrl.envs.infos import as_columns
from voltrl.envs.protocol import BatchedEnv, Chosen, Outcome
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
        super().__init__(config, count, can_resume=options["can_resume"])
        self.spec = spec
        groups = np.array_split(np.arange(count), min(config.workers or 1, count))
        self._shares = [slice(*ends) for ends in pairwise([*(int(group[0]) for group in groups), count])]
        self._places = np.nonzero(np.arange(len(groups[0])) < np.array([[len(group)] for group in groups]))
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

    def reset(self, mask: Chosen, seeds: Iterable[int], tasks: Sequence[int] | None = None) -> Tree:
        chosen, seeds = self._chosen(mask), list(seeds)
        requests = []
        for share in self._shares:
            own = slice(chosen[: share.start].sum(), chosen[: share.stop].sum())
            arguments = chosen[share].tolist(), seeds[own], None if tasks is None else list(tasks[own])
            requests.append(arguments if seeds[own] else None)
        self._ask("reset", requests)
        self._count_reset(chosen)
        return self._observation()

    def step(self, actions: Tensor, mask: Chosen | None = None) -> Outcome:
        valid, array = self._chosen(mask), on_host(actions).numpy()
        requests = [(valid[share].tolist(), array[share].tolist(), array.dtype.str) for share in self._shares]
        answers = self._ask("step", [request if any(request[0]) else None for request in requests])
        parts = [
            answer or [[blank] * len(request[0]) for blank in (0.0, False, False, math.nan, 0)]
            for request, answer in zip(requests, answers, strict=True)
        ]
        reward, terminated, truncated, success, skipped = (
            np.array(list(chain(*each))) for each in zip(*parts, strict=True)
        )
        flags = self._count_step(valid, terminated, truncated)
        return Outcome(
            self._observation(), torch.from_numpy(reward), *flags, torch.from_numpy(success), torch.from_numpy(skipped)
        )

    def episode_infos(self, indices: np.ndarray) -> dict[str, Tensor]:
        shares = [(indices[(each.start <= indices) & (indices < each.stop)] - each.start,) for each in self._shares]
        return as_columns(list(chain(*self._ask("summaries", shares))))

    def statistics(self) -> list[Statistics]:
        return [each for part in self._ask_all("statistics") for each in part]

    def use_statistics(self, statistics: Statistics, *, frozen: bool) -> None:
        self._ask_all("use_statistics", statistics, frozen)

    def rewind(self) -> None:
        self._ask_all("rewind")

    def state_dict(self) -> dict[str, Any]:
        parts = self._ask_all("state_dict")
        return {key: [each for part in parts for each in part[key]] for key in parts[0]}

    def load_state_dict(self, state: dict[str, Any]) -> Tree:
        shares = [({key: state[key][share] for key in ("episodes", "copies")},) for share in self._shares]
        is_running, step_counts, hidden = zip(*self._ask("load_state_dict", shares), strict=True)
        self.is_running, self.step_count = np.concatenate(is_running), np.concatenate(step_counts)
        self.hidden_state = {name: change for changes in hidden for name, change in changes.items()}
        return self._observation()

    def close(self) -> None:
        self._end()

    def _observation(self) -> Tree:
        return map_tree(lambda shared: torch.from_numpy(shared[self._places]), self._pool.observations)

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
