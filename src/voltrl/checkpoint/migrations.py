"""What an earlier release stored is upgraded here, in place, when it is read. The files themselves stay as they are.

Format 1 grew without a new number, so its oldest files are recognised by the keys that they lack. This file imports no
torch, because a report upgrades each `config.yaml`.
"""

import hashlib
import json
import math
import re
import shlex
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from voltrl.errors import UserError
from voltrl.limits import MAX_STORED_NESTING, parse_yaml
from voltrl.system.tree import map_tree

FORMAT_VERSION = 3

Node = dict[str, Any]

_MOVED = re.compile(r"voltrl\.algorithms\.dcpg\.(?:\w+\.)?(PPO|PolicyGradient|ValueStatistics)")
_MOVED_DATA = re.compile(r"voltrl\.data\.(?:online|rollouts|rollouts\.module)\.(ReplayDataModule|RolloutDataModule)")
_MOVED_DREAMER = re.compile(r"voltrl\.algorithms\.dreamer\.module\.(DreamerV\d)")
_IGNORED_BY_A_SET = (
    *("reference_returns", "entry_point", "wrappers", "image_size", "frame_stack"),
    *("num_levels", "start_level", "difficulty"),
)
_HAS_NO_OTHER_ARRAYS = re.compile(r"[\w-]+-local|mt[38]0|[\w/-]+-v\d+")


def upgrade(checkpoint: Node, folder: Path | None = None) -> None:
    """Upgrade a checkpoint, or a policy file. `folder` is that of its run, if it is still there."""
    header = checkpoint.get("voltrl", {})
    if header.get("format") == 1:
        _from_format_1(checkpoint, header, folder)
    if header.get("format") in (1, 2):
        for name in checkpoint:
            for rank in _part(checkpoint, name).get("ranks", ()):
                if "episodes" in _part(rank, "collector"):
                    rank["collector"] = _collector_in_columns(rank["collector"])
        header["format"] = FORMAT_VERSION


def _from_format_1(checkpoint: Node, header: Node, folder: Path | None) -> None:
    header["algorithm"] = _class_path(header["algorithm"])
    _rename_trace(header["arguments"])
    header["arguments"] = _defaults_of(header["algorithm"]) | header["arguments"]
    header.setdefault("optimizers", {})
    header["spec"] = _with_reading(header["spec"], header["arguments"])
    if (compilation := header.get("compilation")) is not None:  # it keeps its decision, and records its graphs afresh
        fresh = {name: {"graphs": [], "debt": 0, "was_in_vain": False} for name in ("update", "policy")}
        compilation.update(fresh, backend="inductor")
    weights = checkpoint.get("state_dict", {})
    _upgrade_encoders(header.get("networks") or {}, weights, header["policy"])
    match header["spec"]:
        case {"observation": {"spaces": {"action_mask": {"type": "Mask", "size": options}}}}:
            if any(name.startswith("model.rssm.") for name in weights):
                _add_mask_head(weights, checkpoint.get("optimizer_states", []), options)
    if (run := checkpoint.get("run")) is not None:
        run["identity"] = None
        run.setdefault("owes_evaluation", False)
        run["layout"].setdefault("matmul_precision", "highest")
        if not math.isfinite((run["best"] or {}).get("score", 0)):
            run["best"] = None
        upgrade_env(run["env"])
        if "experiment" in (run["config"] or {}):  # a script's config may hold anything
            upgrade_config(run["config"], folder)
        _rename_trace(_part(_part(run, "script"), "model"))


def upgrade_config(config: Node, folder: Path | None = None) -> None:
    """Upgrade a run's settings. Its `folder` also has the command."""
    if "stored" in config:
        return
    model, data, callbacks = (_part(config, key) for key in ("model", "data", "callbacks"))
    config.setdefault("matmul_precision", "highest")
    config.setdefault("optimizers", {})
    for node in (model, data, *(_part(callbacks, name) for name in callbacks)):
        if "_target_" in node:
            node["_target_"] = _class_path(node["_target_"])
    _rename_trace(model)
    upgrade_env(config.get("env"))
    if (saver := _part(callbacks, "checkpoints")).get("monitor") == "eval/return_mean":
        saver["monitor"] = None  # it was the default in every task
    if data.get("her") is True:
        data["her_keeps_ends"] = True
    if "reward_every" in model:  # GAC
        data["allow_terminations"] = True
    datasets = data["dataset"] if isinstance(data.get("dataset"), list) else [data.get("dataset")]
    is_a_file = any(name and not _HAS_NO_OTHER_ARRAYS.fullmatch(str(name)) for name in datasets)
    if is_a_file and isinstance(data.get("columns"), dict):  # arrays such as `masks` were passed over
        data["columns"] = {**data["columns"], "ignore": "*"}
    defaults = {
        section: {name: value for name, value in _defaults_of(node.get("_target_")).items() if name not in node}
        for section, node in (("model", model), ("data", data))
    }
    config["stored"] = {"format": 2, "typed": folder and _first_command(folder), "defaults": defaults}


def upgrade_env(env: Any) -> None:
    """Drop the settings of an environment that had no effect, and would have one now."""
    if not isinstance(env, dict) or env.get("id") is None:
        return
    for wrapper in env["wrappers"] if isinstance(env.get("wrappers"), list) else ():
        for key in wrapper.keys() - {"entry_point", "kwargs", "name"} if isinstance(wrapper, dict) else ():
            del wrapper[key]
    if "workers" in env:
        return
    tasks = env["tasks"] if isinstance(env.get("tasks"), list) else []
    if tasks:
        env.update(dict.fromkeys(env.keys() & _IGNORED_BY_A_SET), kwargs={})
    for each in (env, *(task for task in tasks if isinstance(task, dict))):
        if each.get("obs") not in ("pixels", "both") and not str(each.get("id")).startswith("procgen/"):
            each.update(dict.fromkeys(each.keys() & {"image_size", "frame_stack"}))
    env["workers"] = None


def upgrade_reward(saved: Node) -> None:
    """Upgrade what GAC's `reward.pt` holds."""
    if saved["format"] == 1:
        saved["format"], saved["spec"] = 2, _with_reading(saved["spec"], None)
        _upgrade_encoders(saved.get("networks", {}), saved.get("encoder", {}))
        upgrade_env(saved.get("env"))


def settings_of_study(folder: Path, settings: Node) -> Node:
    """Return those of a command's `settings` that the study in `folder` had, or none if it is another study.

    The oldest studies recorded only a digest of their settings, as their name. Their runs show which keys existed then.
    """
    with suppress(OSError, StopIteration, ValueError, AttributeError, yaml.YAMLError, UserError):
        run = parse_yaml(next(folder.glob("*/config.yaml")).read_bytes(), folder, MAX_STORED_NESTING)
        had = {key: value for key, value in settings.items() if _has(run, key.split("."))}
        content = json.dumps([had | {"hydra": None}, *settings["search"]], sort_keys=True)
        if folder.name == f"study-{hashlib.sha256(content.encode()).hexdigest()[:6]}":
            held_out = {"data.validation": "auto"} if "data.validation" in settings else {}  # none, as it has an env
            return had | held_out | {"search": settings["search"]}
    return {}


def commit_of(folder: Path) -> str | None:
    """A run without an identity has only its commit, and the name of a diff if it had changes."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        checkouts = json.loads((folder / "provenance.json").read_bytes())["starts"][-1]["git"].values()
        names = [
            each["commit"][:8] + (f"+{Path(each['changes']).stem}" if each["changes"] else "")
            for each in filter(None, checkouts)
        ]
        return " ".join(dict.fromkeys(names)) or None
    return None


def files_of_report(manifest: Node) -> dict[str, str | None]:
    """Return the digest of each file that a report wrote. Format 1 lists only their names."""
    return dict.fromkeys(manifest["files"]) if manifest["format"] == 1 else dict(manifest["files"])


def with_episode_seeds(collector: Node, seed_of: Callable[[int, int], int]) -> Node:
    """Give each open episode of a saved collector its seed, which the oldest files lack."""
    for index, saved in enumerate(collector["envs"].get("episodes", ())):
        if "actions" in saved:
            saved.setdefault("seed", seed_of(index, int(collector["episode_numbers"][index])))
    return collector


def _collector_in_columns(saved: Node) -> Node:
    """Up to format 2, the collector, the replay and the environments shared a dict for each copy."""
    import torch

    episodes = saved["episodes"]

    def column(key: str, blank: float, dtype: Any = torch.int64) -> Any:
        return torch.tensor([episode.get(key, blank) for episode in episodes], dtype=dtype)

    is_running = torch.tensor(["return" in episode for episode in episodes])
    seen: Any = next((episode["observation"] for episode in episodes if "observation" in episode), {})
    latest = map_tree(lambda *rows: torch.cat(rows), *(episode.get("observation", seen) for episode in episodes))
    envs: Node = {key: saved[key] for key in ("lengths", "infos", "attributes") if key in saved}
    envs |= {"is_running": is_running, "observation": latest, "steps_lost": 0, "steps": saved.get("steps", 0)}
    envs |= {"simulator": saved.get("simulator", {"now": {}}), "episodes": episodes}
    envs["copies"] = saved.get("copies") or [{} for _ in episodes]
    envs["pools"] = [{**pool, "seeds": torch.tensor(pool["seeds"])} for pool in saved.get("pools", ())]
    return {
        "envs": envs,
        "is_running": is_running,
        "episode_numbers": column("number", -1),
        "returns": column("return", 0, torch.float64),
        "last_rows": column("last_row", -1),
        "reward_sum": torch.tensor(saved.get("reward_sum", ()), dtype=torch.float64),
        "policy_state": saved["policy_state"],
    }


def _part(node: Node, key: str) -> Node:
    return node[key] if isinstance(node.get(key), dict) else {}


def _has(node: Node, path: list[str]) -> bool:
    return path[0] in node and (len(path) == 1 or _has(_part(node, path[0]), path[1:]))


def _class_path(name: Any) -> Any:
    moves = {_MOVED: "voltrl.algorithms.ppo", _MOVED_DATA: "voltrl.data", _MOVED_DREAMER: "voltrl.algorithms.dreamer"}
    for pattern, package in moves.items():
        if found := pattern.fullmatch(str(name)):
            return f"{package}.{found[1]}"
    return name


def _defaults_of(name: Any) -> Node:
    """Format 1 stored only the arguments that a recipe listed. The others had these values."""
    package, _, kind = str(name).rpartition(".")
    table = json.loads(Path(__file__).with_name("format1_defaults.json").read_bytes())
    return table.get(kind, {}) if package.startswith("voltrl.") else {}


def _rename_trace(arguments: Node) -> None:
    """A family is known by one of its arguments, so that a user's subclass need not be imported."""
    for mark, name in (("normalize_rewards", "gae_lambda"), ("free_nats", "td_lambda")):
        if mark in arguments and "trace" in arguments:
            arguments[name] = arguments.pop("trace")


def _first_command(folder: Path) -> dict[str, str] | None:
    """Return what the user typed to start the run, by key."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        words = shlex.split(json.loads((folder / "provenance.json").read_bytes())["starts"][0]["command"])
        pairs = [word.partition("=") for word in words if word[:1] == "~" or ("=" in word and word[0] != "-")]
        return {key.lstrip("+~"): value.strip("'\"") for key, _, value in pairs}
    return None


def _with_reading(spec: Any, arguments: Collection[str] | None) -> Any:
    """Say how each array of a spec is read. In the oldest files, each family had a rule, and a reward read no images.

    They divided all bytes by 255, as a box without limits still does. A spec that is damaged is returned as it is.
    """
    is_tdmpc2 = "prior_samples" in (arguments or ())
    reads_images = arguments is not None and not {"initial_temperature", "rotary_base"} & set(arguments)  # SAC, Q-T.

    def part(saved: Node, is_whole: bool) -> Node:
        if saved["type"] == "Dict":
            return {**saved, "spaces": {key: part(inner, False) for key, inner in saved["spaces"].items()}}
        if saved["type"] != "Box" or "read_as" in saved:
            return saved
        shape = saved["shape"]
        first, second, third = (1, 1, 1, *shape)[-3:]
        if is_tdmpc2:
            is_image, is_last = is_whole and len(shape) == 3, third < first
        else:
            is_last = third < min(first, 16)
            is_image = len(shape) in (2, 3) and min(second, first if is_last else third) >= 16
        is_image &= saved["dtype"] == "uint8" and reads_images
        return {**saved, "read_as": "image" if is_image else "vector", "channels_last": is_last}

    try:
        return {**spec, "observation": part(spec["observation"], True)}
    except (KeyError, TypeError, AttributeError):
        return spec


def _upgrade_encoders(networks: Node, *state_dicts: Node) -> None:
    """Every sentence model was averaged, and batch normalisation used its statistics even if it had seen no batch."""
    for description in networks.values():
        description["pooling"] = {"modes": ["mean"], "layers": []}
    for weights in state_dicts:
        for name in weights:
            if "convolutions.network." in name and name.endswith(".num_batches_tracked"):
                weights[name] = weights[name].clamp(min=1)


def _add_mask_head(weights: Node, optimizers: list[Node], options: int) -> None:
    """Dreamer's head starts from the continuation's hidden layer, and allows every action. Dreamer builds it first."""
    prefix = "model.continuation."
    head = {name.removeprefix(prefix): weights[name].clone() for name in weights if name.startswith(prefix)}
    *_, weight, bias = head
    head |= {weight: head[weight].new_zeros(options, head[weight].shape[1]), bias: head[bias].new_full([options], 3.0)}
    weights |= {f"model.mask.{name}": tensor for name, tensor in head.items()}
    for optimizer in optimizers[:1]:
        count = sum(len(group["params"]) for group in optimizer["param_groups"])
        optimizer["param_groups"][0]["params"][:0] = range(count, count + len(head))
