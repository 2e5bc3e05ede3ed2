"""The ranges of settings, and the deepest nesting that voltrl takes. `docs/limits.md` lists the limits.

An argument states its range in its annotation: `discount: Fraction`, or `steps: Annotated[PositiveInt, Limit(1000)]`.
Each limit is far above real use. It turns a slip, or a hostile file, into a quick refusal that names the cause.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

import yaml

from voltrl.errors import UserError, require

MAX_NESTING = 32
MAX_STORED_NESTING = 100  # voltrl's own files wrap what the user gave in further levels
MAX_PARTS = 10_000  # arrays in one observation
MAX_INFO_NAMES = 200  # numbers that are logged from an environment's info
MAX_JOBS = 10_000  # in one sweep

_CONTAINERS = (dict, list, tuple, set, frozenset, yaml.CollectionNode)


class Bound:
    """A condition on a number, as part of an `Annotated` type. `system/arguments.py` applies it."""

    def check(self, key: str, value: float) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Above(Bound):
    low: float

    def check(self, key: str, value: float) -> None:
        require(value > self.low, f"{key} must be greater than {self.low:g}, not {value}.")


@dataclass(frozen=True)
class AtLeast(Bound):
    low: float

    def check(self, key: str, value: float) -> None:
        rule = f"be at least {self.low:g}, not" if self.low else "not be negative, and is"
        require(value >= self.low, f"{key} must {rule} {value}.")


@dataclass(frozen=True)
class Between(Bound):
    low: float
    high: float

    def check(self, key: str, value: float) -> None:
        require(self.low <= value <= self.high, f"{key} must be between {self.low:g} and {self.high:g}, not {value}.")


@dataclass(frozen=True)
class Limit(Bound):
    """A size above this is taken for a slip."""

    high: int

    def check(self, key: str, value: float) -> None:
        require(value <= self.high, f"{key}={value} is above the limit of {self.high:,}. Lower it.")


Fraction = Annotated[float, Between(0, 1)]
Positive = Annotated[float, Above(0)]
NonNegative = Annotated[float, AtLeast(0)]
PositiveInt = Annotated[int, Above(0)]
NonNegativeInt = Annotated[int, AtLeast(0)]

Width = Annotated[PositiveInt, Limit(65_536)]
Layers = Annotated[PositiveInt, Limit(1000)]
Horizon = Annotated[PositiveInt, Limit(1000)]
ImageSize = Annotated[PositiveInt, Limit(4096)]
BatchSize = Annotated[PositiveInt, Limit(10**7)]
UpdatesPerStep = Annotated[float, Between(1e-5, 1e6)]
NumEnvs = Annotated[PositiveInt, Limit(65_536)]
EvaluationEpisodes = Annotated[PositiveInt, Limit(10**6)]
DatasetSteps = Annotated[PositiveInt, Limit(10**10)]


def too_deep(name: object, limit: int = MAX_NESTING) -> UserError:
    return UserError(f"{name} is nested more than {limit} levels deep, which is the limit. Make it flatter.")


def require_shallow(content: Any, name: object, limit: int = MAX_NESTING) -> None:
    """Refuse content that is nested too deeply, or that would be vast with its shared parts written out.

    Pickles and YAML can refer to one part many times, so a few kilobytes can stand for 2⁴⁰ values.
    """
    measured: dict[int, tuple[int, int]] = {}  # of each container: its levels, and its values when written out
    arrays: set[int] = set()  # each counts as one value for every 4 kB
    stored = 0

    def measure(node: Any, depth: int) -> tuple[int, int]:
        nonlocal stored
        if id(node) not in measured and depth < limit:
            children = _children(node)
            inner = [measure(child, depth + 1) for child in children if isinstance(child, _CONTAINERS)]
            levels = 1 + max((levels for levels, _ in inner), default=0)
            large = {id(child): child.nbytes // 4096 for child in children if hasattr(child, "nbytes")}
            in_arrays = sum(large.get(id(child), 0) for child in children) if large else 0
            measured[id(node)] = levels, len(children) + in_arrays + sum(values for _, values in inner)
            stored += len(children) + sum(size for key, size in large.items() if key not in arrays)
            arrays.update(large)
        if id(node) not in measured or depth + measured[id(node)][0] > limit:
            raise too_deep(name, limit)
        return measured[id(node)]

    values = measure(content, 0)[1] if isinstance(content, _CONTAINERS) else 0
    require(
        values <= 100_000 + 100 * stored,
        f"{name} has nested parts that refer to each other, and stands for {values // max(stored, 1):,} times its own "
        "size. The limit is 100 times.",
    )


def require_few_parts(group: Any, name: object) -> None:
    """Refuse a group of arrays that is too deep or too large. HDF5's groups can even contain themselves."""
    waiting, count = [(group, 0)], 0
    while waiting:
        node, depth = waiting.pop()
        if isinstance(node, Mapping):
            if depth == MAX_NESTING:
                raise too_deep(name)
            count += len(node)
            require(count <= MAX_PARTS, f"{name} has more than {MAX_PARTS:,} nested parts, which is the limit.")
            waiting += [(child, depth + 1) for child in node.values()]


@contextmanager
def refusing_depth(name: object, limit: int = MAX_NESTING) -> Iterator[None]:
    """For a parser that runs out of stack before its result can be measured."""
    try:
        yield
    except RecursionError:
        raise too_deep(name, limit) from None


def parse_json(text: str | bytes, name: object, limit: int = MAX_NESTING) -> Any:
    return _parse(json.loads, text, name, limit)


def parse_yaml(text: str | bytes, name: object, limit: int = MAX_NESTING) -> Any:
    yaml_nodes(text, name, limit)
    return yaml.safe_load(text)


def yaml_nodes(text: str | bytes, name: object, limit: int = MAX_NESTING) -> yaml.Node | None:
    """The document before its values are built, which is when merges of anchors would multiply."""
    return _parse(lambda source: yaml.compose(source, yaml.SafeLoader), text, name, limit)


def _parse(parser: Callable[[Any], Any], text: str | bytes, name: object, limit: int) -> Any:
    with refusing_depth(name, limit):
        content = parser(text)
    require_shallow(content, name, limit)
    return content


def _children(node: Any) -> list[Any]:
    children: Iterable[Any] = node.values() if isinstance(node, dict) else node
    if isinstance(node, yaml.CollectionNode):
        children = [value for _, value in node.value] if isinstance(node, yaml.MappingNode) else node.value
    return list(children)
