"""Each job of a sweep gets a folder, and a job with the same identity finds that folder again."""

import hashlib
import json
import re
from pathlib import Path

from voltrl.cli.config.compose import Config, Given, found_at
from voltrl.cli.config.rules import BUDGET, is_incidental, is_same, learning_settings
from voltrl.cli.run.text_files import stored_config
from voltrl.errors import require
from voltrl.identity import Identity, next_version, versions_of
from voltrl.paths import user_path


def job_folder(config: Config, given: Given, swept: set[str]) -> Path:
    """Return the folder of an earlier job with the same identity, or else a new one that is named after the job."""
    root = user_path(str(config["run_dir"] or "runs"))
    joins_a_sweep = not swept and not (root / "config.yaml").exists() and any(root.glob("*/config.yaml"))
    if config["run_dir"] is not None and _tells_jobs_apart(given.run_dir, swept) and not joins_a_sweep:
        named, others = root, []
    else:
        require(not (root / "config.yaml").exists(), f"{root} holds one run. A sweep needs a folder for its runs.")
        named = root / job_name(str(config["experiment"]), given.values, swept)
        siblings = [] if named.exists() or not root.is_dir() else sorted(root.iterdir())
        others = [folder for folder in siblings if _is_same_job(folder, config, given, swept)]
    taken = [version for folder in (named, *others) for version in versions_of(folder)]
    alike = [folder for folder in reversed(taken) if _has_these_settings(folder, config, given)]
    same = next((folder for folder in alike if _has_this_code(folder, config)), None)
    return same or (alike[0] if alike and given.accept_changes else next_version(named))


def job_name(experiment: str, typed: dict[str, str], swept: set[str]) -> str:
    """The name depends only on the job's settings, so a sweep with more values finds the runs that already exist."""
    settings = _defining(typed, swept)
    parts = [f"{key.rpartition('.')[2]}_{Path(value).name}" for key, value in settings.items() if key != "experiment"]
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:6]
    return re.sub(r"[^\w.+-]+", "_", "-".join([experiment, *parts]))[-100:].lstrip(".-") + f"-{digest}"


def _has_these_settings(folder: Path, config: Config, given: Given) -> bool:
    """A run without an identity is taken for its job's, and continues on its stored settings."""
    if (identity := Identity.read(folder)) is None or not (stored := stored_config(folder)):
        return True
    ours, theirs = json.loads(json.dumps(learning_settings(config), default=repr)), identity.settings
    for key in BUDGET if given & set(BUDGET) else ():  # a budget that is typed extends the run that is there
        ours.pop(key, None)
    spelled_once = [key for key in ours.keys() ^ theirs.keys() if not is_incidental(key)]
    return all(is_same(ours[key], theirs[key]) for key in ours.keys() & theirs.keys()) and all(
        _has_same_value(key, stored, config) for key in spelled_once
    )


def _has_this_code(folder: Path, config: Config) -> bool:
    """A run that failed before its first checkpoint has no result that other code could be mixed with."""
    if (identity := Identity.read(folder)) is None or not any(folder.glob("checkpoints/*.ckpt")):
        return True
    ours, theirs = config["callbacks"] or {}, stored_config(folder).get("callbacks") or {}
    changed = [name for name in ours | theirs if not is_same(ours.get(name), theirs.get(name))]
    if set(changed) & set(identity.callbacks) or not identity.is_current():
        return False
    if not any(map(ours.get, changed)):
        return True
    from voltrl.cli.run.run_identity import acts  # only now, as it imports torch

    return not any(acts(name, ours[name]) for name in changed if ours.get(name))


def _tells_jobs_apart(run_dir: str, swept: set[str]) -> bool:
    """Whether the user gave each job its own folder, by sweeping `run_dir` or putting each swept `${KEY}` in it."""
    return "run_dir" in swept or "${hydra" in run_dir or all(f"${{{key}}}" in run_dir for key in swept)


def _defining(typed: dict[str, str], swept: set[str]) -> dict[str, str]:
    """Return the typed settings that identify a job.

    They include the precision. It may change within a run, but two sweeps that differ in it are meant to be compared.
    """
    compared = {"trainer.precision", "matmul_precision", "ckpt_path", *swept}
    return {key: value for key, value in sorted(typed.items()) if key in compared or not is_incidental(key)}


def _is_same_job(folder: Path, config: Config, given: Given, swept: set[str]) -> bool:
    """Whether the folder's run has this job's value for each setting that only one of the two commands spells out."""
    stored = stored_config(folder)
    theirs = stored["stored"]["typed"] if stored else None
    experiment = str(config["experiment"])
    if theirs is None or folder.name not in [job_name(experiment, theirs, keys) for keys in (swept, set())]:
        return False  # a sweep like this one did not make the folder
    ours, theirs = _defining(given.values, swept), _defining(theirs, swept)
    if any(ours[key] != theirs[key] for key in ours.keys() & theirs.keys()):
        return False
    # init_from or a dataset may yet decide a value that this command leaves out.
    undecided = [*stored.get("inherited", []), *["env"] * ("data.dataset" in given)]
    if any(f"{key}.".startswith(f"{other}.") for key in theirs.keys() - ours.keys() for other in undecided):
        return False
    changeable = {key for key in ours if is_incidental(key) and key != "ckpt_path"}  # its budget may have grown since
    return all(_has_same_value(key, stored, config) for key in (ours.keys() ^ theirs.keys()) | changeable)


def _has_same_value(key: str, stored: Config, config: Config) -> bool:
    section, *path = key.split(".")
    if section not in stored or section not in config:
        return False
    values = [stored[section], config[section]]
    if path and section in ("model", "data") and any(path[0] not in node for node in values):
        from voltrl.cli.config.build import default_settings  # only now, as it imports torch

        values = [default_settings(section, config[section]) | node for node in values]
    return is_same(*(found_at(node, path) for node in values))
