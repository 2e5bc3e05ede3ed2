"""Observations are arrays, or nested dicts of arrays. These helpers treat both alike."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Tree: TypeAlias = Any


def map_tree(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to each leaf of `tree`, together with the same leaf of the others."""
    if not isinstance(tree, dict):
        return function(tree, *others) if others else function(tree)
    if not others:  # unpacking nothing takes longer than most functions that are mapped
        return {key: map_tree(function, branch) for key, branch in tree.items()}
    return {key: map_tree(function, branch, *[other[key] for other in others]) for key, branch in tree.items()}


def leaves(tree: Tree, name: str = "", separator: str = "/") -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its path, which starts at `name`."""
    if isinstance(tree, dict):
        for key, branch in tree.items():
            yield from leaves(branch, f"{name}{separator}{key}" if name else str(key), separator)
    else:
        yield name, tree


def texts_in(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield each text among the values of nested dicts and lists, with the nearest key above it."""
    if isinstance(node, str):
        yield key, node
    elif isinstance(node, dict):
        for name, part in node.items():
            yield from texts_in(part, str(name))
    elif isinstance(node, list | tuple):
        for item in node:
            yield from texts_in(item, key)
