"""`voltrl train` starts the ranks. This file imports no torch, so that their parent process stays small and quick."""

import sys
from contextlib import nullcontext
from functools import partial

from voltrl.cli.config.compose import Config, Given
from voltrl.cli.config.rules import learning_settings, settle_budget
from voltrl.cli.run.allocator import lasting_imports
from voltrl.cli.run.job_server import launch_job
from voltrl.cli.run.launch import launch, started_ranks, take_gpus
from voltrl.errors import Interrupted, explaining_memory
from voltrl.limits import Limit
from voltrl.system.console import label_lines


def run(config: Config, given: Given, *, apart: bool = False) -> None:
    """With `apart`, even a single rank runs in its own process, so that its crash is raised as an ordinary error."""
    given.settings = learning_settings(config)
    settle_budget(config, given)
    if started_ranks() is not None:
        return _run_rank(config, given)
    nodes, processes = config["trainer"]["num_nodes"], config["trainer"]["devices"]
    if not (isinstance(processes, int) and isinstance(nodes, int) and min(processes, nodes) > 0):
        from voltrl.cli.run.devices import bare_trainer  # only Lightning can count `auto`, −1 or a list

        processes = bare_trainer(config["trainer"]).num_devices
    Limit(256).check("trainer.devices", processes)
    if apart or processes * nodes > 1:
        start = partial(launch_job, given.sweep) if given.sweep else launch
        late_signal = start(_run_rank, (config, given), processes, nodes)
        if late_signal and apart:  # this job has finished, and the sweep must not start the next
            raise Interrupted(late_signal)
    else:
        _run_rank(config, given)


@explaining_memory()
def _run_rank(config: Config, given: Given) -> None:
    label_lines(given.label)
    given.take_effect()
    if given.slot is not None and isinstance(count := config["trainer"]["devices"], int) and count > 0:
        take_gpus(given.slot, count)
    with nullcontext() if "pytorch_lightning" in sys.modules else lasting_imports():
        from voltrl.cli.run.fit import fit

    fit(config, given)
