"""This module downloads and checks files. A partial file has a hidden name, and later attempts resume it."""

import hashlib
import http.client
import json
import os
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from voltrl.datasets.containers import open_arrays
from voltrl.datasets.containers.damage import DamagedFileError
from voltrl.errors import UserError
from voltrl.system.console import say, task_bar
from voltrl.system.files import sync
from voltrl.system.memory import require_disk

PAUSES = (0.5, 1.0, 2.0, 4.0)  # The seconds to wait before each retry. They start over when an attempt makes progress.
_TIMEOUT_SECONDS = 30


class DownloadError(Exception):
    """An attempt failed. If the error is `transient`, another attempt may succeed."""

    def __init__(self, cause: object, *, transient: bool) -> None:
        super().__init__(cause)
        self.transient = transient


def download(urls: Sequence[str], path: Path, advice: str, sha256: str | None = None) -> None:
    """Fetch a dataset from the first URL that has it. `path` appears only when the file is complete and opens.

    The file must have the hash `sha256`, or else the one that its server publishes, if any.
    """
    partial, failures = _PartialDownload(path, sha256), []
    for url in urls:
        say(f"Downloading {url} to {path}", every_rank=True)
        try:
            with_retries(lambda url=url: partial.complete(url), lambda: partial.size)  # type: ignore[misc]
            return
        except DownloadError as error:
            failures.append(f"Cannot download {url}: {error}.")
    kept = f" The first {partial.size:,} bytes are kept for the next attempt." if partial.size else ""
    raise UserError("\n".join([*failures[:-1], failures[-1] + kept, advice]))


def with_retries(attempt: Callable[[], None], progress: Callable[[], int] = int) -> None:
    pauses, furthest = iter(PAUSES), progress()
    while True:
        try:
            return attempt()
        except DownloadError as error:
            if progress() > furthest:
                pauses, furthest = iter(PAUSES), progress()
            if not error.transient or (pause := next(pauses, None)) is None:
                raise
            say(f"The download failed ({error}). Trying again.", every_rank=True)
            time.sleep(pause)


class _Redirects(urllib.request.HTTPRedirectHandler):
    """Stays on HTTPS, and keeps the SHA-256 that Hugging Face gives when it redirects to a large file."""

    sha256: str | None = None

    def redirect_request(self, req: Any, fp: Any, code: int, msg: str, headers: Any, newurl: str) -> Any:
        if req.type == "https" and not newurl.startswith("https:"):
            raise DownloadError(f"it leads to {newurl}, which is not HTTPS", transient=False)
        if published := re.fullmatch(r'"?([0-9a-f]{64})"?', headers["X-Linked-Etag"] or ""):
            self.sha256 = published[1]
        return super().redirect_request(req, fp, code, msg, headers, newurl)


class _PartialDownload:
    """A partial download. A second file records the URL, size and version of the file that its bytes come from."""

    def __init__(self, path: Path, sha256: str | None) -> None:
        self._path, self._sha256 = path, sha256
        self._bytes, self._origin = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "origin"))

    @property
    def size(self) -> int:
        return self._bytes.stat().st_size if self._bytes.exists() else 0

    def complete(self, url: str) -> None:
        redirects = _Redirects()
        total = self._fetch(url, urllib.request.build_opener(redirects))
        if total is not None and self.size < total:
            raise DownloadError(f"the connection closed after {self.size:,} of {total:,} bytes", transient=True)
        try:
            with open_arrays(self._bytes):
                pass
        except UserError as error:
            may_be_cut = total is None and isinstance(error, DamagedFileError)
            if not may_be_cut:
                self._discard()
            problem = re.split(r"\.\s| \(", str(error).removeprefix(str(self._bytes)))[0]
            raise DownloadError(f"the answer{problem}", transient=may_be_cut) from None
        if expected := self._sha256 or redirects.sha256:
            with self._bytes.open("rb") as file:
                found = hashlib.file_digest(file, "sha256").hexdigest()
            if found != expected:
                self._discard()
                raise DownloadError(f"its SHA-256 is {found}, and the published one is {expected}", transient=False)
        sync(self._bytes)
        os.replace(self._bytes, self._path)
        self._discard()

    def _fetch(self, url: str, opener: urllib.request.OpenerDirector) -> int | None:
        """Append the missing bytes, or start over if the server cannot resume. Return the full size, if known."""
        known = self._known_origin(url)
        headers = {"Range": f"bytes={self.size}-"} if known else {}
        with self._network():
            response = opener.open(urllib.request.Request(url, headers=headers), timeout=_TIMEOUT_SECONDS)
        with response, task_bar() as bar:
            start, total = _content_range(response)
            origin = {
                "url": url,
                "size": total,
                "version": response.headers["ETag"] or response.headers["Last-Modified"],
            }
            if start and not (known and start == self.size and all(known[k] in (None, v) for k, v in origin.items())):
                self._discard()
                raise DownloadError("the file on the server has changed", transient=True)
            require_disk(
                (total or start) - start,
                self._path.parent,
                url,
                "Free some space, or see docs/datasets.md for other folders.",
            )
            task = bar.add_task(self._path.name, total=total, completed=start)
            with self._bytes.open("ab" if start else "wb") as file:
                self._origin.write_text(json.dumps(origin), encoding="utf-8")
                while chunk := self._read(response):
                    bar.advance(task, file.write(chunk))
        return total

    def _read(self, response: Any) -> bytes:
        with self._network():
            return response.read1(1 << 20)

    def _known_origin(self, url: str) -> dict[str, Any] | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            origin = json.loads(self._origin.read_text(encoding="utf-8"))
            return origin if self.size and origin["url"] == url else None
        return None

    def _discard(self) -> None:
        for path in (self._bytes, self._origin):
            path.unlink(missing_ok=True)

    @contextmanager
    def _network(self) -> Iterator[None]:
        """Turn network errors into `DownloadError`, to tell them from disk errors, which are `OSError`s too."""
        try:
            yield
        except urllib.error.HTTPError as error:
            if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                self._discard()
                raise DownloadError("the file on the server is truncated, or has changed", transient=True) from None
            raise DownloadError(error, transient=error.code >= 500 or error.code in (408, 429)) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", error)
            raise DownloadError(cause, transient=not isinstance(cause, ValueError | FileNotFoundError | str)) from None


def _content_range(response: Any) -> tuple[int, int | None]:
    """Return the offset at which the response starts, and the size of the whole file."""
    if response.status == http.HTTPStatus.PARTIAL_CONTENT:
        if not (stated := re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers["Content-Range"] or "")):
            raise DownloadError("the server sent part of the file without saying which", transient=False)
        return int(stated[1]), None if stated[2] == "*" else int(stated[2])
    length = response.headers["Content-Length"] or ""
    return 0, int(length) if length.isdigit() else None
