"""These functions settle how each part of an observation is read, and describe that to the user."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from voltrl.core.spaces import Box, Space
from voltrl.core.spec import MASK, Spec
from voltrl.errors import did_you_mean, require
from voltrl.system.tree import map_tree

_OVERRIDES: dict[str, dict[str, Any]] = {
    "vector": {"read_as": "vector"},
    "category": {"read_as": "category"},
    "image": {"read_as": "image"},
    "image_chw": {"read_as": "image", "channels_last": False},
    "image_hwc": {"read_as": "image", "channels_last": True},
}
_MOST_CLASSES = 4096


def settled(spec: Spec) -> Spec:
    """Write each guess into the spec. A checkpoint stores this, so a later change to the guesses cannot affect it."""
    return _with_parts(
        spec,
        lambda _, space: (
            replace(space, read_as=space.kind, channels_last=space.has_channels_last)  # type: ignore[arg-type]
            if isinstance(space, Box)
            else space
        ),
    )


def read_as(spec: Spec, kinds: str | Mapping[str, str] | None) -> Spec:
    """Apply `model.read_as`, which is a kind for a bare array, or else has the kinds of some parts by their paths."""
    if not kinds:
        return spec
    names = list(spec.parts)
    require(
        isinstance(kinds, str) == (names == [""]),
        f"This task has {spec}. Write model.read_as as in "
        + ("model.read_as=image." if names == [""] else f"model.read_as={{{names[0]}:vector}}."),
    )
    kinds = {"": kinds} if isinstance(kinds, str) else {str(name): kind for name, kind in kinds.items()}
    for name in kinds:
        require(name in names, f"model.read_as names {name}, and this task has {spec}.{did_you_mean(name, names)}")
    return _with_parts(spec, lambda name, space: _as(kinds[name], name, space) if name in kinds else space)


def flattened(spec: Spec) -> Spec:
    """Return the spec with its images read as vectors."""
    return _with_parts(spec, lambda _, space: replace(space, read_as="vector") if space.image_shape else space)


def actor_and_critic(spec: Spec, actor_keys: Sequence[str] | None, critic_keys: Sequence[str] | None) -> list[Spec]:
    """Return the spec that each network reads. By default, the actor reads all but the privileged parts."""
    if actor_keys is None:
        actor_keys = [name for name in spec.parts if name not in spec.privileged]
    critic_keys = list(spec.parts) if critic_keys is None else critic_keys
    return [_chosen(spec, actor_keys, "model.actor_keys"), _chosen(spec, critic_keys, "model.critic_keys")]


def reads_alike(first: Spec, second: Spec) -> bool:
    if first != second or first.privileged != second.privileged:
        return False
    return all(describe(space) == describe(second.parts[name]) for name, space in first.parts.items())


def describe(space: Space) -> str:
    """Say what a part is, and how its values are read."""
    if not isinstance(space, Box):
        return {"category": f"a category, {space}, one-hot", "text": "text", "mask": f"an action mask {space}"}[
            space.kind
        ]
    if space.kind == "category":
        return f"categories {space}, each one of {space.feature_size // space.size}, one-hot"
    scale = ""
    if (limits := space.scaled_from) is not None:
        scale = f", scaled from [{min(limits[0]):g}, {max(limits[1]):g}] to [0, 1]"
    if (shape := space.image_shape) is None:
        return f"a vector {space}{', flattened' if len(space.shape) > 1 else ''}{scale}"
    order = "" if len(space.shape) == 2 else ", channels last" if space.has_channels_last else ", channels first"
    frames = f", {shape[0]} channels in all" if len(space.shape) > 3 else ""
    return f"an image {space}{order}{frames}{scale}"


def _chosen(spec: Spec, keys: Sequence[str], setting: str) -> Spec:
    """A key names a part, or a group of parts. An action mask is always kept, because the actions depend on it."""
    names = list(spec.parts)
    paths = {MASK} if spec.has_mask else set()
    for key in keys:
        found = [name for name in names if f"{name}/".startswith(f"{key}/")]
        require(bool(found), f"{setting} names {key}, and this task has {spec}.{did_you_mean(key, names)}")
        paths.update(found)
    require(len(paths) > spec.has_mask, f"{setting} must name a part of the observation. This task has {spec}.")
    return spec.with_parts(paths)


def _as(kind: str, name: str, space: Space) -> Space:
    subject = f"model.read_as makes {f'the part {name}' if name else 'the observation'} {kind}, but"
    require(kind in _OVERRIDES, f"model.read_as takes {', '.join(_OVERRIDES)}, and not {kind}.")
    if not isinstance(space, Box):
        require(space.kind == kind, f"{subject} it is {describe(space)}. Only a Box can be read in another way.")
        return space
    axes = {"image": 2, "image_chw": 2, "image_hwc": 3}.get(kind, 0)
    require(len(space.shape) >= axes, f"{subject} its shape {space} has too few axes.")
    if kind == "category":
        low, high = (min(space.limits[0]), max(space.limits[1])) if space.limits else (0.5, 0.5)
        require(
            low % 1 == high % 1 == 0 and high - low < _MOST_CLASSES,
            f"{subject} its space must then declare whole bounds that are less than {_MOST_CLASSES:,} apart.",
        )
    return replace(space, **_OVERRIDES[kind])


def _with_parts(spec: Spec, change: Callable[[str, Any], Space]) -> Spec:
    names = iter(spec.parts)
    return replace(spec, observation=map_tree(lambda space: change(next(names), space), spec.observation))
