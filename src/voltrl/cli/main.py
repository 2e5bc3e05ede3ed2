"""This file chooses the command, and shows a user's mistake as a message instead of a traceback."""

import importlib
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from voltrl.cli.run.allocator import lasting_imports
from voltrl.errors import UserError, did_you_mean, explaining_memory, require

COMMANDS = {
    "train": "experiment=NAME [seed=N] [run_dir=DIR] [ckpt_path=FILE] [trainer.devices=N] [debug=tiny] [-m seed=1,2,3]",
    "eval": "ckpt_path=FILE [episodes=N] [video=true] [run_dir=DIR]",
    "collect": "ckpt_path=FILE steps=N out=FILE.hdf5    (or: policy=random env.id=ID)",
    "describe": "dataset=NAME_OR_PATH [json=true]",
    "status": "runs=DIR",
    "report": "runs=DIR out=DIR [metric=COLUMN] [labels={OLD:NEW}] [order=[NAME]] [published=FILE.csv]",
    "export": "ckpt_path=FILE out=FILE.pt2|FILE.onnx",
}
"""These are the commands that Hydra reads, with their usual keys."""
USAGE = {"new": "FOLDER from=ALGORITHM", **COMMANDS}


def main(arguments: Sequence[str] | None = None, *, configs: Path | None = None) -> None:
    """Run a command line, such as `["train", "experiment=sac"]`. A project's `configs` come before voltrl's own."""
    try:
        run(sys.argv[1:] if arguments is None else arguments, configs)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


@explaining_memory()
def run(arguments: Sequence[str], configs: Path | None = None) -> None:
    """Unlike in `main`, a mistake raises `UserError`."""
    from voltrl.cli.config.compose import experiment_list, run_with_config
    from voltrl.cli.config.overrides import is_sweep

    project = [] if configs is None else [f"--config-dir={configs}"]
    if list(arguments) in ([], ["-h"], ["--help"], ["train"]):
        usage = "\n".join(f"  voltrl {command:<9}{keys}" for command, keys in USAGE.items())
        print(f"Commands (add --help to one to see all its keys):\n{usage}\n\n{experiment_list(project)}")
        return
    command, *rest = arguments
    require(
        command in USAGE,
        f"There is no command {command}.{did_you_mean(command, USAGE)} The commands are {', '.join(USAGE)}.",
    )
    if command == "new":
        return importlib.import_module("voltrl.cli.commands.new").run(rest)
    rest += project
    if {"-h", "--help"} & set(rest):
        from voltrl.cli.config.help import show_settings

        others = [word for word in rest if word not in ("-h", "--help", "-m", "--multirun")]
        with _importing():  # the settings' classes need torch
            run_with_config(command, others, lambda config, _: show_settings(command, COMMANDS[command], config))
    elif command == "train" and is_sweep(rest):
        from voltrl.cli.commands import train
        from voltrl.cli.run.sweep import run_sweep

        run_sweep(rest, train.run)
    else:
        run_with_config(command, rest, partial(_run_command, command))


def _run_command(command: str, *arguments: Any) -> None:
    with nullcontext() if command in ("train", "status") else _importing():  # only a run's ranks import torch
        module = importlib.import_module(f"voltrl.cli.commands.{command}")
    module.run(*arguments)


def _importing() -> AbstractContextManager[None]:
    """A script that has imported torch itself keeps its garbage collector as it is."""
    return nullcontext() if "torch" in sys.modules else lasting_imports()
