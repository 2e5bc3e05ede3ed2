"""Format 1 kept the numbers that a graph had seen change, and the digests of tapes that are no longer made."""

from typing import Any


def upgrade(checkpoint: dict[str, Any]) -> None:
    """The run keeps its decision whether to compile, and records its graphs afresh."""
    if (compilation := checkpoint["voltrl"].get("compilation")) is not None:
        fresh = {name: {"graphs": [], "debt": 0, "was_in_vain": False} for name in ("update", "policy")}
        compilation.update(fresh, backend="inductor")
