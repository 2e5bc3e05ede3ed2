"""Writing matplotlib's figures."""

from pathlib import Path
from typing import Any

from voltrl.core.files import replacing


def save_figure(figure: Any, path: Path) -> None:
    """In the format of the path's suffix. The file appears whole or not at all."""
    with replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:])
