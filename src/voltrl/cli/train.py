"""`voltrl train`: start the ranks. This file imports no torch, so that a parent of ranks stays small and quick."""

from voltrl.cli.compose import Config
from voltrl.cli.launch import launch, started_ranks
from voltrl.cli.settings import settle_budget


def run(config: Config, given: set[str]) -> None:
    settle_budget(config, given)
    nodes, processes = config["trainer"]["num_nodes"], config["trainer"]["devices"]
    if started_ranks() is None and (processes, nodes) != (1, 1):
        if not (isinstance(processes, int) and isinstance(nodes, int) and min(processes, nodes) > 0):
            from voltrl.cli.devices import bare_trainer  # only Lightning knows what `auto`, −1 or a list comes to

            processes = bare_trainer(config["trainer"]).num_devices
        if processes * nodes > 1:
            launch(_run_rank, (config, given), processes, nodes)
            return
    _run_rank(config, given)


def _run_rank(config: Config, given: set[str]) -> None:
    from voltrl.cli.fit import fit

    fit(config, given)
