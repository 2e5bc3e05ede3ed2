"""Tracing a policy, and writing it in either format."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from voltrl.checkpoint.format import PathLike
from voltrl.core import Policy
from voltrl.errors import UserError, require
from voltrl.export.standalone import Standalone
from voltrl.limits import BatchSize
from voltrl.system.arguments import convert
from voltrl.system.extras import install_extra
from voltrl.system.files import write_file

FORMAT_VERSION = 1


class NotExportable(UserError):
    """The policy does something that the format cannot express."""


def export_policy(
    policy: Policy, path: PathLike, *, task: int | str | None = None, batch_size: int | None = None
) -> dict[str, Any]:
    """Write `FILE.pt2` or `FILE.onnx`, and return its signature, which the file also holds as `voltrl.json`.

    The file takes any batch size, unless one is given. A policy for a task set needs the `task`'s id or name.
    """
    path = Path(path)
    require(path.suffix in (".pt2", ".onnx"), f"{path} must end in .pt2, for torch.export, or in .onnx.")
    if path.suffix != ".pt2" and not find_spec("onnxscript"):
        raise UserError(f"Exporting to ONNX needs two more packages. To install them, run: {install_extra('onnx')}")
    batch_size = convert("batch_size", batch_size, BatchSize | None)
    policy.spec.warn_of_wrappers()
    policy = copy.deepcopy(policy).cpu().eval().requires_grad_(False)
    module = Standalone(policy, policy.task_number(task))
    inputs = module.example(batch_size or 3)
    with torch.random.fork_rng(devices=[]):
        outputs = dict(zip(module.output_names(), module(*inputs.values()), strict=True))
    signature = {
        "format": FORMAT_VERSION,
        "inputs": _describe(inputs, batch_size),
        "outputs": _describe(outputs, batch_size),
    }
    shapes = None if batch_size else (({0: Dim.DYNAMIC},) * len(inputs),)
    with _explained(path):
        program = torch.export.export(module, tuple(inputs.values()), dynamic_shapes=shapes, strict=False)
        _drop_source(program)
        content = _pt2(program, signature) if path.suffix == ".pt2" else _onnx(program, signature, batch_size)
    write_file(path, content)
    return signature


def _drop_source(program: ExportedProgram) -> None:
    """Each operation notes the path and the line of code that made it, which the file would take to its readers."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)


def _pt2(program: ExportedProgram, signature: dict[str, Any]) -> bytes:
    file = io.BytesIO()
    torch.export.save(program, file, extra_files={"voltrl.json": json.dumps(signature)})
    return file.getvalue()


def _onnx(program: ExportedProgram, signature: dict[str, Any], batch_size: int | None) -> bytes:
    names: dict[str, Any] = {"input_names": list(signature["inputs"]), "output_names": list(signature["outputs"])}
    program = program.run_decompositions({torch.ops.aten.randperm.default: _permutation})
    converted = torch.onnx.export(program, **names, verbose=False)
    assert converted is not None
    model = converted.model_proto
    for value in () if batch_size else (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    model.metadata_props.add(key="voltrl.json", value=json.dumps(signature))
    return model.SerializeToString()


def _permutation(count: int, **_: Any) -> Tensor:
    """ONNX lacks `randperm`."""
    return torch.rand(count).topk(count).indices


def _describe(tensors: dict[str, Tensor], batch_size: int | None) -> dict[str, Any]:
    return {
        name: {"shape": [batch_size or "batch", *tensor.shape[1:]], "dtype": str(tensor.dtype).removeprefix("torch.")}
        for name, tensor in tensors.items()
    }


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    """The exporters warn of their own internals, and fail with pages of text, whose innermost cause matters."""
    earlier = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = (str(cause).strip() or repr(cause)).splitlines()[0][:300]
        raise NotExportable(
            f"This policy cannot be exported to {path.suffix}: {reason}\n"
            "Its forward must not branch on a tensor's value. If it calls len() on a batch, add batch_size=1."
        ) from error
    finally:
        logging.disable(earlier)
