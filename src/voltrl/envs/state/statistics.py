"""Evaluation must normalise observations as training did. So the state of the training wrappers goes with the policy.

The `statistics` of a `Spec` hold it:

```
wrappers       each stateful wrapper's state, by its class name
normalizers    the names of those that change observations
observation    `mean` and `scale`, if a policy can do the normalising itself
```
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch

from voltrl.envs.state.layers import StatefulLayers, gymnasium_kind, layers_of, restore, saves_itself, state_of
from voltrl.envs.state.storable import restored, storable
from voltrl.errors import require

Statistics = dict[str, Any]

_MOMENTS = ("obs_rms.mean", "obs_rms.var", "obs_rms.count")


def statistics_of(env: Any, layers: StatefulLayers) -> Statistics:
    """Return the statistics of one copy, which are empty if it has no wrapper that evaluation needs."""
    if not (names := [name for name, layer in layers.items() if _is_shared(layer, env)]):
        return {}
    state, normalizers = layers.state_dict(before_any_reset=True), normalizers_of(env, layers)
    statistics: Statistics = {
        "wrappers": {name: state[name] for name in names if name in state},
        "normalizers": normalizers,
    }
    if len(normalizers) == 1 and gymnasium_kind(layer := layers[normalizers[0]]):
        copies = _copies_in_an_observation(env, layer)
        statistics |= {"epsilon": layer.epsilon, "copies": copies} if copies else {}
    return statistics


def merged(parts: Sequence[Statistics]) -> Statistics:
    """Pool the running moments of all copies. Any other state is the first copy's."""
    if not (parts and parts[0]):
        return {}
    first, wrappers = parts[0], dict(parts[0]["wrappers"])
    statistics = {"wrappers": wrappers, "normalizers": first["normalizers"]}
    for name, state in wrappers.items():
        if isinstance(state, dict) and tuple(state) == _MOMENTS:
            mean, variance, count = _pooled([restored(part["wrappers"][name]) for part in parts])
            wrappers[name] = storable(dict(zip(_MOMENTS, (mean, variance, count), strict=True)), name)
            if copies := first.get("copies"):
                moments = {"mean": mean, "scale": np.sqrt(variance + first["epsilon"])}
                statistics["observation"] = {
                    key: torch.tensor(array if copies == 1 else np.concatenate([np.atleast_1d(array)] * copies))
                    for key, array in moments.items()
                }
    return statistics


def normalizers_of(env: Any, layers: StatefulLayers) -> list[str]:
    """Name the layers that evaluation must share and freeze. Refuse a normaliser whose state we cannot get."""
    from voltrl.envs.state.learning import learns_from_observations

    for wrapper in layers_of(env)[:-1]:
        require(
            saves_itself(wrapper) or gymnasium_kind(wrapper) or not learns_from_observations(wrapper),
            f"The observations of {type(wrapper).__name__} depend on earlier episodes, so evaluation needs its state "
            "from training.\nGive that class state_dict and load_state_dict methods.",
        )
    return [name for name, layer in layers.items() if _is_shared(layer, env) and _changes_observations(layer)]


def require_no_normalizer(env: Any, name: str) -> None:
    """`env` is hidden inside the environment `name`, where its state cannot be reached."""
    names = normalizers_of(env, StatefulLayers(env))
    require(
        not names,
        f"{name} has {' and '.join(names)} inside it, where evaluation cannot get the statistics of training.\n"
        "Leave it out, or put a normaliser around the whole of it, as gymnasium.wrappers.vector has them.",
    )


def freeze(env: Any, statistics: Mapping[str, Any]) -> list[Any]:
    """Give the wrappers of a Gymnasium environment their state from training, and keep their statistics fixed.

    `statistics` is `policy.spec.statistics`. Return the wrappers that had been learning until now.
    """
    layers, saved, frozen = StatefulLayers(env), statistics.get("wrappers", {}), []
    for name, layer in layers.items():
        if name not in saved:
            continue
        layers.load_state_dict({name: saved[name]})
        if hasattr(layer, "update_running_mean"):
            frozen += [layer] if layer.update_running_mean else []
            layer.update_running_mean = False
        elif _changes_observations(layer) and not hasattr(layer, "normalizes"):
            state = deepcopy(state_of(layer))
            vars(layer).update({method: partial(_from_state, layer, method, state) for method in ("reset", "step")})
            frozen.append(layer)
    return frozen


def thaw(frozen: list[Any]) -> None:
    """Let the wrappers that `freeze` returned learn again, and empty the list."""
    while frozen:
        if hasattr(layer := frozen.pop(), "update_running_mean"):
            layer.update_running_mean = True
        for method in ("reset", "step"):
            vars(layer).pop(method, None)


def use_statistics_in(env: Any, layers: StatefulLayers, statistics: Statistics, *, frozen: bool) -> list[Any]:
    if frozen:
        return freeze(env, statistics)
    layers.load_state_dict(statistics.get("wrappers", {}))
    return []


def _from_state(layer: Any, method: str, state: Any, *arguments: Any, **options: Any) -> Any:
    """Replaces `reset` and `step` of a user's normaliser, so that each call begins from the same state."""
    restore(layer, deepcopy(state))
    return getattr(type(layer), method)(layer, *arguments, **options)


def _is_shared(layer: Any, env: Any) -> bool:
    """Our adapter for TorchRL is no wrapper, but it `normalizes` if one of its transforms does."""
    is_wrapper = any(layer is each for each in layers_of(env)[:-1])
    return (is_wrapper and gymnasium_kind(layer) in (None, "NormalizeObservation")) or hasattr(layer, "normalizes")


def _changes_observations(layer: Any) -> bool:
    from gymnasium import ObservationWrapper
    from gymnasium.vector import VectorObservationWrapper

    from voltrl.envs.state.learning import learns_from_observations

    is_declared = isinstance(layer, ObservationWrapper | VectorObservationWrapper) or hasattr(layer, "normalizes")
    return is_declared or layer.observation_space != layer.env.observation_space or learns_from_observations(layer)


def _copies_in_an_observation(env: Any, normalizer: Any) -> int:
    """Return how many normalised observations `env` stacks into one, or 0 if a later wrapper does more to them."""
    later = layers_of(env)[: layers_of(env).index(normalizer)]
    changing = [layer for layer in later if _changes_observations(layer)]
    is_vector = len(normalizer.obs_rms.mean.shape) <= 1
    if len(changing) == 1 and hasattr(changing[0], "joins_frames") and is_vector:
        return changing[0].count
    return 0 if changing else 1


def _pooled(states: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the mean and the variance of all copies' observations together, and the mean count of a copy."""
    means, variances, counts = (np.array([state[key] for state in states], np.float64) for key in _MOMENTS)
    mean = np.average(means, axis=0, weights=counts)
    variance = np.average(variances + (means - mean) ** 2, axis=0, weights=counts)
    return np.asarray(mean), np.asarray(variance), float(counts.mean())
