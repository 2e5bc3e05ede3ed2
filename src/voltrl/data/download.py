"""Fetching a dataset file."""

import http.client
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from voltrl.core.console import say, task_bar
from voltrl.core.files import replacing
from voltrl.data.formats.hdf5 import diagnose
from voltrl.errors import UserError

_TIMEOUT_SECONDS = 30


class _DownloadError(Exception):
    """One address did not give the file."""


def download(urls: Sequence[str], path: Path, advice: str) -> None:
    """Fetch an HDF5 file from the first address that has it. `path` appears only once the file is whole and opens."""
    say(f"Downloading {urls[0]} to {path}")
    failures = []
    for url in urls:
        try:
            with replacing(path) as partial:
                with partial.open("wb") as file:
                    file.writelines(_chunks(url, path.name))
                if problem := diagnose(partial):
                    raise _DownloadError(f"the answer {problem.partition('. ')[0]}")
            return
        except _DownloadError as error:
            failures.append(f"Cannot download {url}: {error}.")
    raise UserError(f"{failures[0]}\n{advice}")


def _chunks(url: str, title: str) -> Iterator[Any]:
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response, task_bar() as bar:
            size, received = int(response.headers.get("Content-Length") or 0), 0
            task = bar.add_task(title, total=size or None)
            while chunk := response.read(1 << 20):
                received += len(chunk)
                bar.update(task, completed=received)
                yield chunk
    except (OSError, ValueError, http.client.HTTPException) as error:
        is_answer = isinstance(error, urllib.error.HTTPError)
        raise _DownloadError(error if is_answer else getattr(error, "reason", error)) from None
    if received < size:
        raise _DownloadError(f"the connection closed after {received:,} of {size:,} bytes")
