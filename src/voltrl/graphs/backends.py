"""A backend makes a tape fast. On a CPU that is a shared library, and on a GPU one CUDA graph."""

import os
import shutil
from typing import Any

import torch
from torch import Tensor

from voltrl.errors import did_you_mean, require
from voltrl.graphs import private
from voltrl.graphs.graph import Runner
from voltrl.graphs.libraries import BackendError, announce, cache_folder, library_for
from voltrl.graphs.tape import Tape

__all__ = ["BackendError", "build", "has_compiler", "require_backend"]

_FOR_A_GPU = {"fallback_random": True, "triton.cudagraphs": True, "cpp_cache_precompile_headers": False}


def require_backend(backend: str) -> None:
    if backend not in ("inductor", "eager"):  # to list the others, torch imports them all
        known = torch.compiler.list_backends(exclude_tags=())
        hint = did_you_mean(backend, [*known, "auto"])
        require(backend in known, f"compile is auto, true, false or one of torch's backends, not {backend}.{hint}")


def has_compiler() -> bool:
    """Inductor calls `$CXX` if that is set, and otherwise the system's usual C++ compiler."""
    usual = {"Darwin": "clang++", "Linux": "g++"}.get(os.uname().sysname) if hasattr(os, "uname") else "cl"
    return shutil.which(os.environ.get("CXX") or usual or "c++") is not None


def build(tape: Tape, backend: str, name: str) -> Runner:
    """`eager` runs the tape's operations one by one. That compiles nothing, and shows what recording alone does."""
    if backend == "inductor" and all(layout.device.type == "cpu" for layout in tape.inputs.values()):
        folder = library_for(tape, name)
        try:
            return private.load_library(folder)
        except RuntimeError as error:
            raise BackendError(f"was compiled into {folder}, which does not load: {error}") from None
    forward = tape.module().forward  # the module's own `__call__` would turn an error at run time into Dynamo's
    if backend == "eager":
        return lambda inputs: forward(*inputs)
    cache_folder()
    announce(tape, name)
    options: Any = _FOR_A_GPU if backend == "inductor" else None
    compiler_error = private.prepare_dynamo()
    compiled = torch.compile(forward, fullgraph=True, dynamic=False, backend=backend, options=options)

    @torch.no_grad()
    def run(inputs: list[Tensor]) -> list[Tensor]:
        """A CUDA graph overwrites its outputs when it runs again, so the caller gets copies."""
        torch.compiler.cudagraph_mark_step_begin()
        try:
            return [output.clone() for output in compiled(*inputs)]
        except compiler_error as error:  # that comes before anything has been executed
            raise BackendError(f"is more than the compiler can do: {' '.join(str(error).splitlines()[:2])}") from None

    return run
