"""Every name of torch's with a leading underscore that this package needs is used here, and only here."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode", "without_dispatch_modes"]

without_dispatch_modes = _disable_current_modes
UNSAFE_INDEX_PUT = torch.ops.aten._unsafe_index_put.default
MASKED_INDEX_ADD = torch.ops.aten._unsafe_masked_index_put_accumulate.default
HOOKS_OF_A_TENSOR = ("_backward_hooks", "_post_accumulate_grad_hooks")
COLLECTIVES = "_c10d_functional"
SUM = torch.ops._c10d_functional.all_reduce.default
JOIN = torch.ops._c10d_functional.all_gather_into_tensor.default
WAIT = torch.ops._c10d_functional.wait_tensor.default


def is_plain(operation: Any) -> bool:
    """Return whether it takes only values, unlike `torch.cond`."""
    return isinstance(operation, torch._ops.OpOverload)


def written_by(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Tensor]:
    """Yield the tensors that an operation is about to change in place."""
    if not (operation._schema.is_mutable or "_norm" in operation.__name__):
        return
    arguments = operation._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
    for argument in arguments:
        is_statistic = argument.name in ("running_mean", "running_var")  # batch norm's schema does not declare them
        if is_statistic or (argument.alias_info is not None and argument.alias_info.is_write):
            value: Any = given.get(argument.name)
            yield from value if isinstance(value, list | tuple) else [value] * (value is not None)


def onednn_linear() -> Any:
    """Return oneDNN's product. Inductor would insist on constant weights, so that check is taken out."""
    from torch._inductor import ir, lowering, mkldnn_ir

    linear = torch.ops.mkldnn._linear_pointwise.default
    lowering.lowerings[linear] = lambda *arguments: ir.TensorBox.create(mkldnn_ir.LinearUnary.create(*arguments))
    return linear


def sum_over_ranks(tensor: Tensor) -> Tensor:
    return WAIT(SUM(tensor, "sum", _world()))


def join_over_ranks(tensor: Tensor) -> Tensor:
    return WAIT(JOIN(tensor, dist.get_world_size(), _world()))


def _world() -> str:
    group: Any = dist.group.WORLD
    return group.group_name


def lasting(tensor: Tensor) -> Tensor:
    """A CUDA graph may change a tensor in place only if it is told that the tensor's address never changes."""
    tensor = tensor.detach()
    if tensor.is_cuda:
        torch._dynamo.mark_static_address(tensor, guard=False)
    return tensor


def prepare_dynamo() -> type[Exception]:
    """Return the class of the compiler's own errors."""
    torch._dynamo.config.optimize_ddp = False  # it would cut graphs at DDP's buckets, which an update does not use
    return torch._dynamo.exc.TorchDynamoException


def default_cache() -> str:
    """Return the temporary folder that torch itself writes into `$TORCHINDUCTOR_CACHE_DIR` when it is not set."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    return os.path.abspath(default_cache_dir())


def build_library(
    module: torch.fx.GraphModule, inputs: Sequence[Tensor], rewrite: Callable[[Any], None], folder: Path
) -> None:
    """Have AOTInductor compile the module for this processor, and leave the shared library in `folder`."""
    from torch._inductor import aot_compile

    options = {
        "fallback_random": True,  # with torch's own random operations, a graph draws the numbers that eager code does
        "post_grad_custom_post_pass": rewrite,
        "compile_threads": 1,
        "cpp.vec_isa_ok": True,  # trust the processor's flags, since trying each instruction set takes seconds
        "cpp.min_chunk_size": 16384,  # a smaller loop takes less time than waking the other threads
        "aot_inductor.precompile_headers": False,  # that takes longer than it saves for a run's few graphs
        "aot_inductor.compile_wrapper_opt_level": "O0",
    }
    library = Path(str(aot_compile(module, tuple(inputs), options=options)))
    for built in (library, library.with_suffix(".json")):  # the second lists the operations that torch has to run
        if built.exists():
            shutil.copyfile(built, folder / f"graph{built.suffix}")


def load_library(folder: Path) -> Callable[[list[Tensor]], list[Tensor]]:
    """This imports nothing of the compiler. The library does not check the layouts of its inputs."""
    runners: Any = torch._C._aoti
    return runners.AOTIModelContainerRunnerCpu(str(folder / "graph.so"), 1).run
