"""This module downloads datasets. A dataset gets its name only once it is complete and has been checked."""

import hashlib
import io
import os
import re
import shutil
import urllib.request
from collections.abc import Sequence
from contextlib import redirect_stdout
from http.client import HTTPException
from pathlib import Path

from voltrl.datasets.containers import open_arrays
from voltrl.datasets.folders import minari_folder
from voltrl.errors import UserError, require
from voltrl.system.console import say, task_bar
from voltrl.system.files import replacing
from voltrl.system.memory import require_disk
from voltrl.system.temporary import environment

_TIMEOUT_SECONDS = 30


def download(urls: Sequence[str], path: Path, advice: str, sha256: str | None = None) -> None:
    """Fetch a file from the first URL that has it. It must be a dataset, with the hash `sha256` if that is given."""
    failures = []
    for url in urls:
        say(f"Downloading {url} to {path}", every_rank=True)
        try:
            with replacing(path) as partial:
                _fetch(url, partial)
                _check(partial, sha256)
            return
        except UserError as error:
            failures.append(f"Cannot download {url}: {error}")
    raise UserError("\n".join([*failures, advice]))


def download_minari(dataset_id: str, path: Path) -> None:
    """Download the dataset to a hidden folder, and then move it to `path`.

    Minari treats any folder with the right name as a complete dataset, so it must not download straight to `path`.
    """
    import minari

    root, staging = minari_folder(), path.with_name(f".{path.name}.partial")
    say(f"Downloading the Minari dataset {dataset_id} to {path}", every_rank=True)
    try:
        with environment(MINARI_DATASETS_PATH=str(staging)), redirect_stdout(io.StringIO()):
            minari.download_dataset(dataset_id, force_download=(staging / dataset_id).exists())
    except Exception as error:  # each remote raises its own library's errors
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"There is no file {dataset_id}, and Minari cannot download a dataset of that name: {cause}\n"
            f"Check the name, try again, or put the dataset at {path} yourself."
        ) from None
    for namespace in Path(dataset_id).parents[:-1]:
        for file in (staging / namespace).glob("*.json"):
            if not (root / namespace / file.name).exists():
                shutil.copy(file, root / namespace)
    os.replace(staging / dataset_id, path)
    shutil.rmtree(staging)


def _fetch(url: str, path: Path) -> None:
    try:
        with (
            urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
            path.open("wb") as file,
            task_bar() as bar,
        ):
            is_safe = response.url.startswith("https:") or not url.startswith("https:")
            require(is_safe, f"it leads to {response.url}, which is not HTTPS.")
            size = int(response.headers["Content-Length"] or 0)
            require_disk(size, path.parent, "it", "Free some space, or see docs/datasets.md for other folders.")
            shutil.copyfileobj(bar.wrap_file(response, size, description=url.rpartition("/")[2]), file)
            require(file.tell() >= size, f"the connection closed after {file.tell():,} of {size:,} bytes.")
    except (OSError, ValueError, HTTPException) as error:
        raise UserError(f"{error}.") from None


def _check(path: Path, sha256: str | None) -> None:
    try:
        with open_arrays(path):
            pass
    except UserError as error:  # its advice is for a file that stays
        problem = re.split(r"\.\s| \(", str(error).removeprefix(str(path)))[0]
        raise UserError(f"the answer{problem}.") from None
    if sha256:
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        require(found == sha256, f"its SHA-256 is {found}, and the published one is {sha256}.")
