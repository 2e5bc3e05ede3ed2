"""This file sorts runs by the version of the code that made them."""

from voltrl.identity import UNRECORDED, Identity
from voltrl.report.runs import Run


def code_versions(runs: list[Run]) -> dict[str, str]:
    """Name each run's version. Runs share one if no file differs between them, although each task may add its own."""
    versions: dict[str, Identity] = {}
    names = {}
    for run in runs:
        if (own := run.identity) is None:
            names[run.name] = UNRECORDED
            continue
        alike = (name for name, other in versions.items() if own.earlier == other.earlier and not _edited(own, other))
        names[run.name] = name = next(alike, "+".join([*own.earlier, own.version]))
        versions[name] = Identity([], versions.get(name, own).parts | own.parts, earlier=own.earlier)
    return names


def difference_of(runs: list[Run]) -> str:
    """Return the rest of a sentence about runs of several versions."""
    known = list({run.identity.version: run.identity for run in runs if run.identity}.values())
    if files := sorted({name for first in known for second in known for name in _edited(first, second)}):
        return f"differ in {', '.join(files[:5])}{' and more' if len(files) > 5 else ''}"
    return "include some whose code changed while they ran, or was not recorded"


def _edited(first: Identity, second: Identity) -> list[str]:
    """A callback's settings are left out, because a label shows those."""
    shared = [name for name in first.parts.keys() & second.parts.keys() if not name.startswith("callbacks.")]
    return [name for name in shared if first.parts[name] != second.parts[name]]
