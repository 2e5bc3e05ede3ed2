"""A `GraphedFunction` has a graph for each path that its function takes. A path that it cannot compile is eager."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from voltrl.errors import require
from voltrl.graphs.backends import BackendError, build
from voltrl.graphs.checking import agrees
from voltrl.graphs.graph import Graph, Runner
from voltrl.graphs.probe import Path, Probe
from voltrl.graphs.recording import Recording
from voltrl.graphs.structure import Structure, split
from voltrl.graphs.tape import UnrecordableError
from voltrl.graphs.trial import Trial
from voltrl.system.console import say

MOST_GRAPHS = 12
COST, MOST_DEBT = 100, 1000
NO_GRAPH: Any = object()


class CompileState:
    """What decides whether a call is compiled. A checkpoint keeps it, so a resumed run gets the same bits.

    Attributes:
        digests: Those of the tapes that have been compiled, and have agreed with the eager function.
        debt: A recording that was in vain adds `COST`, and any other call pays 1 back. Above `MOST_DEBT`, all is eager.
        was_in_vain: Whether the latest call was such a recording.
        seconds: The time that recording and compiling have taken in this process.
    """

    def __init__(self) -> None:
        self.digests, self.debt, self.was_in_vain, self.seconds = set[str](), 0, False, 0.0
        self.functions: WeakSet[GraphedFunction] = WeakSet()
        self.runners: dict[str, Runner] = {}
        self.name, self.is_broken = "", False
        self.refused: str | None = None
        self.is_undisturbed = False
        self.checked: Graph | None = None

    def undisturbed(self, work: Callable[[], Any]) -> Any:
        """Do work that runs no code of the user's between its calls of a graph. One check is then enough for all."""
        self.is_undisturbed = True
        try:
            return work()
        finally:
            self.is_undisturbed, self.checked = False, None

    def state_dict(self) -> dict[str, Any]:
        return {"graphs": sorted(self.digests), "debt": self.debt, "was_in_vain": self.was_in_vain}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.digests, self.debt, self.was_in_vain = set(state["graphs"]), state["debt"], state["was_in_vain"]


class GraphedFunction:
    """Calls `function` as a graph for as long as nothing has changed that the function can reach.

    Args:
        name: What messages call the function.
        root: The object whose method it is.
        ignored: The attributes of `root` that the function replaces while it runs, or that are not its concern.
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
        history: CompileState | None = None,
        takes_arrays: bool = False,
    ) -> None:
        self._function, self._name, self._root, self.backend, self._ignored = function, name, root, backend, ignored
        self.history, self._takes_arrays = history or CompileState(), takes_arrays
        self.history.functions.add(self)
        self.history.name = name
        self._graphs: dict[Any, list[Graph]] = defaultdict(list)

    def __call__(self, *arguments: Any) -> Any:
        """Return the function's result, or `NO_GRAPH` if the caller has to do the work eagerly."""
        history, tensors = self.history, list[Tensor]()
        if Trial.current is not None or history.is_broken:  # a trial must see the operations
            return NO_GRAPH
        if history.debt > MOST_DEBT:
            return self._refuse("did so before the run was resumed")
        try:
            structure = split(arguments, tensors, self._takes_arrays)
        except UnrecordableError as reason:
            return self._refuse(str(reason))
        key = structure, torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
        graph: Any = None
        for each in self._graphs[key]:
            if each.numbers.hold():
                graph = each
                break
        is_checked = graph is not None and graph is history.checked
        if self.on_all_ranks(is_checked or (graph is not None and graph.snapshot.holds())):
            history.checked = graph if history.is_undisturbed else None
            history.debt, history.was_in_vain = history.debt and history.debt - 1, False
            return graph(tensors)
        started = time.monotonic()
        try:
            return self._call_anew(key, arguments, tensors, graph)
        finally:
            history.seconds += time.monotonic() - started

    def on_all_ranks(self, condition: bool) -> bool:
        """A function that talks to other ranks overrides this, because they must all repeat a call together."""
        return condition

    def obstacle(self) -> str:
        """A subclass may give a reason not to try at all."""
        return ""

    def settings(self) -> Iterable[dict[Any, Any]]:
        """A subclass may name dicts that a `Trial` has to put back."""
        return ()

    def verify(self) -> None:
        """Record each graph that applies now again. Another tape shows a change that no snapshot could see."""
        for graph in [graph for graphs in self._graphs.values() for graph in graphs]:
            require(
                not (graph.numbers.hold() and graph.snapshot.holds()) or graph.record_again() == graph.digest,
                f"{self._name} no longer does what its compiled graph does, so the latest updates may be wrong.\n"
                "Something has changed a library's own settings or code. No checkpoint was replaced.\n"
                "To continue from the last one, add compile=false.",
            )

    def release(self) -> None:
        """Drop all graphs. Later calls record them again, and find what was compiled by the digest."""
        self._graphs.clear()

    def _call_anew(self, key: Any, arguments: tuple[Any, ...], tensors: list[Tensor], stale: Graph | None) -> Any:
        history = self.history
        is_in_vain = stale is not None or (history.was_in_vain and not any(self._graphs.values()))
        changes = [] if stale is None else stale.snapshot.changes()
        cause = f"depends on {changes[0][0] if changes else 'something'}, which keeps changing"
        if stale is not None:
            self.release()
        result, known = NO_GRAPH, {graph.digest for graph in self._graphs[key]}
        try:
            self._require(self.obstacle())
            probe = self._probe(arguments)
            result = probe.result
            if self.on_all_ranks(probe.fills_caches):
                result = NO_GRAPH
                probe = self._probe_again(probe, arguments)
            self._require(probe.reason)
            probe.undo()
            result = NO_GRAPH
            graph = self._new_graph(probe, key[0], arguments, tensors)
        except UnrecordableError as reason:
            graph, cause = None, str(reason)
            history.is_broken |= isinstance(reason, BackendError)
        history.was_in_vain = not self.on_all_ranks(graph is not None and not is_in_vain and graph.digest not in known)
        history.debt = history.debt + COST if history.was_in_vain else max(history.debt - 1, 0)
        is_final = history.debt > MOST_DEBT or history.is_broken
        if is_final or graph is None:
            self._refuse(cause, "" if not history.digests else " from here on" if is_final else " on this path")
        if graph is None:
            return result
        self._graphs[key].append(graph)
        return graph(tensors)

    def _probe(self, arguments: tuple[Any, ...]) -> Probe:
        probe = Probe(self._root, self._ignored, self.settings())
        probe.make(self._function, arguments)
        return probe

    def _probe_again(self, first: Probe, arguments: tuple[Any, ...]) -> Probe:
        """A call may fill a cache, if the same call then has the same outcome, and changes nothing more."""
        expected = first.outcome(with_generators=True)
        first.undo()
        second = Probe(self._root, self._ignored, self.settings())
        try:
            second.make(self._function, arguments, first.path)
            torch.testing.assert_close(second.outcome(with_generators=True), expected, rtol=0, atol=0)
        except Exception:
            second.refuse(first.reason)
        if not self.on_all_ranks(not second.reason):
            second.undo()
            for probe in (second, first):
                probe.snapshot.restore_dicts()
            raise UnrecordableError(second.reason or first.reason)
        return second

    def _new_graph(self, probe: Probe, structure: Structure, arguments: Any, tensors: list[Tensor]) -> Graph:
        history, reason = self.history, ""
        try:
            recording = Recording(probe.device)
            recording.make(self._function, structure, tensors, probe.path)
            digest = recording.tape.digest()
            if digest not in history.digests and len(history.digests) >= MOST_GRAPHS:
                raise UnrecordableError(f"would need more than {MOST_GRAPHS} graphs")
            run = history.runners.get(digest) or build(recording.tape, self.backend, self._name)
        except UnrecordableError as error:
            reason, history.is_broken = str(error), isinstance(error, BackendError)
        history.is_broken = not self.on_all_ranks(not history.is_broken)
        self._require(reason)
        again = _recording_again(self._function, structure, recording.arguments, probe.path, probe.device)
        graph = Graph(recording, run, probe.snapshot, again)
        if not self.on_all_ranks(digest in history.runners):
            new_trial = partial(Trial, probe.device, probe.snapshot.tensors, list(self.settings()))
            is_right = agrees(graph, tensors, self._function, arguments, new_trial)
            if not self.on_all_ranks(is_right or digest in history.digests):  # a resumed run keeps its verdict
                history.debt += MOST_DEBT
                raise UnrecordableError("gives other results as a graph")
        history.runners[digest] = run
        history.digests.add(digest)
        for path, holder, ignored in recording.reads:
            probe.snapshot.add_all_but(holder, ignored, path)
        probe.snapshot.freeze()
        return graph

    def _require(self, reason: str) -> None:
        if not self.on_all_ranks(not reason):
            raise UnrecordableError(reason or "cannot be a graph on another rank")

    def _refuse(self, reason: str, where: str = "") -> Any:
        """Say it once, and once more if a path's fate becomes that of the whole function."""
        if self.history.refused is None or (self.history.refused, where) == (" on this path", " from here on"):
            self.history.refused = where
            say(f"{self._name} runs eagerly{where}, because it {reason}.")
        return NO_GRAPH


def _recording_again(
    function: Callable[..., Any], structure: Structure, tensors: list[Tensor], path: Path, device: torch.device
) -> Callable[[], str]:
    kind = device.type
    casts = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), torch.is_autocast_cache_enabled()
    is_inference, has_gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def record() -> str:
        recording = Recording(device)
        try:
            with torch.inference_mode(is_inference), torch.set_grad_enabled(has_gradients), torch.autocast(*casts):
                recording.make(function, structure, tensors, path)
        except UnrecordableError:
            return ""
        return recording.tape.digest()

    return record
