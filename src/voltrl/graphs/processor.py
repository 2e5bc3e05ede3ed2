"""What is compiled depends on the processor. That is judged by its identity, since a timing would vary the bits."""

import platform
from functools import cache
from pathlib import Path

_FACTS = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features")


@cache
def identity() -> dict[str, str]:
    """A cluster's machines may share one cache, and a library has instructions that only some of them know."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().partition("\n\n")[0].splitlines() if path.exists() else []
    facts = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return {"machine": platform.machine()} | {name: facts[name] for name in _FACTS if name in facts}


def prefers_onednn() -> bool:
    """torch multiplies with MKL, which uses no AVX-512 on AMD's processors. oneDNN does."""
    facts = identity()
    return facts.get("vendor_id") == "AuthenticAMD" and "avx512f" in facts.get("flags", "").split()
