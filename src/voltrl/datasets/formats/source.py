"""Every reader returns a `Source`, and checks its arrays with `Column`."""

import copy
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from voltrl.core.env_config import EnvConfig
from voltrl.core.spec import Spec
from voltrl.datasets.containers.hdf5 import files_behind
from voltrl.datasets.containers.pickles import UNREAD_TENSOR
from voltrl.datasets.texts import STRINGS, TABLE, IndexedText, as_strings, is_text
from voltrl.errors import UserError, require
from voltrl.limits import require_few_parts
from voltrl.system.memory import require_memory
from voltrl.system.tree import Tree, leaves, map_tree

BLOCK_BYTES = 1 << 24

MARKED, JUMP, END_OF_FILE, SEAMLESS = range(4)
"""These causes say how a reader found the end of an episode.

`MARKED`: the file says so. `JUMP`: the next row is not the stored next observation. `END_OF_FILE`: no row follows.
`SEAMLESS`: the file marks the end, but the next episode starts from this episode's stored final observation.
"""

EndFlags = Literal["exact", "two", "one", "none"]
"""What a file says about how episodes end.

`exact`: its format keeps terminations and time limits apart. `two`: it has flags that may do so. `one`: it has one flag
for both. `none`: it has no flag.
"""


class Block(NamedTuple):
    """Consecutive steps, and the E episodes that end among them. An episode may span several blocks.

    Attributes:
        last_steps: `[E]`, the rows of this block at which episodes end.
        terminated, final_observations, tasks, causes: Each has one row for each of those episodes.
        terminals: One flag for each step, if terminations do not end episodes.
    """

    observations: Tree
    actions: np.ndarray
    rewards: np.ndarray
    last_steps: np.ndarray
    terminated: np.ndarray
    final_observations: Tree | None = None
    tasks: np.ndarray | None = None
    causes: np.ndarray | None = None
    terminals: np.ndarray | None = None


@dataclass(frozen=True)
class Source:
    """A dataset whose headers have been read. `blocks()` reads its steps.

    Attributes:
        observations, actions: Arrays with zero rows, which give the shapes and types of one step.
        marks_every_end: If this is False, what is read as one episode may be several that ended at a time limit.
        normalized_actions: Whether the actions span [−1, 1], whatever the environment's bounds are.
        prefers_disk: Whether the steps go to the cache, however few they are.
        env: The environment that the file says it was recorded in.
        linked: Other files that hold some of the steps.
        choices: Text that names everything that `blocks` depends on, besides the file. It is part of the cache key.
        notes: The assumptions that the reader made.
        questions: What the file leaves open, each with the setting that decides it. Training refuses to start while
            there are any.
        validation: The episodes that the dataset itself holds out. They are not among this source's steps.
    """

    format: str
    steps: int
    observations: Tree
    actions: np.ndarray
    blocks: Callable[[], Iterator[Block]]
    marks_every_end: bool = True
    end_flags: EndFlags = "exact"
    normalized_actions: bool = False
    has_tasks: bool = False
    has_terminals: bool = False
    prefers_disk: bool = False
    spec: Spec | None = None
    env: EnvConfig | None = None
    linked: tuple[Path, ...] = ()
    choices: str = ""
    notes: tuple[str, ...] = ()
    questions: tuple[str, ...] = ()
    validation: "Source | None" = None


class Column:
    """An array, or a group of arrays of equal length, that is checked as it is read. Messages name `key` and `file`.

    Text of any type is read as `STRINGS`.
    """

    def __init__(self, arrays: Any, key: str, file: object) -> None:
        self.key, self.file, self._first_row = key, file, 0
        require_few_parts(arrays, f"{file}: {key}")
        self._arrays = self._tree(arrays, key)
        lengths = {name: array.shape[0] for name, array in leaves(self._arrays, key)}
        require(lengths, f"{file}: {key} is an empty group.")
        first, self.rows = next(iter(lengths.items()))
        for name, rows in lengths.items():
            require(rows == self.rows, f"{file}: {name} has {rows} rows and {first} has {self.rows}. They must match.")
        self.empty = map_tree(lambda array: np.empty((0, *array.shape[1:]), _stored_type(array.dtype)), self._arrays)
        self.row_bytes = sum(math.prod(a.shape[1:]) * a.dtype.itemsize for _, a in leaves(self._arrays))

    @property
    def files(self) -> set[Path]:
        return {file for _, array in leaves(self._arrays) for file in files_behind(array)}

    def require_rows(self, rows: int, other: str) -> None:
        name, _ = next(leaves(self._arrays, self.key))
        require(self.rows == rows, f"{self.file}: {name} has {self.rows} rows and {other} has {rows}. They must match.")

    def part(self, start: int, stop: int) -> "Column":
        """Return a column of only these rows. Its messages still count rows as the file does."""
        part = copy.copy(self)
        part._first_row, part.rows = self._first_row + start, stop - start
        return part

    def with_text(self, name: str, text: str) -> "Column":
        """Return this group with one more part, which has the same text in every row."""
        return Column({**self._arrays, name: np.full(self.rows, text, STRINGS)}, self.key, self.file)

    def require_array(self) -> "Column":
        require(not isinstance(self.empty, dict), f"{self.file}: {self.key} must be an array, not a group.")
        require(self.empty.dtype != STRINGS, f"{self.file}: {self.key} must be an array of numbers, not of text.")
        return self

    def require_scalars(self) -> "Column":
        shape = (self.rows, *self.require_array().empty.shape[1:])
        require(
            math.prod(shape[1:]) == 1,
            f"{self.file}: {self.key} has shape {shape}, not one value a step.\n"
            "Give one row a step, with episodes back to back. From Python, a TensorDict may be [episodes, steps].",
        )
        return self

    def read(self, start: int = 0, stop: int | None = None) -> Tree:
        """Return these rows in native byte order, with floats as float32."""
        stop = self.rows if stop is None else min(stop, self.rows)
        if (size := (stop - start) * self.row_bytes) > 8 * BLOCK_BYTES:
            require_memory(3 * size, f"{self.file}: reading {stop - start:,} rows of {self.key}", "It may be damaged.")
        return self._read(self._arrays, self.key, self._first_row + start, self._first_row + stop)

    def scalars(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        return self.require_scalars().read(start, stop).reshape(-1)

    def flags(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return these rows as booleans. They are inverted for a key such as `not_done` or `masks`."""
        values = self.scalars(start, stop)
        if values.dtype.kind == "f" and "discount" not in self.key and (fractions := np.flatnonzero(values % 1)).size:
            row = fractions[0]
            raise UserError(f"{self.file}: {self.key} is {values[row]:g} in row {start + row}. A flag is 0 or 1.")
        return (values != 0) ^ is_inverted(self.key)

    def _tree(self, node: Any, name: str) -> Tree:
        if isinstance(node, Mapping):
            parts = {key: self._tree(child, f"{name}/{key}") for key, child in node.items()}
            return {key: part for key, part in parts.items() if not isinstance(part, dict) or part}
        require(node is not UNREAD_TENSOR, f"{self.file}: {name} is a tensor in a plain pickle. Save with torch.save.")
        array = as_array(node)
        if TABLE in getattr(array, "attrs", ()):
            with self._reporting_bad_text(name):
                array = IndexedText(array, array.file[array.attrs[TABLE]])
        if array.shape and is_text(array):
            require(math.prod(array.shape[1:]) == 1, f"{self.file}: {name} must have one string in each row.")
            return array
        hint = f" Save a dict as one array for each key, such as {name}/goal, and text as np.array(strings, dtype=str)."
        problem = f"{self.file}: {name} must be an array of numbers, with one row per step."
        require(array.dtype.kind in "fiub" and array.shape, problem + hint * (array.dtype.kind == "O"))
        return array

    def _read(self, node: Tree, name: str, start: int, stop: int) -> Tree:
        if isinstance(node, dict):
            return {key: self._read(child, f"{name}/{key}", start, stop) for key, child in node.items()}
        if node.dtype.kind in "OUST":
            with self._reporting_bad_text(name):
                return as_strings(node[start:stop])
        return checked(node[start:stop], lambda index: f"{self.file}: {name} has {{}} in row {start + index[0]}")

    @contextmanager
    def _reporting_bad_text(self, name: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise UserError(f"{self.file}: {name} cannot be read as text ({error}). Save it as UTF-8.") from None


def is_inverted(key: str) -> bool:
    """Return whether a flag of this name is 0 at an end."""
    return re.fullmatch(r"not_.*|non_?term.*|(mask|discount|cont|continue)s?", key.rpartition("/")[2]) is not None


def as_array(node: Any) -> Any:
    """Return an object with a NumPy `dtype`, given a file's array, a tensor or nested lists."""
    if hasattr(node, "detach"):
        tensor = node.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
    if hasattr(node, "dtype") and hasattr(node, "shape"):
        return node
    try:
        return np.asarray(node)
    except ValueError:  # the rows have different lengths
        return np.empty(0, object)


def checked(values: np.ndarray, where: Callable[[tuple[int, ...]], str]) -> np.ndarray:
    """Convert `values` to the stored type, and refuse NaNs and infinities.

    `where(index)` returns the message that locates a bad value, with {} in place of the value.
    """
    with np.errstate(over="ignore"):  # a value too large for float32 becomes inf, and is reported as such
        values = np.asarray(values).astype(_stored_type(values.dtype), copy=False)
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        index = tuple(map(int, np.unravel_index(finite.argmin(), finite.shape)))
        before, _, after = where(index).rpartition("{}")
        what = "a NaN" if np.isnan(values[index]) else "an infinite value"
        raise UserError(f"{before}{what}{after}.\nRepair or remove the episodes that have such values.")
    return values


def _stored_type(dtype: np.dtype) -> np.dtype:
    if dtype.kind in "OUST":
        return STRINGS
    return np.dtype(np.float32) if dtype.kind == "f" else dtype.newbyteorder("=")
