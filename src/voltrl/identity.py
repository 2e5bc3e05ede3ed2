"""A run's identity says which code and settings made it, so that the results of different ones are never mixed."""

import glob
import itertools
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from voltrl.errors import UserError
from voltrl.limits import MAX_STORED_NESTING, parse_json
from voltrl.system.arguments import convert
from voltrl.system.files import write_file
from voltrl.system.source import digest, digests_of, source_of
from voltrl.system.variables import concealed, digest_of

FILE = "identity.json"
FORMAT_VERSION = 1
UNRECORDED = "unrecorded"

BUDGET = ("env_steps", "trainer.max_steps", "data.env_steps")
BOOKKEEPING = (
    *("run_dir", "run_id", "ckpt_path", "inherit", "inherited", "stored", "objective"),
    *("trust", "accept_changes"),
)

_FOLLOW_THE_COMMAND = ("trainer.", "logger", "video", "callbacks", "data.storage", "env.workers", "baseline_seconds")
_CHANGE_THE_RUN = ("trainer.gradient_clip_", "trainer.accumulate_grad_batches", "trainer.overfit_batches")
_CHANGE_IF_TYPED = (
    *BUDGET,
    *("callbacks.checkpoints.monitor", "callbacks.checkpoints.mode", "callbacks.checkpoints.keep"),
    *("env.autoreset_mode", "env.final_obs", "data.strict"),
    *("trainer.precision", "matmul_precision", "compile", "trainer.log_every_n_steps", "data.eval_"),
    *("callbacks.evaluation.episodes", "callbacks.evaluation.num_envs", "callbacks.evaluation.max_length"),
)


def decides_the_result(key: str) -> bool:
    """Whether runs that differ in this dotted key are different runs. Callbacks that act are counted apart."""
    return key in (*BUDGET, "trainer.precision", "matmul_precision", "inherit") or not is_incidental(key)


def is_incidental(key: str) -> bool:
    """Whether a run may continue with another value of this setting."""
    may_change = key.partition(".")[0] in BOOKKEEPING or key.startswith((*_FOLLOW_THE_COMMAND, *_CHANGE_IF_TYPED))
    return may_change and not key.startswith(_CHANGE_THE_RUN)


def follows_the_command(key: str) -> bool:
    """Whether this setting only says where the run trains and how it is watched. Its stored value is never used."""
    return is_incidental(key) and not key.startswith(_CHANGE_IF_TYPED)


@dataclass(frozen=True)
class Identity:
    """
    Attributes:
        modules: The modules that the settings name.
        parts: A digest of each source file that those import, of each `$VARIABLE` whose value is not stored, and of
            the settings of each `callbacks.NAME` that may change what is learned.
        settings: The command's settings that decide what is learned, by dotted key.
        earlier: The `version` of each identity that the run had before a change was accepted.
    """

    modules: list[str]
    parts: dict[str, str]
    settings: dict[str, Any] = field(default_factory=dict)
    earlier: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, modules: list[str], variables: Iterable[str], others: dict[str, Any]) -> Self:
        """`others` has the values of the parts that are neither files nor variables."""
        parts = digests_of(source_of(modules)) | {f"${name}": digest_of(name) for name in variables}
        return cls(modules, parts | {name: digest(value) for name, value in others.items()})

    @classmethod
    def from_dict(cls, saved: Any, file: object) -> "Identity | None":
        return convert(f"{file}: identity", saved, Identity | None)

    @classmethod
    def read(cls, folder: Path) -> "Identity | None":
        """Return None if the folder has no usable record."""
        with suppress(OSError, ValueError, UserError):
            return cls.from_dict(parse_json((folder / FILE).read_bytes(), FILE, MAX_STORED_NESTING), folder)
        return None

    def write(self, folder: Path) -> None:
        content = json.dumps(concealed({"format": FORMAT_VERSION, **asdict(self)}), indent=2, default=repr)
        write_file(folder / FILE, content.encode())

    @property
    def version(self) -> str:
        return digest(self.parts)[:6]

    @property
    def callbacks(self) -> list[str]:
        return [name.removeprefix("callbacks.") for name in self.parts if name.startswith("callbacks.")]

    def changes_since(self, old: "Identity") -> list[str]:
        return sorted(name for name in self.parts | old.parts if self.parts.get(name) != old.parts.get(name))

    def is_current(self) -> bool:
        """Whether its files and variables are still as they were."""
        now = Identity.of(self.modules, [name[1:] for name in self.parts if name.startswith("$")], {})
        return all(name.startswith("callbacks.") for name in now.changes_since(self))

    def continuing(self, old: "Identity | None") -> Self:
        """Return the identity of a run that began with `old`, and goes on with this one."""
        if old is None:
            return replace(self, earlier=[UNRECORDED])
        earlier = [*old.earlier, old.version] if self.changes_since(old) else old.earlier
        return replace(self, settings=old.settings, earlier=earlier)


def versions_of(folder: Path) -> list[Path]:
    """Return those of `NAME`, `NAME-v2`, `NAME-v3` and so on that are in use, from the first to the latest."""
    later = folder.parent.glob(f"{glob.escape(folder.name)}-v*")
    numbered = {int(number): path for path in later if (number := path.name[len(folder.name) + 2 :]).isdecimal()}
    return [path for _, path in sorted({1: folder, **numbered}.items()) if _is_in_use(path)]


def next_version(folder: Path) -> Path:
    later = (Path(f"{folder}-v{number}") for number in itertools.count(2))
    return next(path for path in later if not _is_in_use(path)) if _is_in_use(folder) else folder


def _is_in_use(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("config.yaml", FILE, "study.log"))
