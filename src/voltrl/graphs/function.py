"""A `GraphedFunction` has a graph for each path that its function takes. A path that it cannot compile is eager."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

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


class GraphedFunction:
    """Whether a call has a graph follows from its arguments, the state that it reads, and `state_dict`.

    So a resumed run takes each call the same way as an uninterrupted one, and gets the same bits.

    Args:
        name: What messages call the function.
        root: The object whose attributes the function reads.
        ignored: The names of attributes that the function replaces while it runs, or that make no difference to it.
    """

    def __init__(
        self, function: Callable[..., Any], name: str, root: Any, backend: str, ignored: Collection[str] = ()
    ) -> None:
        self._function, self._name, self._root, self._backend, self._ignored = function, name, root, backend, ignored
        self.recordings, self._varying, self._digests = 0, set[str](), set[str]()
        self.release()

    def __call__(self, *arguments: Any) -> Any:
        """Return the function's result, or `NO_GRAPH` if the caller has to do the work eagerly."""
        tensors: list[Tensor] = []
        try:
            structure = split(arguments, tensors)
        except UnrecordableError as reason:
            return self._refuse(str(reason))
        key = structure, torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        for graph in self._graphs[key]:
            if graph.applies():
                return graph(tensors)
        if Recording.current is not None or any(numbers.hold() for numbers in self._eager[key]):
            return NO_GRAPH
        if self.recordings >= MOST_RECORDINGS:
            return self._refuse(f"has taken {MOST_RECORDINGS} different paths, or reads something that keeps changing")
        self._note_varying_numbers(self._graphs[key])
        new = self._new_graph(key, tensors)
        return NO_GRAPH if new is None else new(tensors)

    def release(self) -> None:
        """Drop all graphs. Later calls record them again."""
        self._graphs: dict[Any, list[Graph]] = defaultdict(list)
        self._eager: dict[Any, list[Numbers]] = defaultdict(list)
        self.recordings = 0

    @property
    def graphs(self) -> int:
        """Count the different graphs that have been compiled."""
        return len(self._digests)

    def state_dict(self) -> dict[str, list[str]]:
        return {"varying": sorted(self._varying), "graphs": sorted(self._digests)}

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self._varying, self._digests = set(state["varying"]), set(state["graphs"])
        self.release()

    def _note_varying_numbers(self, graphs: list[Graph]) -> None:
        """An attribute that is a number starts as a constant of the graph. Once it has changed, it is an input."""
        changed = [entry for graph in graphs for entry in graph.watch.changed()]
        if paths := {entry.path for entry in changed if is_number(entry.value)} - self._varying:
            self._varying |= paths
            self._graphs.clear()

    def _new_graph(self, key: tuple[Structure, bool], tensors: list[Tensor]) -> Graph | None:
        self.recordings += 1
        made: list[Recording] = []
        try:
            recording = self._record(key[0], tensors, made)
            digest = recording.tape.digest()
            if digest not in self._digests and len(self._digests) >= MOST_GRAPHS:
                raise UnrecordableError(f"would need more than {MOST_GRAPHS} graphs")
            self._digests.add(digest)
            graph = Graph(recording, partial(build, recording.tape, self._backend, self._name))
        except (UnrecordableError, BackendError) as reason:
            made[-1].numbers.sources.clear()
            self._eager[key].append(made[-1].numbers)
            self._refuse(str(reason), is_always=not self._digests)
            return None
        self._graphs[key].append(graph)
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
        made.append(recording := Recording(self._root.device, self._varying, self._ignored))
        try:
            recording.make(self._function, self._root, structure, tensors)
        except (UnrecordableError, UserError):
            raise
        except Exception as error:  # if the fault is the function's own, the eager call will raise it properly
            summary = "".join(str(error).splitlines()[:1])
            raise UnrecordableError(f"fails when it is recorded ({type(error).__name__}: {summary})") from error
        return recording

    def _refuse(self, reason: str, *, is_always: bool = True) -> Any:
        say_once(f"{self._name} runs eagerly{'' if is_always else ' on this path'}, because it {reason}.")
        return NO_GRAPH


def _fills_a_cache(change: Entry) -> bool:
    """`change.holder` is as it was before the call."""
    parts: list[Any] = []
    map_aggregate(change.value, parts.append)
    is_plain = not any(type(part) is Varying or hasattr(part, "_on_tape") for part in parts)
    return is_plain and isinstance(change.holder, dict) and change.holder.get(change.key) is None
