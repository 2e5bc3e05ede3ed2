"""D4RL's HDF5 layout: flat arrays with one row per step, and episodes back to back."""

import io
import json
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from voltrl.core.files import write_file
from voltrl.core.spec import Spec
from voltrl.core.tree import Tree, leaves, map_tree
from voltrl.data.episodes import Episodes
from voltrl.data.formats.hdf5 import open_hdf5
from voltrl.errors import require

FORMAT_VERSION = 1  # of the `voltrl` attribute, which `write` adds to D4RL's layout

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("timeouts", "next_observations")


def read(path: Path, max_episode_steps: int | None = None) -> Episodes:
    """`max_episode_steps` finds the time limits of a file without `timeouts`."""
    with open_hdf5(path) as file:
        missing = [key for key in _REQUIRED if key not in file]
        require(
            not missing,
            f"{path} is not in D4RL's layout: it lacks {', '.join(missing)}, and has {', '.join(list(file)[:12])}.\n"
            f"A dataset needs {', '.join(_REQUIRED)}, with one row per step.",
        )
        arrays = {key: _load(file[key]) for key in (*_REQUIRED, *_OPTIONAL) if key in file}
        header = _header(file, path)
        is_antmaze = "infos/goal" in file and np.any(arrays["terminals"])
        require(
            not is_antmaze and "episode_terminals" not in file,
            f"{path} is in {'antmaze' if is_antmaze else 'd3rlpy'}'s layout, whose terminals do not end episodes.\n"
            "That is not supported. Save the arrays with terminals or timeouts set on each episode's last row only.",
        )
    _check(arrays, path)
    terminals = arrays["terminals"].reshape(-1) != 0
    ends, notes = _episode_ends(arrays, terminals, max_episode_steps)
    last_steps = np.flatnonzero(ends)
    following = arrays.get("next_observations")
    return Episodes(
        observations=arrays["observations"],
        actions=arrays["actions"],
        rewards=arrays["rewards"].reshape(-1).astype(np.float32),
        lengths=np.diff(last_steps, prepend=-1),
        terminated=terminals[last_steps],
        final_observations=None if following is None else map_tree(lambda array: array[last_steps], following),
        spec=Spec.from_dict(header["spec"]) if "spec" in header else None,
        notes=tuple(notes),
    )


def read_header(path: Path) -> dict[str, Any]:
    """What `write` recorded about the file's origin. Empty for files from elsewhere."""
    with open_hdf5(path) as file:
        return _header(file, path)


def write(path: Path, episodes: Episodes, origin: dict[str, Any]) -> None:
    """Write episodes that have final observations and a spec. The file appears whole or not at all."""
    assert episodes.spec is not None

    def following(observations: np.ndarray, final: np.ndarray) -> np.ndarray:
        shifted = np.roll(observations, -1, 0)
        shifted[episodes.last_steps] = final
        return shifted

    terminals, timeouts = episodes.flags()
    arrays = {
        "observations": episodes.observations,
        "next_observations": map_tree(following, episodes.observations, episodes.final_observations),
        "actions": episodes.actions,
        "rewards": episodes.rewards,
        "terminals": terminals,
        "timeouts": timeouts,
    }
    buffer = io.BytesIO()  # the HDF5 library does not recover from a full disk
    with h5py.File(buffer, "w") as file:
        file.attrs["voltrl"] = json.dumps({"format": FORMAT_VERSION, "spec": episodes.spec.to_dict(), **origin})
        for name, array in leaves(arrays):
            file[name] = array
    write_file(path, buffer.getbuffer())


def _header(file: h5py.File, path: Path) -> dict[str, Any]:
    header = json.loads(file.attrs.get("voltrl", "{}"))
    require(header.get("format", 0) <= FORMAT_VERSION, f"{path} comes from a newer release. Upgrade voltrl to read it.")
    return header


def _load(node: Any) -> Tree:
    if isinstance(node, h5py.Group):
        return {key: _load(child) for key, child in node.items()}
    array = np.asarray(node[()])
    with np.errstate(over="ignore"):  # a value too large for float32 becomes inf, and is reported as such
        return array.astype(np.float32 if array.dtype.kind == "f" else array.dtype.newbyteorder("="), copy=False)


def _check(arrays: dict[str, Tree], path: Path) -> None:
    for name, array in leaves(arrays):
        require(array.dtype.kind in "fiub" and array.ndim > 0, f"{path}: {name} must be an array of numbers.")
    for name in ("actions", "rewards", "terminals", "timeouts"):
        require(not isinstance(arrays.get(name), dict), f"{path}: {name} must be an array, not a group.")
    steps = len(arrays["actions"])
    require(steps > 0, f"{path} holds no steps. Give a dataset with at least one episode.")
    for name, array in leaves(arrays):
        require(len(array) == steps, f"{path}: {name} has {len(array)} rows and actions has {steps}. They must match.")
        finite = np.isfinite(array).reshape(steps, -1).all(1)
        row = int(finite.argmin())
        require(
            finite[row],
            f"{path}: {name} has {'a NaN' if np.isnan(array[row]).any() else 'an infinite value'} in row {row} "
            f"(not finite: {steps - finite.sum()} of {steps} rows).\nRepair or remove the episodes with those rows.",
        )
        is_scalar = name in ("rewards", "terminals", "timeouts")
        require(not is_scalar or array.size == steps, f"{path}: {name} has shape {array.shape}, not one value a step.")
    if "next_observations" in arrays:
        now, then = (map_tree(np.shape, arrays[key]) for key in ("observations", "next_observations"))
        require(now == then, f"{path}: observations has shape {now} and next_observations {then}. They must match.")


def _episode_ends(arrays: dict[str, Tree], terminals: np.ndarray, limit: int | None) -> tuple[np.ndarray, list[str]]:
    """Which rows end an episode, and what was assumed to find them."""
    ends, notes = terminals.copy(), []
    if "timeouts" in arrays:
        ends |= arrays["timeouts"].reshape(-1) != 0
    ends[-1] = True
    if "next_observations" in arrays:  # joined files can change episode without a flag
        jumps = np.zeros_like(ends)
        for _, jumped in leaves(map_tree(_jumps, arrays["observations"], arrays["next_observations"])):
            jumps[:-1] |= jumped
        if count := (jumps & ~ends).sum():
            notes.append(f"{count} unflagged rows are not followed by their next observation. Episodes are cut there.")
        ends |= jumps
    if "timeouts" not in arrays:
        if limit is None:
            notes.append("The file has no timeouts and no time limit is known, so none is applied.")
        else:
            notes.append(f"The file has no timeouts, so episodes are cut at the time limit of {limit} steps.")
            last_steps = np.flatnonzero(ends)
            for previous, last in zip([-1, *last_steps], last_steps, strict=False):
                ends[previous + limit : last : limit] = True
    return ends, notes


def _jumps(observations: np.ndarray, following: np.ndarray) -> np.ndarray:
    close = np.isclose(following[:-1], observations[1:], rtol=1e-5, atol=1e-6)
    return ~close.all(tuple(range(1, close.ndim)))
