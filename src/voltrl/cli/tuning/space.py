"""A `Space` sorts a command's overrides into the settings to search, the seeds to average over, and the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from voltrl.cli.config.compose import Config, flatten
from voltrl.cli.config.overrides import quoted
from voltrl.errors import UserError, require
from voltrl.identity import Identity, follows_the_command
from voltrl.limits import MAX_JOBS
from voltrl.system.source import modules_named
from voltrl.system.tree import texts_in


class Space:
    """Of two overrides for one key, the later counts. `seed` is the config's, for a command that gives none."""

    def __init__(self, overrides: Sequence[Override], seed: Any) -> None:
        by_key = {override.key_or_group: override for override in overrides}
        seeds, folder = by_key.pop("seed", None), by_key.pop("run_dir", None)
        require(
            folder is None or not (folder.is_sweep_override() or "${" in str(folder.input_line)),
            "A study names the folders of its runs itself. Give it one plain run_dir.",
        )
        if seeds is not None and seeds.is_sweep_override():
            require(seeds.is_discrete_sweep(), "A trial averages over its seeds. List them, as in seed=1,2,3.")
            texts = _listed(seeds)
        else:
            texts = [str(seed)]
        require(all(text.isdecimal() for text in texts), f"A seed is a whole number, and these are {texts}.")
        self.seeds = list(dict.fromkeys(map(int, texts)))
        self.fixed = {key: str(each.input_line) for key, each in by_key.items() if not each.is_sweep_override()}
        swept = {key: each for key, each in by_key.items() if each.is_sweep_override()}
        require(swept, "There is nothing to tune. Give a range, as in 'model.lr=tag(log,interval(1e-4,1e-2))'.")
        self.distributions = {key: _distribution(each) for key, each in swept.items()}
        self._spellings = {key: each.get_key_element() for key, each in swept.items()}

    def settings(self, values: Mapping[str, Any]) -> list[str]:
        return [f"{spelling}={values[key]}" for key, spelling in self._spellings.items()]

    def jobs(self, values: Mapping[str, Any], folder: Path) -> list[list[str]]:
        shared = [*self.fixed.values(), *self.settings(values), f"run_dir={quoted(str(folder))}"]
        return [[*shared, f"seed={seed}"] for seed in self.seeds]

    def identity(self, config: Config, direction: str) -> Identity:
        """Trials with the same identity can be compared. Devices, logging and the like are no part of it."""
        settings = {
            key: value
            for key, value in flatten(config).items()
            if key == "objective" or not (follows_the_command(key) or key.startswith("callbacks.checkpoints."))
        }
        ranges = {key: repr(each) for key, each in self.distributions.items()}
        settings["search"] = [ranges, sorted(self.seeds), direction]
        own = {
            f"callbacks.{name}": node
            for name, node in (config["callbacks"] or {}).items()
            if isinstance(node, dict) and not str(node.get("_target_")).startswith("voltrl.")
        }
        choices = {key.rpartition(".")[2]: getattr(each, "choices", ()) for key, each in self.distributions.items()}
        named = [own, choices, *(config.get(key) for key in ("model", "data", "env", "optimizers"))]
        return replace(Identity.of(modules_named(texts_in(named)), (), own), settings=settings)


def _listed(override: Override) -> list[str]:
    values = list(islice(override.sweep_string_iterator(), MAX_JOBS + 1))
    require(0 < len(values) <= MAX_JOBS, f"{override.input_line} must list from 1 to {MAX_JOBS:,} values.")
    return values


def _distribution(override: Override) -> BaseDistribution:
    sweep: Any = override.value()
    if override.is_discrete_sweep():
        choices = tuple(dict.fromkeys(_listed(override)))
        is_count = override.is_range_sweep() and all(type(each) is int for each in (sweep.start, sweep.step))
        if not is_count:
            return CategoricalDistribution(choices)
        return IntDistribution(min(map(int, choices)), max(map(int, choices)), step=abs(sweep.step))
    kind: Any = IntDistribution if isinstance(sweep.start, int) and isinstance(sweep.end, int) else FloatDistribution
    require(sweep.tags <= {"log"}, f"{override.input_line}: the only tag of an interval is log.")
    try:
        return kind(sweep.start, sweep.end, log="log" in sweep.tags)
    except ValueError as error:
        raise UserError(f"{override.input_line}: {error}") from None
