"""`voltrl describe` shows what a dataset holds, and what was assumed in reading it. A file needs no Lightning."""

import json as jsonlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from voltrl import envs
from voltrl.cli.config.build import build_env, overlay_env, quieten_libraries
from voltrl.cli.config.compose import Config, Job
from voltrl.core import Box, EnvConfig, Spec
from voltrl.datasets.catalog import dataset_env, dataset_file, is_generated
from voltrl.datasets.episodes import Episodes, chunks
from voltrl.datasets.pipeline import load, members, name_of
from voltrl.datasets.settings import ActionKind, Reading
from voltrl.envs.scores import normalized_score
from voltrl.envs.suites.defaults import registered_time_limit
from voltrl.errors import require
from voltrl.system.arguments import call
from voltrl.system.console import say
from voltrl.system.tree import leaves, map_tree

_BAR_WIDTH = 30
_QUANTILES = {"min": 0, "10%": 0.1, "25%": 0.25, "median": 0.5, "75%": 0.75, "90%": 0.9, "max": 1}


def run(config: Config, job: Job) -> None:
    quieten_libraries()
    require(config["dataset"] is not None, "Name the dataset to describe: dataset=NAME_OR_PATH.")
    call(_describe, config)


def _describe(
    dataset: str | list[str], json: bool, seed: int, actions: ActionKind | None, data: Config, env: Config
) -> None:
    """Build an environment only if the user names one. Otherwise the dataset's environment gives just a time limit."""
    listed, reading = members(dataset), call(Reading, data, prefix="data.")
    require(len({actions, reading.actions} - {None}) < 2, "actions= and data.actions= differ. Give only one of them.")
    reading = replace(reading, actions=actions or reading.actions)
    chosen = None if env["id"] == "auto" else build_env(env)
    if chosen is None:
        found = dataset_env(listed, default=None) if env["id"] else None
        chosen, spec = build_env(overlay_env(found and found.to_dict(), env)), None  # type: ignore[arg-type]
        time_limit = registered_time_limit(chosen) if chosen else None
    else:
        spec = envs.env_spec(chosen)
        time_limit = spec.episode_length
    loaded = load(listed, replace(reading, env_id=chosen.id if chosen else None), _find, spec, time_limit, seed)
    episodes, spec = loaded.fitted(name_of(listed), spec, chosen.id if chosen else "", chosen)
    facts = {"dataset": dataset, "format": loaded.format, **_statistics(episodes, spec, chosen)}
    if json:
        print(jsonlib.dumps(facts))
        return
    for label, lines in {"Dataset": [name_of(listed)], **_lines(facts)}.items():
        for number, line in enumerate(lines):
            say(f"{'' if number else label:<14}{line}")


def _find(dataset: str, steps: int | None) -> Path:
    if not is_generated(dataset):
        return dataset_file(dataset)
    from voltrl.data.generated import find_or_generate  # it plays a policy, which takes Lightning

    return find_or_generate(dataset, steps)


def _statistics(episodes: Episodes, spec: Spec, env: EnvConfig | None) -> dict[str, Any]:
    """Return the statistics as plain Python values. `json=true` prints these keys."""
    returns, tasks = episodes.returns, episodes.tasks
    bins, low, high = min(10, len(np.unique(returns.astype(np.float32)))), returns.min(), returns.max()
    margin = max(0.5, abs(high) * 1e-9) * (low == high)  # rounding loses NumPy's own ±0.5 if the return is large
    counts, edges = np.histogram(returns, bins, (low - margin, high + margin))
    terminals = [] if episodes.terminals is None else chunks(episodes.terminals)
    return {
        "env": env and env.id,
        "episodes": len(returns),
        "steps": episodes.steps,
        "terminated": int(episodes.terminated.sum()),
        "final_observations": int(episodes.known_finals.sum()),
        "terminals_within_episodes": sum(int(rows.sum()) for rows in terminals),
        "observation_shape": map_tree(lambda array: list(array.shape[1:]), episodes.observations),
        "action_shape": list(episodes.actions.shape[1:]),
        "action_bounds": [list(spec.action.low), list(spec.action.high)] if isinstance(spec.action, Box) else None,
        "arrays": {name: _arrays(episodes, name) for name in ("observations", "actions", "rewards")},
        "texts": {path: {"count": len(texts), "first": list(texts[:3])} for path, texts in episodes.texts.items()},
        "lengths": _quantiles(episodes.lengths),
        "return_mean": float(returns.mean()),
        "return_std": float(returns.std()),
        "score": env and normalized_score(float(returns.mean()), env),
        "returns": _quantiles(returns),
        "return_histogram": {"edges": edges.tolist(), "counts": counts.tolist()},
        "tasks": {
            str(task): {"episodes": int((tasks == task).sum()), "return_mean": float(returns[tasks == task].mean())}
            for task in ([] if tasks is None else np.unique(tasks))
        },
        "assumed": list(episodes.notes),
        "open": list(episodes.questions),
    }


def _arrays(episodes: Episodes, name: str) -> dict[str, Any]:
    least, greatest = (dict(leaves(extreme)) for extreme in episodes.extremes(name))
    return {
        key: {
            "shape": list(array.shape[1:]),
            "dtype": array.dtype.name,
            "min": float(least[key].min()) if array.size else 0.0,
            "max": float(greatest[key].max()) if array.size else 0.0,
            "constant": int((least[key] == greatest[key]).sum()),
        }
        for key, array in leaves(getattr(episodes, name))
        if name != "observations" or key not in episodes.texts
    }


def _quantiles(values: np.ndarray) -> dict[str, float]:
    return dict(zip(_QUANTILES, np.quantile(values, list(_QUANTILES.values())).tolist(), strict=True))


def _lines(facts: dict[str, Any]) -> dict[str, list[str]]:
    lengths, returns, count = facts["lengths"], facts["returns"], facts["episodes"]
    score = "" if facts["score"] is None else f", normalised score {facts['score']:.1f}"
    ends = [f"{facts['terminated']:,} terminated, {count - facts['terminated']:,} cut short"]
    if missing := count - facts["final_observations"]:
        ends.append(f"{missing:,} lack their final observation")
    if facts["terminals_within_episodes"]:
        ends.append(f"{facts['terminals_within_episodes']:,} terminal steps within episodes")
    quantiles = ", ".join(f"{name} {value:.6g}" for name, value in returns.items())
    return {
        "Format": [facts["format"]],
        "Environment": [facts["env"] or "none named"],
        "Steps": [f"{facts['steps']:,}"],
        "Episodes": [
            f"{count:,}, of {lengths['min']:,.0f} to {lengths['max']:,.0f} steps (median {lengths['median']:,.0f})"
        ],
        "Ends": ends,
        **{
            role.capitalize(): [_array_line(*item) for item in arrays.items()]
            for role, arrays in facts["arrays"].items()
        },
        "Action bounds": [_bounds_line(*facts["action_bounds"])] if facts["action_bounds"] else [],
        "Text": [_text_line(*item) for item in facts["texts"].items()],
        "Returns": [f"mean {facts['return_mean']:.6g} ± {facts['return_std']:.4g}{score}", quantiles, *_bars(facts)],
        "Tasks": [
            f"{id}: {t['episodes']:,} episodes, mean return {t['return_mean']:.6g}" for id, t in facts["tasks"].items()
        ],
        "Assumed": facts["assumed"] or ["nothing"],
        "Open": facts["open"],
    }


def _array_line(name: str, array: dict[str, Any]) -> str:
    constant = f", {array['constant']} of its values constant" if array["constant"] and array["shape"] else ""
    return f"{name} {array['shape']} {array['dtype']}, from {array['min']:.4g} to {array['max']:.4g}{constant}".strip()


def _bounds_line(low: list[float], high: list[float]) -> str:
    ranges = [f"{least:.6g} to {greatest:.6g}" for least, greatest in zip(low, high, strict=True)]
    return ranges[0] if len(set(ranges)) == 1 else ", ".join(ranges)


def _text_line(name: str, texts: dict[str, Any]) -> str:
    more = ", …" if texts["count"] > len(texts["first"]) else ""
    return f"{name} {texts['count']:,} distinct: {', '.join(map(repr, texts['first']))}{more}".strip()


def _bars(facts: dict[str, Any]) -> list[str]:
    edges, counts = facts["return_histogram"]["edges"], facts["return_histogram"]["counts"]
    return [
        f"{low:>10.5g} to {high:<10.5g} {'█' * -(-count * _BAR_WIDTH // max(counts))} {count:,}"
        for low, high, count in zip(edges, edges[1:], counts, strict=False)
        if len(counts) > 1
    ]
