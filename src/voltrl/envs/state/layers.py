"""An environment is a chain of layers: its wrappers, and the simulator. Some keep state from episode to episode."""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from operator import attrgetter
from typing import Any

from voltrl.envs.state.storable import restored, storable
from voltrl.errors import UserError, require

_MOMENTS = ("mean", "var", "count")
_GYMNASIUM = {
    "NormalizeObservation": [f"obs_rms.{name}" for name in _MOMENTS],
    "NormalizeReward": [
        *(f"return_rms.{name}" for name in _MOMENTS),
        *("discounted_reward", "accumulated_reward", "_prev_dones"),
    ],
    "MaxAndSkipObservation": ["_obs_buffer"],
    "AtariPreprocessing": ["obs_buffer"],
    "RecordEpisodeStatistics": ["episode_count"],
    "RecordVideo": ["episode_id", "step_id"],
}
"""The attributes of Gymnasium's wrappers, single and vector, that a reset does not clear."""


def layers_of(env: Any) -> list[Any]:
    """Return the wrappers of a single or a vector environment, outermost first, and then the simulator."""
    from gymnasium import Wrapper
    from gymnasium.vector import VectorWrapper

    layers = [env]
    while isinstance(layers[-1], Wrapper | VectorWrapper):
        layers.append(layers[-1].env)
    return layers


def all_layers(env: Any) -> list[Any]:
    """Return those layers, and then the layers of each copy if the simulator is a `SyncVectorEnv`."""
    from gymnasium.vector import SyncVectorEnv

    layers = layers_of(env)
    copies = layers[-1].envs if isinstance(layers[-1], SyncVectorEnv) else []
    return [*layers, *(layer for copy in copies for layer in layers_of(copy))]


def gymnasium_kind(layer: Any) -> str | None:
    """Return the name of the stateful Gymnasium wrapper that the layer is, or derives from."""
    names = (kind.__name__ for kind in type(layer).__mro__ if kind.__module__.startswith("gymnasium."))
    return next((name for name in names if name in _GYMNASIUM), None)


def saves_itself(layer: Any) -> bool:
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


class StatefulLayers(dict[str, Any]):
    """The layers of one environment that have state to save, by their class names."""

    def __init__(self, env: Any) -> None:
        for layer in reversed(all_layers(env)):
            name = type(layer).__name__
            require(
                hasattr(type(layer), "state_dict") == hasattr(type(layer), "load_state_dict"),
                f"{name} has only one of state_dict and load_state_dict. Give it both, so that a run can resume.",
            )
            if saves_itself(layer) or gymnasium_kind(layer):
                self[f"{name}#{len(self)}" if name in self else name] = layer

    def state_dict(self, *, before_any_reset: bool = False) -> dict[str, Any]:
        """Return a copy of each layer's state, made of tensors and primitives.

        Before the first reset, a layer may lack the attributes that its `state_dict` reads. It is then left out.
        """
        state = {}
        for name, layer in self.items():
            try:
                state[name] = storable(state_of(layer), name)
            except Exception as error:
                if isinstance(error, UserError) or not before_any_reset:
                    raise
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A layer that `state` does not name stays as it is."""
        for name, layer in self.items():
            if name in state:
                restore(layer, restored(state[name], like=_copied_state(layer)))

    def needs_reset(self, state: Mapping[str, Any]) -> bool:
        """Whether `state` is for a layer that builds its own only in its first reset."""
        return any(_copied_state(layer) is None for name, layer in self.items() if name in state)

    def mark_start(self) -> None:
        """Remember the state of a new environment, for `rewind`. The counters of a recording go on."""
        kept = {name: layer for name, layer in self.items() if not (gymnasium_kind(layer) or "").startswith("Record")}
        self._start = {name: _copied_state(layer) for name, layer in kept.items()}

    def rewind(self) -> bool:
        """Go back to the marked state. Return False if a layer could not give its state then."""
        if any(state is None for state in self._start.values()):
            return False
        for name, state in self._start.items():
            restore(self[name], deepcopy(state))
        return True


def _copied_state(layer: Any) -> Any:
    """Return None if the layer cannot give its state, as before its first reset."""
    with suppress(Exception):
        return deepcopy(state_of(layer))


def state_of(layer: Any) -> Any:
    if saves_itself(layer):
        return layer.state_dict()
    paths = _GYMNASIUM[gymnasium_kind(layer) or ""]
    return {path: attrgetter(path)(layer) for path in paths if hasattr(layer, path.partition(".")[0])}


def restore(layer: Any, state: Any) -> None:
    if saves_itself(layer):
        layer.load_state_dict(state)
        return
    for path in _GYMNASIUM[gymnasium_kind(layer) or ""]:  # a file cannot choose which attributes are set
        if path in state:
            owner, _, name = path.rpartition(".")
            setattr(getattr(layer, owner) if owner else layer, name, state[path])
