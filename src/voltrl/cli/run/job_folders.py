"""Each job of a sweep gets a folder, and a job with the same identity finds that folder again."""

import hashlib
import json
import re
from pathlib import Path

from voltrl.cli.config.compose import Config, Job, flatten
from voltrl.cli.config.rules import are_same_settings, is_same, learning_settings
from voltrl.cli.run.run_files import stored_config
from voltrl.errors import require
from voltrl.identity import BUDGET, Identity, is_incidental, next_version, versions_of
from voltrl.paths import user_path


def job_folder(config: Config, job: Job, swept: set[str]) -> Path:
    """Return the folder of an earlier job with the same identity, or else a new one that is named after the job."""
    root = user_path(str(config["run_dir"] or "runs"))
    joins_a_sweep = not swept and not (root / "config.yaml").exists() and any(root.glob("*/config.yaml"))
    if config["run_dir"] is not None and _tells_jobs_apart(job.run_dir, swept) and not joins_a_sweep:
        named, others = root, []
    else:
        require(not (root / "config.yaml").exists(), f"{root} holds one run. A sweep needs a folder for its runs.")
        name = job_name(str(config["experiment"]), job.typed, swept)
        named = next(iter(sorted(root.glob(f"*-{digest_in(name)}"))), root / name)  # other keys may have been swept
        others = [] if named.exists() else [path.parent for path in sorted(root.glob("*/config.yaml"))]
    alike = [folder for folder in others if _is_spelled_otherwise(folder, config, job, swept)]
    alike += [f for f in versions_of(named) if Identity.read(f) is None or _has_these_settings(f, config, job)]
    same = [folder for folder in alike if _has_this_code(folder, config)]
    return (same or (job.accept_changes and alike) or [next_version(named)])[-1]


def job_name(experiment: str, typed: dict[str, str], swept: set[str]) -> str:
    """The name shows the swept settings. It ends in a digest of all the typed ones, by which a job finds its folder."""
    settings = _defining(typed, swept)
    shown = sorted(settings.keys() & swept - {"experiment"})
    parts = [f"{key.rpartition('.')[2]}_{Path(settings[key]).name}" for key in shown]
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:6]
    return re.sub(r"[^\w.+-]+", "_", "-".join([experiment, *parts]))[-100:].lstrip(".-") + f"-{digest}"


def digest_in(name: str) -> str:
    """Return the digest at the end of a job's name, or of the name of a later version of its folder."""
    return re.sub(r"-v\d+$", "", name).rpartition("-")[2]


def _has_these_settings(folder: Path, config: Config, job: Job) -> bool:
    identity, ours = Identity.read(folder), learning_settings(config)
    theirs = identity.settings if identity else learning_settings(stored_config(folder))
    if job.typed.keys() & set(BUDGET):  # a budget that is typed extends the run that is there
        theirs = theirs | {key: ours[key] for key in BUDGET if key in ours}
    return are_same_settings(ours, theirs, config)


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
    from voltrl.cli.config.build import callback_acts  # only now, as it imports torch

    return not any(callback_acts(name, ours[name]) for name in changed if ours.get(name))


def _tells_jobs_apart(run_dir: str, swept: set[str]) -> bool:
    """Whether the user gave each job its own folder, by sweeping `run_dir` or putting each swept `${KEY}` in it."""
    return "run_dir" in swept or "${hydra" in run_dir or all(f"${{{key}}}" in run_dir for key in swept)


def _defining(typed: dict[str, str], swept: set[str]) -> dict[str, str]:
    """Return the typed settings that identify a job.

    They include the precision. It may change within a run, but two sweeps that differ in it are meant to be compared.
    """
    compared = {"trainer.precision", "matmul_precision", "ckpt_path", *swept}
    return {key: value for key, value in sorted(typed.items()) if key in compared or not is_incidental(key)}


def _is_spelled_otherwise(folder: Path, config: Config, job: Job, swept: set[str]) -> bool:
    """Whether the folder is this job's, from a command that spelled out other defaults."""
    stored = stored_config(folder)
    typed = stored and stored["stored"]["typed"]
    if not typed or digest_in(folder.name) not in (digest_in(job_name("", typed, keys)) for keys in (swept, set())):
        return False  # a sweep like this one did not make the folder
    # A value that is typed is not taken from init_from or from a dataset, so there the typing itself matters.
    supplied = ("model.", "data.", "env.") if config["init_from"] else ("env.",) if "data.dataset" in job.typed else ()
    if any(key.startswith(supplied) and not is_incidental(key) for key in job.typed ^ typed.keys()):
        return False
    ours, theirs = flatten(config), flatten(stored)
    if ours["ckpt_path"] != typed.get("ckpt_path") or not _has_these_settings(folder, config, job):
        return False
    return all(is_same(ours.get(key), theirs.get(key)) for key in swept - {"ckpt_path"} if is_incidental(key))
