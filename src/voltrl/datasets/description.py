"""This module computes the statistics that `voltrl describe` shows."""

from typing import Any

import numpy as np

from voltrl.core.env_config import EnvConfig
from voltrl.core.spaces import Box
from voltrl.core.spec import Spec
from voltrl.datasets.episodes import Episodes, chunks
from voltrl.envs.scores import normalized_score
from voltrl.system.tree import leaves, map_tree

_QUANTILES = {"min": 0, "10%": 0.1, "25%": 0.25, "median": 0.5, "75%": 0.75, "90%": 0.9, "max": 1}


def describe(episodes: Episodes, spec: Spec, env: EnvConfig | None) -> dict[str, Any]:
    """Return the statistics as plain Python values. `voltrl describe json=true` prints these keys."""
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
