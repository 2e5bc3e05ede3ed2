"""A `GraphedFunction` has a graph for each path that its function takes. A path that it cannot compile is eager."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from voltrl.errors import UserError
from voltrl.graphs.backends import BackendError, build
from voltrl.graphs.graph import Graph
from voltrl.graphs.numbers import Numbers, Varying, is_number
from voltrl.graphs.recording import Recording
from voltrl.graphs.structure import Structure, split
from voltrl.graphs.tape import UnrecordableError
from voltrl.graphs.watch import Entry
from voltrl.system.console import say_once

MOST_GRAPHS, MOST_RECORDINGS = 12, 60
NO_GRAPH: Any = object()


class History:
    """What a function has learned from its calls so far. A checkpoint keeps this, and no graph.

    Attributes:
        varying: The paths of numbers that have changed. A number starts as a constant of a graph, and is then an input.
        digests: Those of the different tapes that have been compiled.
    """

    def __init__(self) -> None:
        self.varying, self.digests, self.has_given_up = set[str](), set[str](), False
        self.functions: WeakSet[GraphedFunction] = WeakSet()

    def state_dict(self) -> dict[str, Any]:
        varying = self.varying.union(*(function.changed_numbers() for function in self.functions))
        return {"varying": sorted(varying), "graphs": sorted(self.digests), "has_given_up": self.has_given_up}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.varying, self.digests, self.has_given_up = (
            set(state["varying"]),
            set(state["graphs"]),
            state["has_given_up"],
        )
        self.release()

    def release(self) -> None:
        for function in self.functions:
            function.release()


class GraphedFunction:
    """Whether a call has a graph follows from its arguments, the state that it reads, and the `history`.

    So a resumed run takes each call the same way as an uninterrupted one, and gets the same bits.

    Args:
        name: What messages call the function.
        root: The object whose attributes the function reads.
        ignored: The names of attributes that the function replaces while it runs, or that make no difference to it.
        takes_arrays: The function does the same with a tensor as with a NumPy array.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        root: Any,
        backend: str,
        *,
        ignored: Collection[str] = (),
        history: History | None = None,
        takes_arrays: bool = False,
    ) -> None:
        self._function, self._name, self._root, self._backend, self._ignored = function, name, root, backend, ignored
        self.history, self._takes_arrays = history or History(), takes_arrays
        self._reasons: set[str] = set()
        self.history.functions.add(self)
        self.release()

    def __call__(self, *arguments: Any) -> Any:
        """Return the function's result, or `NO_GRAPH` if the caller has to do the work eagerly."""
        if Recording.current is not None or self.history.has_given_up:  # a recording must see the operations
            return NO_GRAPH
        tensors: list[Tensor] = []
        try:
            structure = split(arguments, tensors, self._takes_arrays)
        except UnrecordableError as reason:
            return self._refuse(str(reason))
        key = structure, torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        for graph in self._graphs[key]:
            if graph.applies():
                return graph(tensors)
        if paths := self.changed_numbers():
            self.history.varying |= paths
            self._graphs.clear()
        if any(numbers.hold() for numbers in self._eager[key]):
            return NO_GRAPH
        if self.recordings >= MOST_RECORDINGS:
            self.history.has_given_up = True
            self.history.release()
            return self._refuse("reads a tensor, a list or another object that is replaced again and again")
        new = self._new_graph(key, tensors)
        return NO_GRAPH if new is None else new(tensors)

    def release(self) -> None:
        """Drop all graphs. Later calls record them again."""
        self._graphs: dict[Any, list[Graph]] = defaultdict(list)
        self._eager: dict[Any, list[Numbers]] = defaultdict(list)
        self.recordings = 0

    def changed_numbers(self) -> set[str]:
        """Return the paths of the numbers that are constants of a graph, and have another value now."""
        changed = [entry for graphs in self._graphs.values() for graph in graphs for entry in graph.watch.changed()]
        return {entry.path for entry in changed if is_number(entry.value)} - self.history.varying

    def _new_graph(self, key: tuple[Structure, bool], tensors: list[Tensor]) -> Graph | None:
        self.recordings += 1
        made: list[Recording] = []
        digests = self.history.digests
        try:
            recording = self._record(key[0], tensors, made)
            digest = recording.tape.digest()
            if digest not in digests and len(digests) >= MOST_GRAPHS:
                raise UnrecordableError(f"would need more than {MOST_GRAPHS} graphs")
            graph = Graph(recording, partial(build, recording.tape, self._backend, self._name))
            digests.add(digest)
        except (UnrecordableError, BackendError) as reason:
            made[0].watch.fix_flags()
            made[0].numbers.sources.clear()
            self._eager[key].append(made[0].numbers)
            self._refuse(str(reason), is_always=not any(self._graphs.values()))
            return None
        self._graphs[key] = [graph, *self._graphs[key][: 2 * MOST_GRAPHS]]
        return graph

    def _record(self, structure: Structure, tensors: list[Tensor], made: list[Recording]) -> Recording:
        """A call may fill a cache, if the next call then does the same work and changes nothing."""
        first = self._record_once(structure, tensors, made)
        if not first.changes:
            return first
        if not (others := [change for change in first.changes if not _fills_a_cache(change)]):
            before = [(entry, entry.key in entry.holder) for entry in first.changes]
            for _, holder, key, value in first.changes:
                holder[key] = value
            second = self._record_once(structure, tensors, made)
            if not (others := second.changes) and second.tape == first.tape:
                return second
            for (_, holder, key, _), was_there in before:
                holder.update({key: None}) if was_there else holder.pop(key)
        raise UnrecordableError(f"changes {(others or first.changes)[0].path} in Python")

    def _record_once(self, structure: Structure, tensors: list[Tensor], made: list[Recording]) -> Recording:
        made.append(recording := Recording(self._root.device, self.history.varying, self._ignored))
        try:
            recording.make(self._function, self._root, structure, tensors)
        except (UnrecordableError, UserError):
            raise
        except Exception as error:  # if the fault is the function's own, the eager call will raise it properly
            summary = "".join(str(error).splitlines()[:1])
            raise UnrecordableError(f"fails when it is recorded ({type(error).__name__}: {summary})") from error
        return recording

    def _refuse(self, reason: str, *, is_always: bool = True) -> Any:
        if reason not in self._reasons:
            self._reasons.add(reason)
            say_once(f"{self._name} runs eagerly{'' if is_always else ' on this path'}, because it {reason}.")
        return NO_GRAPH


def _fills_a_cache(change: Entry) -> bool:
    """`change.holder` is as it was before the call."""
    parts: list[Any] = []
    map_aggregate(change.value, parts.append)
    is_plain = not any(type(part) is Varying or hasattr(part, "_on_tape") for part in parts)
    return is_plain and isinstance(change.holder, dict) and change.holder.get(change.key) is None
