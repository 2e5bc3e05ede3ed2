"""`voltrl report` compares runs."""

import logging
import sys

from voltrl.cli.config.calling import call
from voltrl.cli.config.compose import Config, Given
from voltrl.errors import require
from voltrl.report import write_report
from voltrl.system.console import say


def run(config: Config, given: Given) -> None:
    if not sys.warnoptions:
        logging.getLogger("matplotlib").setLevel(logging.ERROR)
    require(config["runs"] and config["out"], "Say which runs to report on, and where: runs=DIR out=DIR.")
    lists = {
        key: [*map(str, value if isinstance(value, list) else [value])]
        for key in ("runs", "published", "ignore")
        if (value := config[key])
    }
    report = call(write_report, {**config, **lists, "out": str(config["out"])})
    say(report.tables["results"].markdown())
    for note in report.notes:
        say(note)
    say(f"Wrote {config['out']}/index.html.")
