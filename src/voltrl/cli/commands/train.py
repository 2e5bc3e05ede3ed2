"""`voltrl train` starts the ranks. This file imports no torch, so that their parent process stays small and quick."""

import sys
from contextlib import nullcontext

from voltrl.cli.config.compose import Config, Job
from voltrl.cli.config.rules import learning_settings, settle_budget
from voltrl.cli.run.allocator import lasting_imports
from voltrl.cli.run.job_server import launch_job
from voltrl.cli.run.launch import launch, started_ranks, take_gpus
from voltrl.errors import Interrupted, explaining_memory
from voltrl.limits import Limit
from voltrl.system.console import label_lines


def run(config: Config, job: Job) -> None:
    job.settings = learning_settings(config)
    settle_budget(config, job)
    if started_ranks() is not None:
        return _run_rank(config, job)
    nodes, processes = config["trainer"]["num_nodes"], config["trainer"]["devices"]
    if not (isinstance(processes, int) and isinstance(nodes, int) and min(processes, nodes) > 0):
        from voltrl.cli.run.devices import bare_trainer  # only Lightning can count `auto`, −1 or a list

        processes = bare_trainer(config["trainer"]).num_devices
    Limit(256).check("trainer.devices", processes)
    if job.folder is not None:  # in a sweep even one rank has its own process, so that its crash stops no other job
        if late_signal := launch_job(_run_rank, (config, job), processes, nodes):
            raise Interrupted(late_signal)  # this job has finished, and the sweep must not start the next
    elif processes * nodes > 1:
        launch(_run_rank, (config, job), processes, nodes)
    else:
        _run_rank(config, job)


@explaining_memory()
def _run_rank(config: Config, job: Job) -> None:
    label_lines(job.label)
    job.take_effect()
    if job.slot is not None and isinstance(count := config["trainer"]["devices"], int) and count > 0:
        take_gpus(job.slot, count)
    with nullcontext() if "pytorch_lightning" in sys.modules else lasting_imports():
        from voltrl.cli.run.fit import fit

    fit(config, job)
