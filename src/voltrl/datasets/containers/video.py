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

    def __init__(self, rate: float, height: int, width: int, bits: int = 8) -> None:
        self._rate, self._bits = rate, bits
        self._frame = np.empty((height, width, 3), np.uint8) if bits == 8 else np.empty((height, width, 1), ">u2")
        self._path: Path | None = None
        self._number = -1
        self._resources = ExitStack()

    def frames(self, path: Path, numbers: np.ndarray) -> np.ndarray:
        """Return RGB bytes, `[len(numbers), height, width, 3]`. With more than 8 `bits`, there is one channel."""
        frames = np.empty((len(numbers), *self._frame.shape), self._frame.dtype)
        for row, number in enumerate(numbers.tolist()):
            if path != self._path or number < self._number:
                self._start(path)
            while self._number < number:
                self._advance(path, number)
            frames[row] = self._frame
        return frames if self._bits == 8 else frames >> (16 - self._bits)

    def close(self) -> None:
        self._resources.close()
        self._path = None

    def _start(self, path: Path) -> None:
        import imageio_ffmpeg

        self.close()
        require_data_file(path)
        # The container is named, because ffmpeg would otherwise follow a playlist that poses as an MP4 file.
        source = ["-protocol_whitelist", "file", "-f", "mp4", "-noautorotate", "-i", f"file:{path.absolute()}"]
        filters, pixels, codec = f"fps={self._rate}", "rgb24", "ppm"
        if self._bits > 8:  # the values are measurements, which must not be stretched as a picture's brightness is
            filters, pixels, codec = f"{filters},extractplanes=y,setparams=range=pc", "gray16be", "pgm"
        output = ["-map", "0:v:0", "-vf", filters, "-pix_fmt", pixels, "-c:v", codec, "-f", "image2pipe"]
        command = [imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-v", "error", "-xerror", *source, *output, "-"]
        self._errors = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=self._errors)
        self._resources.enter_context(process)
        self._resources.callback(process.kill)
        assert process.stdout is not None
        self._pipe, self._path, self._number = process.stdout, path, -1

    def _advance(self, path: Path, wanted: int) -> None:
        """Read one PPM or PGM image. Its header has three lines, and the second holds its size."""
        _, size, _ = (self._pipe.readline() for _ in range(3))
        height, width, _ = self._frame.shape
        require(
            not size or size.split() == [b"%d" % width, b"%d" % height],
            f"{path} has frames of width and height {size.decode().strip()}, and the dataset declares {width} "
            f"{height}.\nCorrect the shape that it declares, or encode the video again.",
        )
        if self._pipe.readinto(self._frame.reshape(-1).view(np.uint8).data) < self._frame.nbytes:  # type: ignore[attr-defined]
            self._errors.seek(0)
            cause = re.sub(r"\[.*?\] ", "", self._errors.readline().decode(errors="replace")).strip()
            raise DamagedFileError(path, cause or f"it has {self._number + 1:,} frames, and needs {wanted + 1:,}")
        self._number += 1
