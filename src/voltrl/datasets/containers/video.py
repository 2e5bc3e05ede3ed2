"""This module decodes MP4 files with the ffmpeg that imageio-ffmpeg brings. It holds one frame at a time."""

import re
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from voltrl.datasets.containers.damage import DamagedFileError, require_data_file
from voltrl.errors import require


class Video:
    """Reads the frames of one file after another. Frame n is the one that is shown n / `rate` seconds into its file.

    Reading forwards is fast. Going back decodes the file again from its start.
    """

    def __init__(self, rate: float, height: int, width: int) -> None:
        self._rate, self._frame = rate, np.empty((height, width, 3), np.uint8)
        self._path: Path | None = None
        self._number = -1
        self._resources = ExitStack()

    def frames(self, path: Path, numbers: np.ndarray) -> np.ndarray:
        """Return RGB bytes, `[len(numbers), height, width, 3]`."""
        frames = np.empty((len(numbers), *self._frame.shape), np.uint8)
        for row, number in enumerate(numbers.tolist()):
            if path != self._path or number < self._number:
                self._start(path)
            while self._number < number:
                self._advance(path, number)
            frames[row] = self._frame
        return frames

    def close(self) -> None:
        self._resources.close()
        self._path = None

    def _start(self, path: Path) -> None:
        import imageio_ffmpeg

        self.close()
        require_data_file(path)
        # The container is named, because ffmpeg would otherwise follow a playlist that poses as an MP4 file.
        source = ["-protocol_whitelist", "file", "-f", "mp4", "-noautorotate", "-i", f"file:{path.absolute()}"]
        output = ["-map", "0:v:0", "-vf", f"fps={self._rate}", "-pix_fmt", "rgb24", "-c:v", "ppm", "-f", "image2pipe"]
        command = [imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-v", "error", "-xerror", *source, *output, "-"]
        self._errors = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=self._errors)
        self._resources.enter_context(process)
        self._resources.callback(process.kill)
        assert process.stdout is not None
        self._pipe, self._path, self._number = process.stdout, path, -1

    def _advance(self, path: Path, wanted: int) -> None:
        """Read one PPM image. Its header has three lines, and the second holds its size."""
        _, size, _ = (self._pipe.readline() for _ in range(3))
        height, width, _ = self._frame.shape
        require(
            not size or size.split() == [b"%d" % width, b"%d" % height],
            f"{path} has frames of width and height {size.decode().strip()}, and the dataset declares {width} "
            f"{height}.\nCorrect the shape that it declares, or encode the video again.",
        )
        if self._pipe.readinto(self._frame.reshape(-1).data) < self._frame.nbytes:  # type: ignore[attr-defined]
            self._errors.seek(0)
            cause = re.sub(r"\[.*?\] ", "", self._errors.readline().decode(errors="replace")).strip()
            raise DamagedFileError(path, cause or f"it has {self._number + 1:,} frames, and needs {wanted + 1:,}")
        self._number += 1
