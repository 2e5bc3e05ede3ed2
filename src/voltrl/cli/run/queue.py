"""Before a sweep starts, each of its jobs is noted as queued."""

import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf

from voltrl.cli.config.overrides import parse, typed_values
from voltrl.cli.run.job_folders import job_name


class Queue(Callback):
    """Hydra calls this with the overrides of the whole sweep. A job removes its own note when it starts."""

    def __init__(self, scratch: str) -> None:
        self.scratch = Path(scratch)

    def on_multirun_start(self, config: Any, **_: Any) -> None:
        if config.hydra.runtime.choices["hydra/sweeper"] != "basic":  # a study chooses its trials as it goes
            return
        in_file = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
        typed: Any = OmegaConf.to_container(config.hydra.overrides.task)  # with any ${…} left in
        words = {word.partition("=")[0].lstrip("+~"): word for word in (*in_file, *typed)}
        overrides = {key: parse(word) for key, word in words.items()}
        swept = {key for key, each in overrides.items() if each.is_sweep_override()} | typed_values(in_file).keys()
        with suppress(OSError, HydraException):  # only Hydra can list a `glob`
            for chosen in itertools.product(*map(_choices, overrides.values())):
                note_of(self.scratch, typed_values(chosen), swept).touch()


def note_of(scratch: Path, typed: dict[str, str], swept: set[str]) -> Path:
    return scratch / f"{job_name(typed.get('experiment', 'job'), typed, swept)}.queued"


def _choices(override: Any) -> list[str]:
    values = override.sweep_string_iterator() if override.is_sweep_override() else [override.get_value_element_as_str()]
    return [f"{override.get_key_element()}={value}" for value in values]
