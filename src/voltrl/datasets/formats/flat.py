"""This reader takes arrays with one row per step, and episodes back to back. Most formats are a variant of this."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from voltrl.datasets.formats import flags, source
from voltrl.datasets.formats.columns import Choice
from voltrl.datasets.formats.joining import without_unit_axes
from voltrl.datasets.formats.source import END_OF_FILE, JUMP, MARKED, SEAMLESS, Block, Column, Source, is_inverted
from voltrl.errors import require
from voltrl.system.tree import Tree, leaves, map_tree

_BOUNDARIES = ("timeouts", "dones", "starts", "episode_ids", "tasks")


def read(
    arrays: Mapping[str, Any], file: object, choice: Choice, *, format: str = "arrays", terminals_continue: bool = False
) -> Source:
    """With `terminals_continue`, a terminal stops bootstrapping but does not end the episode."""
    flags.read_masks(arrays, file, choice)
    columns = choice.open(arrays, file)
    _check(columns, file)
    flags.require_whole_steps(arrays, file, choice, columns["actions"])
    has, notes, steps = columns.keys(), list(choice.notes), columns["actions"].rows
    is_mask = "terminals" in has and is_inverted(key := columns["terminals"].key) and not key.startswith("not_")
    if is_mask:
        terminals_continue |= bool(has & set(_BOUNDARIES))
        notes.append(f"Bootstrapping stops where {key} is 0.")

    def marked() -> tuple[np.ndarray, np.ndarray]:
        ends = flags.last_rows(columns, 0, steps, terminals_continue=terminals_continue)
        return flags.terminations(columns, 0, steps), ends

    flags.require_no_other_marks(arrays, file, choice, marked)
    if {"terminals", "dones"} <= has and "timeouts" not in has and (is_mask or format == "arrays"):
        notes.append(f"{columns['dones'].key} ends episodes, and {columns['terminals'].key} marks true terminations.")
    return Source(
        format,
        steps,
        columns["observations"].empty,
        columns["actions"].empty,
        lambda: _blocks(columns, terminals_continue),
        marks_every_end=flags.end_flags(has) == "two" or bool(has & {"starts", "episode_ids"}),
        end_flags=flags.end_flags(has),
        has_tasks="tasks" in has,
        has_terminals=terminals_continue,
        linked=tuple({file for column in columns.values() for file in column.files}),
        choices=f"{choice.keys} {terminals_continue}",
        notes=tuple(notes),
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
        terminals = flags.terminations(columns, start, stop)
        marked = flags.last_rows(columns, start, stop, terminals_continue=terminals_continue)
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
