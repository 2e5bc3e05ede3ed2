"""Format 1 chose `best.ckpt` by `eval/return_mean` in every task, and ignored a wrapper's misplaced arguments."""

from typing import Any


def upgrade(checkpoint: dict[str, Any]) -> None:
    run = checkpoint.get("run") or {}
    config = run.get("config") or {}
    saver = _part(_part(config, "callbacks"), "checkpoints")
    if saver.get("monitor") == "eval/return_mean":
        saver["monitor"] = None
    for env in (_part(run, "env"), _part(config, "env")):
        for wrapper in env["wrappers"] if isinstance(env.get("wrappers"), list) else ():
            for key in wrapper.keys() - {"entry_point", "kwargs", "name"} if isinstance(wrapper, dict) else ():
                del wrapper[key]


def _part(node: dict[str, Any], key: str) -> dict[str, Any]:
    """A script's config may hold anything."""
    return node[key] if isinstance(node.get(key), dict) else {}
