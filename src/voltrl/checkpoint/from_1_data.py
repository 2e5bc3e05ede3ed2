"""Format 1's runs passed over arrays such as `masks` and `step_type`. They go on reading their files as they did."""

import re
from typing import Any

_HAS_NO_OTHER_ARRAYS = re.compile(r"[\w-]+-local|mt[38]0|[\w/-]+-v\d+")


def upgrade(checkpoint: dict[str, Any]) -> None:
    data = ((checkpoint.get("run") or {}).get("config") or {}).get("data")
    if not isinstance(data, dict) or not data.get("dataset") or not isinstance(data.get("columns"), dict):
        return
    names = data["dataset"] if isinstance(data["dataset"], list) else [data["dataset"]]
    if not all(_HAS_NO_OTHER_ARRAYS.fullmatch(str(name)) for name in names):
        data["columns"] = {**data["columns"], "ignore": "*"}
