"""Earlier releases stored less than this one reads. These functions derive the rest."""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any


def upgrade(checkpoint: dict[str, Any]) -> None:
    """Bring a checkpoint, or a policy file, to the current format. This changes it in place."""
    header = checkpoint.get("voltrl", {})
    if header.get("format") == 1:
        for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
            if module.name.startswith("from_1_"):
                importlib.import_module(f"{__package__}.{module.name}").upgrade(checkpoint)
        if "run" in checkpoint:
            checkpoint["run"]["identity"] = None
        header["format"] = 2


def with_episode_seeds(collector: dict[str, Any], seed_of: Callable[[int, int], int]) -> dict[str, Any]:
    """Give each open episode of a saved collector its seed and its length. The first release kept only its number."""
    episodes = [
        {"seed": seed_of(index, saved["number"]), "length": len(saved["actions"]), **saved}
        if "actions" in saved
        else saved
        for index, saved in enumerate(collector["episodes"])
    ]
    return {**collector, "episodes": episodes}


def with_reading(spec: Any, algorithm: type | None) -> Any:
    """Say how each array of a stored spec is read. The first release did not store that: each method had a rule.

    It divided all bytes by 255, as a box without limits still does. A spec that is damaged is returned as it is.
    """
    names = {base.__name__ for base in getattr(algorithm, "__mro__", ()) if base.__module__.startswith("voltrl.")}

    def part(saved: dict[str, Any], is_whole: bool) -> dict[str, Any]:
        if saved["type"] == "Dict":
            return {**saved, "spaces": {key: part(inner, False) for key, inner in saved["spaces"].items()}}
        if saved["type"] != "Box" or "read_as" in saved:
            return saved
        shape = saved["shape"]
        first, second, third = (1, 1, 1, *shape)[-3:]
        if "TDMPC2" in names:
            is_image, is_last = is_whole and len(shape) == 3, third < first
        else:
            is_last = third < min(first, 16)
            is_image = len(shape) in (2, 3) and min(second, first if is_last else third) >= 16
        is_image &= saved["dtype"] == "uint8" and not names & {"SAC", "Reward", "QTransformerBase"}
        return {**saved, "read_as": "image" if is_image else "vector", "channels_last": is_last}

    try:
        return {**spec, "observation": part(spec["observation"], True)}
    except (KeyError, TypeError, AttributeError):
        return spec
