"""This module joins several sources into one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from voltrl.datasets.formats.source import Block, Source
from voltrl.datasets.texts import STRINGS
from voltrl.errors import UserError, require
from voltrl.system.tree import Tree, leaves, map_tree


def join(named: Sequence[tuple[str, Source]]) -> Source:
    """Concatenate the sources, in dtypes that can hold them all. Refuse sources whose shapes differ."""
    (first, model), sources = named[0], [source for _, source in named]
    for name, source in named[1:]:
        require(
            _signature(source) == _signature(model),
            f"{name} cannot be joined to {first}. It has {_show(source)}, and that has {_show(model)}.",
        )

    def blocks() -> Iterator[Block]:
        return (block for source in sources for block in source.blocks())

    held_out = [(name, source.validation) for name, source in named if source.validation]
    return replace(
        model,
        validation=join(held_out) if held_out else None,
        format="+".join(dict.fromkeys(source.format for source in sources)),
        steps=sum(source.steps for source in sources),
        observations=map_tree(_promote_dtypes, *(source.observations for source in sources)),
        actions=_promote_dtypes(*(source.actions for source in sources)),
        blocks=blocks,
        has_terminals=any(source.has_terminals for source in sources),
        prefers_disk=any(source.prefers_disk for source in sources),
        spec=model.spec if all(source.spec == model.spec for source in sources) else None,
        linked=tuple(sorted({file for source in sources for file in source.linked})),
        choices=" ".join(dict.fromkeys(source.choices for source in sources)),
        notes=tuple(dict.fromkeys(note for source in sources for note in source.notes)),
        questions=tuple(dict.fromkeys(question for source in sources for question in source.questions)),
    )


def conform(values: Tree, like: Tree, what: str) -> Tree:
    """Convert `values` to the row shapes and the dtypes of the empty arrays in `like`."""
    if _shapes(values) != _shapes(like):
        raise UserError(f"{what} change shape on the way, from {_listing(like)} to {_listing(values)}.")

    def convert(model: np.ndarray, array: np.ndarray) -> np.ndarray:
        is_lossless = model.dtype.kind == "f" or np.can_cast(array.dtype, model.dtype)
        converted = array.astype(model.dtype, copy=False)
        require(
            is_lossless or np.array_equal(converted, array),
            f"{what} change type on the way, from {model.dtype} to {array.dtype}. Save them in one type.",
        )
        return converted.reshape(len(array), *model.shape[1:])

    return map_tree(convert, like, values)


def without_unit_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _shapes(tree: Tree) -> dict[str, tuple[int, ...]]:
    return {name: without_unit_axes(array.shape[1:]) for name, array in leaves(tree)}


def _signature(source: Source) -> object:
    """Return what joined sources must agree on. Byte and float images do not mix, because their ranges differ."""
    images = {name for name, array in leaves(source.observations) if array.dtype == np.uint8 and array.ndim > 2}
    texts = {name for name, array in leaves(source.observations) if array.dtype == STRINGS}
    return _shapes(source.observations), _shapes(source.actions), images, texts, source.has_tasks


def _promote_dtypes(*arrays: np.ndarray) -> np.ndarray:
    dtype = np.result_type(*{array.dtype for array in arrays})
    return arrays[0].astype(np.float32 if dtype.kind == "f" else dtype)


def _listing(tree: Tree) -> str:
    return ", ".join(f"{name} {list(array.shape[1:])} {array.dtype}".strip() for name, array in leaves(tree))


def _show(source: Source) -> str:
    tasks = ", with task ids" if source.has_tasks else ""
    return f"observations {_listing(source.observations)} and actions {_listing(source.actions)}{tasks}"
