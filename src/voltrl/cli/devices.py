"""Building the Trainer for the devices that were asked for."""

import os
from typing import Any

import psutil
import pytorch_lightning as pl
import torch
from hydra.utils import instantiate
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.plugins.environments import LightningEnvironment, SLURMEnvironment

from voltrl.cli.build import build
from voltrl.cli.compose import Config
from voltrl.cli.launch import is_started_by_srun, started_ranks
from voltrl.errors import UserError, require

_PRECISIONS = ("32", "32-true", "bf16", "bf16-mixed", "16", "16-mixed")
_INSTEAD = {
    "max_epochs": "Set trainer.max_steps or env_steps.",
    "max_time": "It would end the run as if finished. Send SIGTERM, as `timeout` does, and the run can be resumed.",
    "limit_train_batches": "Set data.eval_every.",
    "gradient_clip_val": "Each optimiser has its own clipping, such as model.max_grad_norm.",
    "accumulate_grad_batches": "Raise data.batch_size.",
}


def build_trainer(node: Config, **extra: Any) -> pl.Trainer:
    for key, advice in _INSTEAD.items():
        require(key not in node, f"trainer.{key} does not apply here. {advice}")
    node = {**node, "max_epochs": -1}
    require(
        str(node["precision"]) in _PRECISIONS,
        f"trainer.precision={node['precision']} is not supported. Choose 32, bf16-mixed or 16-mixed.",
    )
    if node["accelerator"] == "auto":  # Lightning would also pick Apple's MPS, which cannot run several ranks
        node["accelerator"] = "cuda" if torch.cuda.is_available() else "cpu"
    own = instantiate(node.pop("plugins", None) or [], _convert_="all")
    plugins: list[Any] = own if isinstance(own, list) else [own]
    if node["accelerator"] == "cpu" and str(node["precision"]).startswith("16"):
        del node["precision"]  # Lightning would switch to bf16
        plugins.append(MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")))
    try:
        # Inside a SLURM job, Lightning takes it that srun started the ranks, and requeues in the middle of an update.
        if SLURMEnvironment.detect() and "TORCHELASTIC_RUN_ID" not in os.environ:
            plugins.append(SLURMEnvironment(auto_requeue=False) if is_started_by_srun() else LightningEnvironment())
        return build("trainer", node, **({"plugins": plugins} if plugins else {}), **extra)
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"The trainer settings do not work here: {error}") from None


def bare_trainer(node: Config) -> pl.Trainer:
    """A Trainer that only knows the devices."""
    return build_trainer(node, logger=False, enable_checkpointing=False, enable_progress_bar=False)


def join_ranks(node: Config) -> None:
    """Connect this process to the job's other ranks, and give it its share of the cores."""
    trainer = bare_trainer(node)
    started = started_ranks() or 1
    require(
        started == trainer.num_devices * trainer.num_nodes,
        f"The launcher started {started} processes, but trainer.devices × trainer.num_nodes is "
        f"{trainer.num_devices} × {trainer.num_nodes}. Set them to the processes on each machine, and the machines.",
    )
    if trainer.num_devices > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(_threads_per_rank(trainer.num_devices))
    trainer.strategy.setup_environment()


def _threads_per_rank(local_ranks: int) -> int:
    if is_started_by_srun() and "SLURM_CPUS_PER_TASK" in os.environ:  # srun has shared them out already
        return int(os.environ["SLURM_CPUS_PER_TASK"])
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1
    return max(1, min(cores, torch.get_num_threads()) // local_ranks)
