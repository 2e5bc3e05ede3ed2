"""This file decides what a training command will do, and prepares the folder for it."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml
from pydantic import NonNegativeFloat

from voltrl.cli.config.build import build_env, callback_acts, overlay_env
from voltrl.cli.config.compose import Config, Job
from voltrl.cli.config.inherit import inherit
from voltrl.cli.config.rules import budget
from voltrl.cli.config.stored import StoredSettings, check_changes, differences, record_of
from voltrl.cli.run.folder import FoundRun, run_of
from voltrl.cli.run.provenance import copy_source
from voltrl.cli.run.run_files import stored_config
from voltrl.data.offline import AUTO
from voltrl.datasets.catalog import dataset_env
from voltrl.errors import listing, require
from voltrl.identity import Identity, is_incidental
from voltrl.system import trust
from voltrl.system.arguments import convert
from voltrl.system.console import say, say_once
from voltrl.system.files import set_aside, write_file
from voltrl.system.metrics_file import UnreadableTableError, read_metrics
from voltrl.system.source import modules_named
from voltrl.system.tree import texts_in
from voltrl.system.variables import REFERENCE, concealed

_HISTORY = ("metrics.csv", "times.csv")


@dataclass
class Plan:
    """`config` is complete, and has its `run_dir` and `run_id` filled in. `notes` are for the user."""

    config: Config
    found: FoundRun
    identity: Identity
    finished: bool = False
    notes: list[str] = field(default_factory=list)
    changes: list[str] = field(default_factory=list)


def plan_run(config: Config, job: Job, found: FoundRun) -> Plan:
    """Every rank makes its own plan, because finding a dataset's environment may wait for a download."""
    source = found.checkpoint
    trust.received([found.header, found.run, found.own], source or found.folder)  # only the first rank has read them
    is_branch = source is not None and not found.is_own_checkpoint
    origin = str(source.resolve()) if source and is_branch else found.own.get("ckpt_path")
    config = {**config, "run_dir": str(found.folder), "run_id": found.run_id, "ckpt_path": origin}
    if not found.stored:
        config = settle_env(inherit(config, job), job)
        config["stored"] = record_of(config, job)
        plan = Plan(config, found, _identify(config, job, found))
    else:
        callbacks = found.identity.callbacks if found.identity else ()
        stored = StoredSettings(found.stored, source or found.folder, config, job, callbacks)
        config = settle_env(with_types(stored.applied_to(config, with_env=False)), job)
        config = stored.applied_to(config, with_env=True)
        if is_branch and found.own:  # a checkpoint from elsewhere must not bring another run into this folder
            check_changes(found.own, config, found.folder)
        changes = stored.changes(config)
        plan = Plan(config, found, _identify(config, job, found), notes=_notes_on(stored.kept), changes=changes)
    plan.finished = _is_finished(found, plan.config)
    require(
        not (is_branch and plan.finished),
        f"{source} is the end of its run, at update {found.updates:,}. Give a larger budget to go on from it.",
    )
    return plan


def with_types(config: Config) -> Config:
    """Convert the paths, the seed and the budgets to their types. For example, 1e6 becomes an integer."""
    paths = {key: None if config[key] is None else str(config[key]) for key in ("run_dir", "ckpt_path", "init_from")}
    counts = {key: convert(key, config[key], kind) for key, kind in (("seed", int), ("env_steps", int | None))}
    max_steps = convert("trainer.max_steps", config["trainer"]["max_steps"], int)
    seconds = {"baseline_seconds": convert("baseline_seconds", config["baseline_seconds"], NonNegativeFloat | None)}
    return {**config, **paths, **counts, **seconds, "trainer": {**config["trainer"], "max_steps": max_steps}}


def settle_env(config: Config, job: Job) -> Config:
    """Return the config with the environment that its dataset points to."""
    env, data = config["env"], dict(config["data"])
    if "dataset" in data and not ("env_steps" in data and data["dataset"] is None):  # online, it is optional
        data["dataset"] = convert("data.dataset", data["dataset"], str | list[str])
        if env["id"] == AUTO.id or ("data.dataset" in job.typed and not {"env", "env.id"} & job.typed.keys()):
            found = dataset_env(data["dataset"], default=build_env(env))
            if env["id"] not in (AUTO.id, found and found.id):  # the recipe's other settings were for another task
                env = {key: value for key, value in env.items() if any(k.startswith(f"env.{key}") for k in job.typed)}
            env = overlay_env(found.to_dict() if found else None, env)
    require(env["id"] != AUTO.id, "The environment is not known. Set env.id, or env.id=null to skip evaluation.")
    if env["id"] is None and (unused := sorted(key for key in job.typed if key.startswith("env.") and key != "env.id")):
        say_once(f"Warning: with env.id=null there is no environment, so {', '.join(unused)} has no effect.")
    if (chosen := build_env(env)) and chosen.tasks is not None:  # the run must not depend on a file that may change
        env = {**env, "tasks": chosen.tasks}
    return {**config, "env": env, "data": data}


def begin_run(plan: Plan) -> None:
    """Write the run's first files into its folder. Call this only after every check has passed."""
    folder, source = plan.found.folder, plan.found.checkpoint
    plan.identity.write(folder)  # first, because it marks the folder's other files as ours
    for name in _HISTORY if source else ():
        history = source and run_of(source) / name
        if history and history.is_file() and not (folder / name).exists():
            write_file(folder / name, history.read_bytes())
    repair_folder(plan.found)
    _write_config(folder, plan.config)
    copy_source(folder, plan.identity, plan.config)
    (folder / "media").mkdir(exist_ok=True)
    (folder / "result.json").unlink(missing_ok=True)  # it is from the smaller budget that this run extends
    for name in _HISTORY:
        try:
            read_metrics(folder / name)
        except UnreadableTableError as error:
            say(f"Warning: {error}\nIt is kept as {set_aside(folder / name).name}, and a new {name} starts here.")


def repair_folder(found: FoundRun) -> None:
    """Replace a damaged `last.ckpt` and `config.yaml` from the checkpoint that the run continues from."""
    last, path = found.folder / "checkpoints" / "last.ckpt", found.folder / "config.yaml"
    if found.replaces_last and found.checkpoint:
        say(f"The damaged {last} is kept as {set_aside(last).name}.")
        if found.is_own_checkpoint:
            write_file(last, found.checkpoint.read_bytes())
    if found.identity and found.is_own_checkpoint and Identity.read(found.folder) is None:
        found.identity.write(found.folder)
    written = stored_config(found.folder)
    keys = [key for key, *_ in differences(found.own, written)]
    if found.own and not (written and all(is_incidental(key) and "stored.defaults" not in key for key in keys)):
        if path.exists():
            kept = set_aside(path).name
            say(f"{path} does not hold the run's settings, so it is written again. The old one is kept as {kept}.")
        _write_config(found.folder, found.own)


def _write_config(folder: Path, config: Config) -> None:
    text = yaml.safe_dump(concealed(config), sort_keys=False, allow_unicode=True)
    write_file(folder / "config.yaml", text.encode())


def _identify(config: Config, job: Job, found: FoundRun) -> Identity:
    """`config` is complete, with what the run has stored, and what its dataset and `init_from` supply."""
    nodes = config["callbacks"] or {}
    callbacks = {
        f"callbacks.{name}": concealed(node) for name, node in nodes.items() if node and callback_acts(name, node)
    }
    texts = list(texts_in([callbacks, *(concealed(config[key]) for key in ("model", "data", "env", "optimizers"))]))
    variables = {name for _, text in texts for name in REFERENCE.findall(text)}
    identity = replace(Identity.of(modules_named(texts), sorted(variables), callbacks), settings=job.settings)
    if found.checkpoint is None:
        return identity
    if found.identity is None:
        say(f"{found.checkpoint} has no record of the code that made it, so a change to that code is not noticed.")
    elif changes := identity.changes_since(found.identity):
        listed = listing(changes)
        require(
            job.accept_changes,
            f"These have changed since {found.checkpoint} was saved:{listed}\n"
            "To start a new run, give another run_dir. To go on with this one all the same, add accept_changes=true.",
        )
        say(f"Accepted changes to:{listed}")
    return identity.continuing(found.identity)


def _notes_on(kept: dict[str, str]) -> list[str]:
    if not kept:
        return []
    fix = "For the other values, start a new run in another run_dir"
    if changeable := [key for key in kept if is_incidental(key)]:
        fix += f". To change {' or '.join(changeable)} in this run, type it"
    lines = [f"  {key} stays {values}" for key, values in kept.items()]
    return ["The run keeps its stored settings, where this command's recipe now has others:", *lines, f"{fix}."]


def _is_past_budget(found: FoundRun, config: Config) -> bool:
    if found.run is None:
        return False
    env_steps, max_steps = budget(config)
    updates_done = found.updates - found.run["owes_evaluation"]  # an update counts once it is evaluated
    return 0 <= max_steps <= updates_done or (env_steps is not None and env_steps < found.run["env_steps"])


def _is_finished(found: FoundRun, config: Config) -> bool:
    if (run := found.run) is None:
        return False
    was_a_trial = (run["config"] or config)["trainer"].get("fast_dev_run") and not config["trainer"].get("fast_dev_run")
    if run["finished"] and not was_a_trial:
        same_budget = bool(run["config"]) and budget(run["config"]) == budget(config)
        return same_budget or _is_past_budget(found, config) or config["env_steps"] == run["env_steps"]
    require(
        not _is_past_budget(found, config),
        f"The run is at update {found.updates:,} and {run['env_steps']:,} environment steps, which is past this "
        "budget.\nGive a larger trainer.max_steps or env_steps.",
    )
    return False
