"""A `Shard` is the workers' side of `WorkerEnvs`. To Gymnasium it looks like one environment."""

import faulthandler
import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
import rich
import torch

from voltrl.core import EnvConfig, Spec
from voltrl.core.spec import MASK
from voltrl.envs.sequential import SequentialEnvs
from voltrl.envs.task_sets import tasks_of
from voltrl.errors import UserError
from voltrl.system.processes import STOP_SIGNALS, end_with_children, ignore_submitit_s_signal
from voltrl.system.tree import Tree, map_tree

Request = bytes | None
"""A pickled method name with its arguments. Tensors that are not pickled first would each get shared memory."""

_GRACE_SECONDS = 1


class WorkerError(Exception):
    """A bug in an environment that runs in a worker. The message has that worker's traceback."""


def shipped(config: EnvConfig, options: dict[str, Any]) -> bytes:
    """Pack what a worker needs to build the environment. That includes what a script or a notebook has defined."""
    configs = tasks_of(config) or [config]
    registered = [found for each in configs if (found := gymnasium.registry.get(each.id.removeprefix("__main__:")))]
    names = [each.entry_point for each in configs] + [each.entry_point for each in registered]
    names += [wrapper.get("entry_point") for each in configs for wrapper in each.wrappers or []]
    in_main = [name[len("__main__:") :] for name in names if isinstance(name, str) and name.startswith("__main__")]
    classes = {name: getattr(sys.modules["__main__"], name) for name in in_main}
    try:
        return cloudpickle.dumps((config, options, registered, classes))
    except Exception as error:  # an object can refuse in any way
        raise UserError(
            f"{config.id} cannot be sent to a worker process: {error}\n"
            "Give a function that makes the environment, or register it in a module of its own."
        ) from None


class Shard(gymnasium.Env):
    """Its observation has a row for each of up to `width` copies. Its action is a `Request`, for it or for its batch.

    Args:
        variables: The environment variables of the process that starts the workers.
    """

    def __init__(self, spec: Spec, width: int, variables: dict[str, str]) -> None:
        self._rows = spec.blank_observations(width)
        if spec.has_mask:
            self._rows[MASK][:] = True
        self.observation_space, self.action_space = _space_of(self._rows), _Requests()
        self._variables, self._has_mask, self._warnings = variables, spec.has_mask, list[str]()
        self._envs: SequentialEnvs = None  # type: ignore[assignment]

    def step(self, request: Request) -> tuple[Tree, float, bool, bool, dict[str, Any]]:
        try:
            method, arguments = ("", ()) if request is None else pickle.loads(request)
            answer = (getattr(self, f"_{method}", None) or getattr(self._envs, method))(*arguments) if method else None
        except UserError as error:
            answer = error
        except Exception:
            answer = WorkerError(f"An environment failed in a worker process:\n\n{traceback.format_exc()}")
        warning = {"warning": self._warnings.pop()} if self._warnings else {}
        return self._rows, 0.0, False, False, {"answer": pickle.dumps(answer), **warning}

    def close(self) -> None:
        if self._envs is not None:
            self._envs.close()
            sys.stdout.flush()
            if not multiprocessing.parent_process().is_alive():  # type: ignore[union-attr]
                end_with_children(os.getpid())  # otherwise Gymnasium would print that its pipe is broken

    def _build(self, recipe: bytes, first: int, count: int) -> Sequence[str]:
        _become_worker(self._variables)
        config, options, registered, classes = pickle.loads(recipe)
        vars(sys.modules["__main__"]).update(classes)
        gymnasium.registry.update({each.id: each for each in registered})
        self._envs = SequentialEnvs(config, count, first=first, has_info_mask=self._has_mask, **options)
        self._envs.masks.warn = self._warnings.append  # the main process has not seen what happens in an episode
        return self._envs.normalizers

    def _reset(self, mask: list[bool], seeds: Sequence[int], tasks: Sequence[int] | None) -> None:
        self._show(self._envs.reset(np.array(mask), seeds, tasks))

    def _step(self, mask: list[bool], actions: list[Any], dtype: str) -> list[list[Any]]:
        """Return the `Outcome`'s rewards, ends, successes and skipped repeats. Lists pickle faster than tensors."""
        outcome = self._envs.step(torch.from_numpy(np.array(actions, dtype)), None if all(mask) else np.array(mask))
        self._show(outcome.observation)
        success = [math.nan] * len(mask) if outcome.success is None else outcome.success.tolist()
        skipped = [0] * len(mask) if outcome.skipped_repeats is None else outcome.skipped_repeats.tolist()
        return [outcome.reward.tolist(), outcome.terminated.tolist(), outcome.truncated.tolist(), success, skipped]

    def _use_statistics(self, statistics: dict[str, Any], frozen: bool) -> None:
        self._envs.use_statistics(statistics, frozen=frozen)

    def _load_state_dict(self, state: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, dict[str, str]]:
        self._show(self._envs.load_state_dict(state))
        return self._envs.is_running, self._envs.step_count, dict(self._envs.hidden_state)

    def _show(self, observation: Tree) -> None:
        """Put the observations in the first rows."""
        map_tree(lambda rows, new: np.copyto(rows[: len(new)], new.numpy()), self._rows, observation)


class _Requests(gymnasium.Space):
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Requests)


def _space_of(rows: Tree) -> gymnasium.Space:
    """Gymnasium sizes the shared memory by this space. Its bounds are not used."""
    if isinstance(rows, dict):
        return gymnasium.spaces.Dict({key: _space_of(part) for key, part in rows.items()})
    return gymnasium.spaces.Box(0, 1, rows.shape, rows.dtype.type)


def _become_worker(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)
    torch.set_num_threads(1)
    rich.get_console().quiet = True  # the main process has built a copy too, and has said what there is to say
    faulthandler.enable()
    for number in STOP_SIGNALS:  # a scheduler signals every process, and the run needs its workers in order to save
        signal.signal(number, lambda *_: None)
    ignore_submitit_s_signal()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An idle worker ends by itself when the run is killed, and closes its simulators. This ends a busy one."""
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    time.sleep(_GRACE_SECONDS)
    end_with_children(os.getpid())
