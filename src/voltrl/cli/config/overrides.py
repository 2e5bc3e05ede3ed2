"""This file prepares a command line for Hydra, so that paths and names keep the text that was typed."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from voltrl.errors import require
from voltrl.limits import MAX_JOBS, MAX_NESTING, too_deep

_OUTPUTS = ("run_dir", "out", "run_id", "logger.project", "logger.entity", "logger.name", "logger.group")
_OUTPUTS_OF_LIBRARIES = ("hydra.sweep.dir", "callbacks.*.dirpath", "callbacks.*.filename", "trainer.*.dirpath")
_INPUTS = (
    "experiment",
    "ckpt_path",
    "init_from",
    "env.id",
    "callbacks.imitation.expert",
    "metric",
    "objective",
    "labels.*",
)
_LISTS_OF_INPUTS = ("runs", "published", "order", "dataset", "data.dataset", "data.columns.*")
_NEED_NO_PLUS = (
    *("optimizers.*", "trainer.max_time", "trainer.profiler", "trainer.gradient_clip_val"),
    *("trainer.gradient_clip_algorithm", "trainer.accumulate_grad_batches", "trainer.overfit_batches"),
    *("trainer.val_check_interval", "trainer.check_val_every_n_epoch", "trainer.limit_train_batches"),
)


def is_text_key(key: str) -> bool:
    """Whether this setting is a path or a name. Hydra and YAML would read `1.10` as 1.1, and `true` as a flag."""
    return _among(key, (*_OUTPUTS, *_OUTPUTS_OF_LIBRARIES, *_INPUTS, *_LISTS_OF_INPUTS))


def is_sweep(arguments: Sequence[str]) -> bool:
    return bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))


def split_arguments(command: str, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Separate Hydra's own flags from the overrides, because its parser needs all overrides next to each other."""
    flags = [word for word in arguments if word.startswith("-") or not re.match(r"[^=/]*=|~\w|[\w/@.]+=", word)]
    off = ("logger=null", "debug=null")  # the defaults, in a spelling that Hydra refuses
    words = [word for word in arguments if word not in flags and word not in off]
    overrides = [_prepared(word, command, is_sweep(arguments)) for word in words]
    require("hydra.run.dir" not in typed_values(words), "hydra.run.dir does not apply here. Set run_dir.")
    if "hydra/sweeper=optuna" not in overrides:  # a study tries only some of the combinations
        _require_few_jobs(overrides)
    return flags, overrides


def swept_in_file(params: dict[str, str]) -> dict[str, str]:
    """Prepare a config file's `hydra.sweeper.params`, which Hydra reads as overrides."""
    overrides = [_prepared(f"{key}={value}", "train", True) for key, value in params.items()]
    _require_few_jobs(overrides)
    return {key: override.partition("=")[2] for key, override in zip(params, overrides, strict=True)}


def typed_values(overrides: Iterable[str]) -> dict[str, str]:
    """Return each override's value as text, by its key."""
    return {key.lstrip("+~"): value.strip("'\"") for key, _, value in (word.partition("=") for word in overrides)}


def _require_few_jobs(overrides: Iterable[str]) -> None:
    """Refuse a sweep with too many jobs, because Hydra lists every combination before it starts the first."""
    sweeps = {word: parsed for word in overrides if (parsed := parse(word)) and parsed.is_discrete_sweep()}
    counts = [len(list(itertools.islice(parsed.sweep_iterator(), MAX_JOBS + 1))) for parsed in sweeps.values()]
    require(
        math.prod(counts) <= MAX_JOBS,
        f"Sweeping over {', '.join(typed_values(sweeps))} makes more than {MAX_JOBS:,} jobs, which is the limit.",
    )


def parse(override: str) -> Any:
    """Parse an override as Hydra does. Return None if Hydra cannot parse it."""
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException:
        return None


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _prepared(override: str, command: str, sweeping: bool) -> str:
    left, equals, value = override.partition("=")
    key = left.lstrip("+~")
    depths = itertools.accumulate((character in "[{(") - (character in "]})") for character in value)
    if key.count(".") + max(depths, default=0) >= MAX_NESTING:
        raise too_deep(f"The setting {key[:40]}")
    if not equals:
        return override
    if (command, key, value[:1], value[-1:]) == ("report", "labels", "{", "}"):
        pairs = re.findall(r"""(?:(?<![^,: ])(?:'[^']*'|"[^"]*")|\([^()]*\)|[^,])+""", value[1:-1])
        return f"labels=[{','.join(quoted(pair.strip()) for pair in pairs)}]"
    if left[:1] != "~" and _among(key, {"train": _NEED_NO_PLUS, "report": ("labels.*",)}.get(command, ())):
        left, override = f"++{key}", f"++{key}={value}"
    if not is_text_key(key):  # Hydra's grammar refuses accents and apostrophes outside quotes
        return override if value.startswith(("[", "{", "'", '"')) or parse(override) else f"{left}={quoted(value)}"
    takes_list = _among(key, _LISTS_OF_INPUTS) or (command, key) == ("collect", "ckpt_path")
    if sweeping and (call := re.fullmatch(r"(choice|range|glob|sort|shuffle|tag)\((.*)\)", value)):
        return override if call[1] != "choice" else f"{left}={_each_as_text(call[2], takes_list)}"
    has_choices = sweeping or not (key in _OUTPUTS or os.path.exists(value))  # Hydra explains a comma without -m
    return f"{left}={_each_as_text(value, takes_list) if has_choices else _as_text(value, takes_list)}"


def _each_as_text(values: str, takes_list: bool) -> str:
    """Split at the commas that are outside quotes and brackets."""
    parts, depth = [""], 0
    for token in re.findall(r"""(?<![^,\[ ])(?:'[^']*'|"[^"]*")(?![^,\] ])|\\.|.""", values, re.DOTALL):
        depth += (token in ("[", "{", "(")) - (token in ("]", "}", ")"))
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return ",".join(_as_text(part.strip(), takes_list) for part in parts)


def _as_text(value: str, takes_list: bool) -> str:
    if takes_list and value.startswith("[") and value.endswith("]") and not os.path.exists(value):
        return f"[{_each_as_text(value[1:-1], False)}]"
    parsed = parse(f"key={value}")
    read = parsed.value() if parsed and not parsed.is_sweep_override() else None
    is_escaped = isinstance(read, str) and (value.startswith(("'", '"')) or "\\" in value)
    return value if value == read or value.lower() == "null" or is_escaped else quoted(value)


def _among(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)
