"""This file builds a Trainer on the requested devices, and chooses the device that a policy acts on."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal

import psutil
import pytorch_lightning as pl
import torch
from hydra.errors import InstantiationException
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.plugins import MixedPrecision, Precision
from pytorch_lightning.plugins.environments import ClusterEnvironment, LightningEnvironment, SLURMEnvironment

from voltrl.cli.config.build import build, with_objects
from voltrl.cli.config.compose import Config
from voltrl.cli.config.rules import is_same
from voltrl.cli.run.launch import is_started_by_srun, started_ranks
from voltrl.errors import UserError, require
from voltrl.system import distributed
from voltrl.system.arguments import convert

_PRECISIONS = ("32", "32-true", "bf16", "bf16-mixed", "16", "16-mixed")
_RUN_EACH = "For a run in each process, start each by itself, as with `srun --ntasks=1 --exact … &`, or sweep with -m."
_INSTEAD = {
    "max_epochs": "Set trainer.max_steps or env_steps.",
    "default_root_dir": "Set run_dir.",
    "logger": "Set logger=csv, wandb or tensorboard.",
    "enable_progress_bar": "callbacks.progress=null hides the progress.",
    "enable_checkpointing": "A run always keeps checkpoints. callbacks.checkpoints.every_seconds says how often.",
}


def build_trainer(node: Config, **extra: Any) -> pl.Trainer:
    for key, advice in _INSTEAD.items():
        require(key not in node, f"trainer.{key} does not apply here. {advice}")
    node = {**node, "max_epochs": -1, "max_time": None}  # Lightning's timer would end the run as if it had finished
    require(
        str(node["precision"]) in _PRECISIONS,
        f"trainer.precision={node['precision']} is not supported. Choose 32, bf16-mixed or 16-mixed.",
    )
    if node["accelerator"] == "auto":  # Lightning would also pick Apple's MPS, which cannot run several ranks
        node["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        plugins = _plugins(node)
        if any(isinstance(plugin, Precision) for plugin in plugins):
            del node["precision"]
        return build("trainer", node, **({"plugins": plugins} if plugins else {}), **extra)
    except (MisconfigurationException, InstantiationException, ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"The trainer settings do not work here: {error}") from None


def time_allowed(node: Config) -> float:
    """Return `trainer.max_time` in seconds."""
    if (limit := node.get("max_time")) is None:
        return math.inf
    with suppress(MisconfigurationException, TypeError, ValueError, AttributeError):
        if (seconds := pl.callbacks.Timer(limit).time_remaining() or 0) > 0:
            return seconds
    raise UserError(
        f"trainer.max_time={limit} is not a length of time. Write DD:HH:MM:SS, such as 00:12:00:00 for twelve hours "
        "(in quotes in a YAML file), or {hours: 12}."
    )


def _plugins(node: Config) -> list[Any]:
    """Take the user's plugins out of `node`, and return them with ours of each kind that the user did not give."""
    own, precision = with_objects(node.pop("plugins", None) or []), str(node["precision"])
    plugins: list[Any] = own if isinstance(own, list) else [own]
    if theirs := next((plugin for plugin in plugins if isinstance(plugin, Precision)), None):
        require(
            theirs.precision in _PRECISIONS,
            f"The plugin's precision {theirs.precision} is not supported. Choose 32, bf16-mixed or 16-mixed.",
        )
        require(
            precision.startswith("32") or precision.partition("-")[0] == theirs.precision.partition("-")[0],
            f"trainer.precision={precision} disagrees with the plugin's {theirs.precision}. Leave one of them out.",
        )
    elif node["accelerator"] == "cpu" and precision.startswith("16"):  # Lightning would switch to bf16
        plugins.append(MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")))
    if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        plugins += slurm_plugins()
    return plugins


def bare_trainer(node: Config) -> pl.Trainer:
    """Build a Trainer that only knows the devices."""
    return build_trainer(node, logger=False, enable_checkpointing=False, enable_progress_bar=False)


def join_ranks(node: Config) -> None:
    """Connect this process to the job's other ranks, and divide the machine's cores among them."""
    trainer = bare_trainer(node)
    started = started_ranks() or 1
    require(
        started == trainer.num_devices * trainer.num_nodes,
        f"The launcher started {started} processes, but trainer.devices × trainer.num_nodes is "
        f"{trainer.num_devices} × {trainer.num_nodes}.\n"
        f"For one run on all of them, set those to the processes on each machine, and the machines.\n{_RUN_EACH}",
    )
    if isinstance(cluster := getattr(trainer.strategy, "cluster_environment", None), SrunEnvironment):
        cluster.validate_settings(trainer.num_devices, trainer.num_nodes)  # Lightning does so after the ranks have met
    if trainer.num_devices > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(_threads_per_rank(trainer.num_devices))
    trainer.strategy.setup_environment()


def require_one_command(settings: dict[str, Any]) -> None:
    """The ranks train one model, so all but the first one's settings would be lost."""
    first, *others = distributed.gather(settings)
    keys = sorted({key for other in others for key in first | other if not is_same(first.get(key), other.get(key))})
    require(not keys, f"The processes of one run were given different values of {', '.join(keys)}.\n{_RUN_EACH}")


def acting_device(name: str) -> torch.device:
    """Resolve the `device` setting of `eval` and `collect`."""
    name = ("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name
    require(re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", name), f"device is cpu, cuda, cuda:N or auto, not {name}.")
    device, count = torch.device(name), torch.cuda.device_count()
    if device.type == "cuda":
        require((device.index or 0) < count, f"device={name} is not here: torch finds {count} GPUs. Set device=cpu.")
        torch.cuda.set_device(device.index or 0)  # its generator is the one that gets seeded
    return device


@contextmanager
def matmul_precision(precision: str, *, is_typed: bool) -> Iterator[None]:
    """Let a GPU compute float32 matrix products in TF32 (`high`) or bf16 (`medium`) within the block.

    The default is `highest`, as in torch. Unless the user typed it, it does not override what their script has set.
    """
    earlier = torch.get_float32_matmul_precision()
    if convert("matmul_precision", precision, Literal["highest", "high", "medium"]) != "highest" or is_typed:
        torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(earlier)


def _threads_per_rank(local_ranks: int) -> int:
    if is_started_by_srun() and "SLURM_CPUS_PER_TASK" in os.environ:  # srun has already divided the cores
        return int(os.environ["SLURM_CPUS_PER_TASK"])
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    return max(1, min(cores, torch.get_num_threads()) // local_ranks)


def slurm_plugins() -> list[ClusterEnvironment]:
    """Choose the cluster environment.

    Lightning alone assumes that srun started the ranks of every batch job, and that an interactive job has no ranks.
    """
    if is_started_by_srun():
        return [SrunEnvironment()]
    return [LightningEnvironment()] if SLURMEnvironment.detect() and "TORCHELASTIC_RUN_ID" not in os.environ else []


class SrunEnvironment(SLURMEnvironment):
    """Describes the tasks of one `srun`, in a batch job or `salloc`. They may use only part of the allocation."""

    def __init__(self) -> None:
        super().__init__(auto_requeue=False)  # Lightning would requeue in the middle of an update

    @property
    def main_address(self) -> str:
        if nodes := os.environ.get("SLURM_STEP_NODELIST"):
            os.environ.setdefault("MASTER_ADDR", self.resolve_root_node_address(nodes))
        return super().main_address

    @property
    def main_port(self) -> int:
        """Offset Lightning's port for the job by the SLURM step, because several steps can run side by side."""
        job, step = (int(os.environ.get(name) or 0) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        os.environ.setdefault("MASTER_PORT", str(15_000 + (job + 101 * step) % 10_000))
        return super().main_port

    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        nodes = int(os.environ.get("SLURM_STEP_NUM_NODES") or num_nodes)
        spread = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as 4(x2), or 3,1
        if nodes != num_nodes or "," in spread:
            raise UserError(
                f"srun started {spread or self.world_size()} tasks on {nodes} nodes. Each of trainer.num_nodes="
                f"{num_nodes} needs trainer.devices={num_devices}: give srun --nodes and --ntasks-per-node."
            )

    @staticmethod
    def _validate_srun_variables() -> None:
        """Lightning would refuse `srun -n N` without `--ntasks-per-node`. `validate_settings` checks the layout."""
