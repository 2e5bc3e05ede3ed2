"""This module reads Parquet files a few rows at a time. It imports pyarrow only when one is read."""

import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.datasets.containers.damage import reporting_damage, require_data_file
from voltrl.errors import UserError, require
from voltrl.system.extras import install_extra


def import_pyarrow(path: Path) -> Any:
    try:
        import pyarrow.csv  # type: ignore[import-untyped, import-not-found, unused-ignore]
        import pyarrow.parquet  # type: ignore[import-untyped, import-not-found, unused-ignore]
    except ImportError:
        raise UserError(f"Reading {path} needs pyarrow. To install it, run: {install_extra('arrow')}") from None
    return pyarrow


@contextmanager
def open_parquet(path: Path, columns: Sequence[str] = ()) -> Iterator[Any]:
    """Open a file that must have these columns."""
    pyarrow = import_pyarrow(path)
    require_data_file(path)
    with (
        reporting_damage(path, pyarrow.ArrowException, OSError, ValueError),
        pyarrow.parquet.ParquetFile(path.absolute(), buffer_size=1 << 20, pre_buffer=False) as file,
    ):
        missing = [name for name in columns if name not in file.schema_arrow.names]
        require(not missing, f"{path} lacks the column {', '.join(missing)}. Get the dataset again.")
        yield file


def batches(path: Path, columns: Sequence[str], rows: int) -> Iterator[Any]:
    with open_parquet(path, columns) as file:
        yield from file.iter_batches(rows, columns=list(columns), use_threads=False)


def as_numbers(column: Any, shape: tuple[int, ...], where: str) -> np.ndarray:
    """Convert a column of numbers, or of nested lists of them, to `[rows, *shape]`."""
    rows, wrong_shape = len(column), f"{where} does not have the shape {list(shape)} that the dataset declares."
    while True:
        require(not column.null_count, f"{where} has missing values. Repair or remove the episodes that have them.")
        column = getattr(column, "storage", column)
        if not hasattr(column, "value_lengths"):
            break
        require(len(set(column.value_lengths().to_pylist())) < 2, wrong_shape)
        column = column.flatten()
    values = column.to_numpy(zero_copy_only=False)
    require(values.dtype.kind in "fiub", f"{where} holds {column.type}, and not numbers.")
    require(values.size == rows * math.prod(shape), wrong_shape)
    return values.reshape(rows, *shape)


def as_images(column: Any, height: int, width: int, where: str) -> np.ndarray:
    """Decode a column of PNG or JPEG files, as Hugging Face's `datasets` embeds them, to RGB bytes."""
    from PIL import Image

    images = np.empty((len(column), height, width, 3), np.uint8)
    for row, cell in enumerate(column.to_pylist()):
        content = cell.get("bytes") if isinstance(cell, dict) else None
        require(isinstance(content, bytes), f"{where} has no embedded images. Save the dataset again with LeRobot.")
        try:
            with Image.open(io.BytesIO(content or b""), formats=["PNG", "JPEG"]) as image:
                require(
                    image.size == (width, height) and image.mode in ("RGB", "RGBA", "L", "P"),
                    f"{where} has an image of {image.height}×{image.width} in mode {image.mode}, and the dataset "
                    f"declares bytes of {height}×{width}.\nCorrect that, or leave it out of data.columns.observations.",
                )
                images[row] = np.asarray(image.convert("RGB"))
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            raise UserError(f"{where} has a damaged image, or one that is no PNG or JPEG. Get it again.") from None
    return images
