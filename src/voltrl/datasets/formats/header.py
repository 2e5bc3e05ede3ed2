"""`voltrl collect` stores a header beside the steps. It holds the spaces, the environment and the policy's origin."""

import json
from typing import Any

from voltrl.checkpoint.migrations import upgrade_env
from voltrl.core.env_config import EnvConfig
from voltrl.core.spec import Spec
from voltrl.errors import UserError, require
from voltrl.limits import MAX_STORED_NESTING, parse_json
from voltrl.system.variables import concealed, from_file

FORMAT_VERSION = 1


def dump(spec: Spec, origin: dict[str, Any]) -> str:
    return json.dumps(concealed({"format": FORMAT_VERSION, "spec": spec.to_dict(), **origin}))


def load(text: str, file: object) -> tuple[Spec | None, EnvConfig | None]:
    try:
        header = from_file(parse_json(text, file, MAX_STORED_NESTING), file)
        is_known = header.get("format", 0) <= FORMAT_VERSION
        require(is_known, f"{file} comes from a newer release. Upgrade voltrl to read it.")
        spec = Spec.from_dict(header["spec"], file) if "spec" in header else None
        upgrade_env(header.get("env"))
        return spec, EnvConfig(**header["env"]) if header.get("env") else None
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UserError(f"{file} has a damaged voltrl header ({error!r}). Collect it again.") from None
