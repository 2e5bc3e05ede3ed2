"""These functions write files atomically, so that a file is either whole or absent."""

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from voltrl.errors import UserError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a sibling of `path` to write, and move it into place if the block ends well.

    A kill or a full disk at any moment leaves the earlier `path` as it was. The sibling's name is fixed, so the next
    attempt overwrites what a killed one left. Callers see to it that a path has one writer at a time.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            sync(partial)
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise write_error(path, error) from None


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Like `replacing`, for a folder. An earlier one is moved aside, and deleted once the new one is in place."""
    partial, earlier = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "earlier"))
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            yield partial
            if path.exists():
                shutil.rmtree(earlier, ignore_errors=True)
                os.replace(path, earlier)
            os.replace(partial, path)
            shutil.rmtree(earlier, ignore_errors=True)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise write_error(path, error) from None


@contextmanager
def locked(path: Path, refusal: str, seconds: float = 0) -> Iterator[None]:
    """Hold the lock file at `path`, or raise the `refusal`. The system releases it however the process ends."""
    lock = FileLock(path.absolute())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=seconds)
    except Timeout:
        raise UserError(refusal) from None
    except OSError as error:
        raise write_error(path.parent, error) from None
    try:
        yield
    finally:
        lock.release()


def write_file(path: Path, content: bytes | memoryview) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def set_aside(path: Path, why: str = "damaged") -> Path:
    """Rename a file that cannot be used, so that it is neither in the way nor lost."""
    names = itertools.chain([f"{path.name}.{why}"], (f"{path.name}.{why}-{number}" for number in itertools.count(2)))
    kept = next(path.with_name(name) for name in names if not path.with_name(name).exists())
    try:
        return path.rename(kept)
    except OSError as error:
        raise write_error(kept, error) from None


def sync(path: Path) -> None:
    """Wait until the file's content is on the disk."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def write_error(path: Path, error: OSError, fix: str | None = None) -> UserError:
    fix = fix or "Files written earlier are whole. Free some space or fix the path, then run the same command again."
    return UserError(f"Cannot write {path}: {error.strerror or error}.\n{fix}")


def save_figure(figure: Any, path: Path) -> None:
    """Save the figure in the format that the path's suffix names. The file appears whole or not at all."""
    with replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:])
