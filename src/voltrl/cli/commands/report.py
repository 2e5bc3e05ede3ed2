"""`voltrl report` compares runs."""

import logging
import re
import sys
from typing import Any

import rich

from voltrl.cli.config.compose import Config, Job
from voltrl.errors import require
from voltrl.report import write_report
from voltrl.system.arguments import call
from voltrl.system.console import say


def run(config: Config, job: Job) -> None:
    if not sys.warnoptions:
        logging.getLogger("matplotlib").setLevel(logging.ERROR)
    require(config["runs"] and config["out"], "Say which runs to report on, and where: runs=DIR out=DIR.")
    lists = {
        key: [*map(str, value if isinstance(value, list) else [value])]
        for key in ("runs", "published", "ignore", "order")
        if (value := config[key])
    }
    report = call(write_report, {**config, **lists, "labels": _labels(config["labels"]), "out": str(config["out"])})
    for table in (report.tables["results"], report.tables["scores"]):
        if rich.get_console().is_terminal:
            rich.print(table)
        else:
            say(table.markdown())
    for note in report.notes:
        say(note)
    say(f"Wrote {config['out']}/index.html.")


def _labels(given: Any) -> dict[str, str] | None:
    """The command line's `{OLD:NEW,…}` arrives as a list of `OLD:NEW`, because Hydra's keys cannot hold every name."""
    if given is None or isinstance(given, dict):
        return given and {str(old): str(new) for old, new in given.items()}
    pairs = [re.fullmatch(r"(['\"]?)(.+?)\1\s*:\s*(['\"]?)(.+)\3", str(pair), re.DOTALL) for pair in given]
    require(isinstance(given, list) and all(pairs), "Give labels as pairs, such as 'labels={iql:IQL,td3bc:TD3+BC}'.")
    return {pair[2]: pair[4] for pair in pairs if pair}
