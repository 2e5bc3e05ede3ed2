"""A `Probe` is a real call that is watched. If it does more than compute with tensors, its work stands."""

import dis
import gc
import os
import signal
import sys
from collections.abc import Callable, Collection, Iterable
from importlib.util import resolve_name
from types import CodeType, FrameType
from typing import Any

import torch

from voltrl.graphs.snapshot import Snapshot, is_library, is_machinery, is_standard, only_computes
from voltrl.graphs.structure import split
from voltrl.graphs.tape import UnrecordableError
from voltrl.graphs.trial import Trial

Path = set[tuple[int, int]]
"""The instructions of the user's code that a call has executed."""
ANOTHER_PATH = "takes another path when it is recorded, as a test of type(self.global_step) makes it do"
_HARMLESS = ("LOAD_", "RETURN_", "BINARY_SUBSCR", "JUMP_", "POP_", "IS_OP", "COMPARE_OP", "CONTAINS_OP")


class Probe(Trial):
    """`ignored` names the attributes of `root` that the function replaces, or that are not its concern."""

    def __init__(self, root: Any, ignored: Collection[str], settings: Iterable[dict[Any, Any]]) -> None:
        self.snapshot = Snapshot()
        self.snapshot.add_all_but(vars(root), ignored, "", owner=root)
        super().__init__(root.device, self.snapshot.tensors, settings)

    def make(self, function: Callable[..., Any], arguments: tuple[Any, ...], within: Path | None = None) -> None:
        self.snapshot.add(function, "")
        tracer = Tracer(self, self.snapshot, within)
        self.run(function, arguments, self.journal, tracer)
        self.path = tracer.path
        try:
            split(self.result, [])
        except UnrecordableError as reason:
            self.refuse(str(reason))
        self.refuse(self.snapshot.reason)
        if tracer.sets_generator and self.journal.draws:
            self.refuse("sets the state of torch's generator, as torch.utils.checkpoint does")
        changes = [] if self.reason else self.snapshot.changes()
        self.fills_caches = bool(changes) and all(is_filling for _, is_filling in changes)
        if changes:
            self.refuse(f"changes {min(changes, key=lambda change: change[1])[0]} in Python")


class Tracer:
    """Follows the user's code, instruction by instruction, and each call from Python into C.

    Args:
        snapshot: Gets each global and module just before the code uses it.
        within: The call is ended before it does anything that is not on this path.
    """

    def __init__(self, trial: Trial, snapshot: Snapshot, within: Path | None) -> None:
        self._trial, self._snapshot, self._within = trial, snapshot, within
        self.path: Path = set()
        self.sets_generator = False
        self._listings: dict[int, tuple[CodeType, list[dis.Instruction]]] = {}
        self._interlude: FrameType | None = None

    def __enter__(self) -> None:
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        self._handlers = {id(getattr(handler, "__code__", None)) for handler in handlers}
        self._earlier: Any = sys.gettrace(), sys.getprofile(), gc.isenabled()
        gc.disable()  # finalisers are no part of the call
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports instructions only if that was asked for before
        sys.settrace(self._on_call)
        sys.setprofile(self._on_profile)

    def __exit__(self, *_: Any) -> None:
        trace, profile, collects = self._earlier
        sys.setprofile(None)
        sys.settrace(trace)
        profile.enable() if hasattr(profile, "enable") else sys.setprofile(profile)  # the first is cProfile
        if collects:
            gc.enable()

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        """Imports, signal handlers and the insides of torch's operations and optimisers are no part of the call."""
        code = frame.f_code
        if self._interlude is not None:
            return None
        is_import = code.co_filename.startswith("<frozen importlib")
        is_step = _module_of(frame).startswith("torch.optim.") and is_machinery(_module_of(frame.f_back or frame))
        if is_import or is_step or code.co_name == "__torch_dispatch__" or id(code) in self._handlers:
            self._interlude = frame
            return None
        if is_library(_module_of(_caller(frame, is_standard))):
            return None
        frame.f_trace = self._on_instruction  # Python 3.13 needs this before the next line
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        return self._on_instruction

    def _on_profile(self, frame: FrameType, event: str, function: Any) -> None:
        if self._interlude is not None:
            if event == "return" and frame is self._interlude:
                self._interlude = None
        elif event == "c_call":
            is_generator = isinstance(function.__self__, torch.Generator)
            if is_generator and function.__name__ in ("get_state", "set_state"):
                self.sets_generator = True
            elif is_generator or not only_computes(function):
                caller = _caller(frame, _is_called)
                place = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
                if not is_machinery(_module_of(caller)):
                    self._trial.refuse(f"calls {function.__name__}() at {place}")

    def _on_instruction(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "opcode" and (place := (id(frame.f_code), frame.f_lasti)) not in self.path:
            self.path.add(place)
            if place[0] not in self._listings:
                listing = [each for each in dis.get_instructions(frame.f_code) if each.opname != "EXTENDED_ARG"]
                self._listings[place[0]] = frame.f_code, listing
            listing = self._listings[place[0]][1]
            index = next(index for index, each in enumerate(listing) if each.offset >= place[1])
            instruction, name = listing[index], listing[index].argval
            if self._within is not None and place not in self._within and not instruction.opname.startswith(_HARMLESS):
                raise UnrecordableError(ANOTHER_PATH)
            if instruction.opname.endswith(("_GLOBAL", "LOAD_NAME")):
                self._snapshot.add_entry(frame.f_globals, name, name)
            elif instruction.opname == "IMPORT_NAME":
                name = resolve_name("." * listing[index - 2].argval + name, frame.f_globals.get("__package__"))
                for module in (name, name.partition(".")[0]):
                    self._snapshot.add_entry(sys.modules, module, module)
            elif instruction.opcode in dis.hasname:
                self._snapshot.add_name(name)
        return self._on_instruction


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _caller(frame: FrameType, is_passed_over: Callable[[str], bool]) -> FrameType:
    while is_passed_over(_module_of(frame)) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def _is_called(module: str) -> bool:
    """Such code works for its caller, who is either the user or our own machinery."""
    return is_standard(module) or (is_library(module) and not is_machinery(module))
