"""A backend makes a tape fast. On a CPU that is a shared library, and on a GPU one CUDA graph."""

import os
import shutil
from typing import Any

import torch
from torch import Tensor

from voltrl.errors import did_you_mean, require
from voltrl.graphs import private
from voltrl.graphs.graph import Runner
from voltrl.graphs.libraries import BackendError, library_for
from voltrl.graphs.tape import Tape
from voltrl.system.console import say

__all__ = ["BackendError", "build", "has_compiler", "require_backend"]


def require_backend(backend: str) -> None:
    if backend not in ("inductor", "eager"):  # to list the others, torch imports them all
        known = torch.compiler.list_backends(exclude_tags=())
        hint = did_you_mean(backend, [*known, "auto"])
        require(backend in known, f"compile is auto, true, false or one of torch's backends, not {backend}.{hint}")


def has_compiler() -> bool:
    """Inductor calls `$CXX` if that is set, and otherwise the system's usual C++ compiler."""
    usual = {"Darwin": "clang++", "Linux": "g++"}.get(os.uname().sysname) if hasattr(os, "uname") else "cl"
    return shutil.which(os.environ.get("CXX") or usual or "c++") is not None


def build(tape: Tape, backend: str, name: str, lasting: list[Tensor]) -> Runner:
    """`eager` runs the tape's operations one by one. That compiles nothing, and shows what recording alone does."""
    if backend == "eager":
        forward = tape.module().forward
        return lambda inputs: forward(*inputs)
    is_on_cpu = all(layout.device.type == "cpu" for layout in tape.inputs.values())
    if backend == "inductor" and is_on_cpu:
        folder = library_for(tape, name)
        try:
            return private.load_library(folder)
        except RuntimeError as error:
            raise BackendError(f"was compiled into {folder}, which does not load: {error}") from None
    private.prepare_dynamo(lasting)
    return _ThroughDynamo(tape.module(), backend, name)


class _ThroughDynamo:
    """`torch.compile` does its work at the first call. If it fails there, the tape's operations are run one by one."""

    def __init__(self, module: torch.nn.Module, backend: str, name: str) -> None:
        options: Any = {"fallback_random": True, "triton.cudagraphs": True} if backend == "inductor" else None
        self._module, self._name = module, name
        self._function: Any = torch.compile(module, fullgraph=True, dynamic=False, backend=backend, options=options)

    @torch.no_grad()
    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        """A CUDA graph overwrites its outputs when it runs again, so the caller gets copies."""
        torch.compiler.cudagraph_mark_step_begin()
        try:
            return [output.clone() for output in self._function(*inputs)]
        except torch._dynamo.exc.TorchDynamoException as error:
            say(f"{self._name} runs eagerly, because the compiler failed: {''.join(str(error).splitlines()[:2])}")
            self._function = self._module
            return self(inputs)
