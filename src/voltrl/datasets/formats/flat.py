"""This reader takes arrays with one row per step, and episodes back to back. Most formats are a variant of this."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from voltrl.datasets.formats import marks, source
from voltrl.datasets.formats.columns import Choice
from voltrl.datasets.formats.joining import without_unit_axes
from voltrl.datasets.formats.source import END_OF_FILE, JUMP, MARKED, SEAMLESS, Block, Column, Source, is_inverted
from voltrl.errors import UserError, require
from voltrl.system.tree import Tree, leaves, map_tree

_BOUNDARIES = ("timeouts", "dones", "starts", "episode_ids", "tasks")


def read(
    arrays: Mapping[str, Any], file: object, choice: Choice, *, format: str = "arrays", terminals_continue: bool = False
) -> Source:
    """With `terminals_continue`, a terminal stops bootstrapping but does not end the episode."""
    marks.read_masks(arrays, file, choice)
    columns = choice.open(arrays, file)
    _check(columns, file)
    marks.require_whole_steps(arrays, file, choice, columns["actions"])
    has, notes = columns.keys(), list(choice.notes)
    is_mask = "terminals" in has and is_inverted(key := columns["terminals"].key) and not key.startswith("not_")
    if is_mask:
        terminals_continue |= bool(has & set(_BOUNDARIES))
        notes.append(f"Bootstrapping stops where {key} is 0.")
    if unread := marks.unread_marks(arrays, choice):
        marks.require_repeated(unread, file, *_flags(columns, 0, columns["actions"].rows, terminals_continue))
    flags = len(has & {"terminals", "timeouts", "dones"})
    end_flags: Literal["two", "one", "none"] = "two" if flags > 1 or "timeouts" in has else "one" if flags else "none"
    if {"terminals", "dones"} <= has and "timeouts" not in has and (is_mask or format == "arrays"):
        notes.append(f"{columns['dones'].key} ends episodes, and {columns['terminals'].key} marks true terminations.")
    return Source(
        format,
        columns["actions"].rows,
        columns["observations"].empty,
        columns["actions"].empty,
        lambda: _blocks(columns, terminals_continue),
        marks_every_end=flags > 1 or bool(has & {"timeouts", "starts", "episode_ids"}),
        end_flags=end_flags,
        has_tasks="tasks" in has,
        has_terminals=terminals_continue,
        linked=tuple({file for column in columns.values() for file in column.files}),
        choices=f"{choice.keys} {terminals_continue}",
        notes=tuple(notes),
        questions=tuple(choice.questions),
    )


def _check(columns: dict[str, Column], file: object) -> None:
    actions = columns["actions"].require_array()
    require(actions.rows > 0, f"{file} holds no steps. Give a dataset with at least one episode.")
    for role, column in columns.items():
        column.require_rows(actions.rows, actions.key)
        if role in ("rewards", "terminals", *_BOUNDARIES):
            column.require_scalars()
    if "next_observations" in columns:
        now, then = columns["observations"], columns["next_observations"]
        shapes = [
            map_tree(lambda array: list(without_unit_axes(array.shape[1:])), column.empty) for column in (now, then)
        ]
        require(
            shapes[0] == shapes[1],
            f"{file}: a row of {now.key} has shape {shapes[0]}, and one of {then.key} {shapes[1]}. They must match.",
        )


def _blocks(columns: dict[str, Column], terminals_continue: bool) -> Iterator[Block]:
    steps = columns["actions"].rows
    size = max(1, source.BLOCK_BYTES // sum(column.row_bytes for column in columns.values()))
    for start in range(0, steps, size):
        stop = min(start + size, steps)
        count = stop - start
        observations = columns["observations"].read(start, stop + 1)  # the extra row shows a jump at the block's end
        terminals, marked = _flags(columns, start, stop, terminals_continue)
        ends, seamless, following = marked.copy(), np.zeros_like(marked), None
        if "next_observations" in columns:  # in concatenated files, a new episode can start without a flag
            following = columns["next_observations"].read(start, stop)
            jumps = np.any([jumps for _, jumps in leaves(map_tree(_jumps, observations, following))], 0)
            ends[: len(jumps)] |= jumps
            seamless[: len(jumps)] = ~jumps
        ends[-1] |= stop == steps
        last = np.flatnonzero(ends)
        causes = np.select(
            [seamless[last], marked[last], start + last == steps - 1], [SEAMLESS, MARKED, END_OF_FILE], JUMP
        )
        yield Block(
            _rows(observations, slice(count)),
            columns["actions"].read(start, stop),
            columns["rewards"].scalars(start, stop) if "rewards" in columns else np.zeros(count),
            last_steps=last,
            terminated=terminals[last],
            final_observations=None if following is None else _rows(following, last),
            tasks=columns["tasks"].scalars(start, stop)[last] if "tasks" in columns else None,
            causes=causes,
            terminals=terminals if terminals_continue else None,
        )


def _flags(columns: dict[str, Column], start: int, stop: int, terminals_continue: bool) -> tuple[np.ndarray, ...]:
    """Return two masks: the rows that are terminations, and the rows that the file marks as an episode's last."""
    nothing = np.zeros(stop - start, bool)
    flags = {role: columns[role].flags(start, stop) for role in ("terminals", "timeouts", "dones") if role in columns}
    timeouts, dones = flags.get("timeouts", nothing), flags.get("dones", nothing)
    terminals = flags.get("terminals", dones & ~timeouts)
    if "dones" in flags and not terminals_continue and (clashes := np.flatnonzero(terminals & ~dones)).size:
        done, terminal = columns["dones"], columns["terminals"]
        raise UserError(
            f"{done.file}: {terminal.key} is set in row {start + clashes[0]}, and {done.key} is not.\n"
            "If the recording goes on after a termination, set data.terminals=continue. If one of them is wrong, leave "
            "it out with +data.columns.terminals=null or +data.columns.dones=null."
        )
    marked = timeouts | dones if "terminals" in flags else timeouts.copy()
    if not terminals_continue:
        marked |= terminals
    if "starts" in columns:
        starts = columns["starts"].flags(start, stop + 1)[1:]
        marked[: len(starts)] |= starts
    for role in columns.keys() & {"episode_ids", "tasks"}:
        ids = columns[role].scalars(start, stop + 1)
        marked[: len(ids) - 1] |= ids[1:] != ids[:-1]
    return terminals, marked


def _jumps(observations: np.ndarray, following: np.ndarray) -> np.ndarray:
    """For each row that has a next row, return whether that row differs from the stored next observation."""
    actual, within_row = observations[1:], tuple(range(1, observations.ndim))
    stated = following[: len(actual)].reshape(actual.shape)
    jumps = (actual != stated).any(within_row)
    if observations.dtype.kind != "T":
        jumps[jumps] = ~np.isclose(stated[jumps], actual[jumps], rtol=1e-5, atol=1e-6).all(within_row)
    return jumps


def _rows(tree: Tree, index: slice | np.ndarray) -> Tree:
    return map_tree(lambda array: array[index], tree)
