"""A truncated or corrupt file raises `DamagedFileError`, whichever library finds the damage."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from voltrl.errors import UserError

_WRONG_FILE_TYPES = {
    (b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--"): (
        "is a web page (HTML), not a dataset. The download probably failed: delete it and get it again."
    ),
    (b"version https://git-lfs",): "is a Git LFS pointer, not the data. Run `git lfs pull` to get it.",
    (b"\x1f\x8b", b"bzh", b"\xfd7zxz"): "is compressed. Unpack it first.",
    (b"\x93numpy",): "is a single NumPy array. Save observations, actions, rewards and flags together with np.savez.",
}


class DamagedFileError(UserError):
    def __init__(self, path: Path, detail: object) -> None:
        size = f", at {path.stat().st_size:,} bytes" if path.is_file() else ""
        cause = str(detail).partition("\n")[0][:200]
        super().__init__(f"{path} is truncated or damaged{size} ({cause}).\nDelete it and get it again.")


@contextmanager
def reporting_damage(path: Path, *kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except MemoryError:
        raise UserError(f"{path} declares more data than memory can hold. It may be damaged.") from None
    except kinds as error:
        raise DamagedFileError(path, error) from None


def require_data_file(path: Path) -> bytes:
    """Refuse what a failed download leaves behind, and return the file's first bytes."""
    start = _first_bytes(path)
    if problem := _wrong_file_type(start):
        raise UserError(f"{path} {problem}")
    return start


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(512)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def _wrong_file_type(start: bytes) -> str | None:
    if not start:
        return "is empty. Delete it and get it again."
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((problem for starts, problem in _WRONG_FILE_TYPES.items() if text.startswith(starts)), None)
