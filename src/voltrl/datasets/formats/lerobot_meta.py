"""This module reads the `meta` folder of a LeRobot dataset, which says where each episode's rows and videos are.

Version 3 keeps many episodes in each file, and lists them in Parquet. Version 2 has files for each episode, and lists
them in lines of JSON.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voltrl.datasets.containers.damage import reporting_damage
from voltrl.datasets.containers.parquet import open_parquet
from voltrl.errors import UserError, require
from voltrl.limits import parse_json

INFO = Path("meta", "info.json")

_FIELD = re.compile(r"\{(\w+)(?::0(\d{1,2})d)?\}")
_V3_FIELDS = ("chunk_index", "file_index")
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, OverflowError, OSError)


class DepthScale(NamedTuple):
    """A depth video's codes divide `low` to `high` metres evenly, in log(depth + shift) if `is_logarithmic`."""

    low: float
    high: float
    shift: float
    is_logarithmic: bool

    def millimetres(self, bits: int) -> np.ndarray:
        """Return the depth for each code."""
        spaced = np.geomspace if self.is_logarithmic else np.linspace
        return (1000 * (spaced(self.low + self.shift, self.high + self.shift, 1 << bits) - self.shift)).astype(
            np.float32
        )


class Feature(NamedTuple):
    """One column or video. The shape of an image is (height, width, channels).

    Attributes:
        bits: Of each value of a video. It is above 8 only for one of a single channel, such as a depth camera's.
        depths: What the values of a depth video stand for, if the dataset declares it.
    """

    dtype: str
    shape: tuple[int, ...]
    bits: int = 8
    depths: DepthScale | None = None

    @property
    def is_image(self) -> bool:
        return self.dtype in ("image", "video")


class Episode(NamedTuple):
    """`videos` has each camera's file, and the second at which the episode starts in it."""

    number: int
    length: int
    rows: Path
    videos: dict[str, tuple[Path, float]]


def root_folder(path: Path) -> Path | None:
    """Return the folder of the LeRobot dataset at `path`, or None. `path` may also be its `meta/info.json`."""
    root = path.parent.parent if path.parts[-2:] == INFO.parts else path
    return root if (root / INFO).is_file() else None


class Meta:
    """Every path that it returns lies inside `root`, and is listed in `files`.

    In a snapshot of the Hugging Face cache, the files are links to the `blobs` of the same dataset.
    """

    def __init__(self, root: Path) -> None:
        self.root, self._folders = root, [root.resolve()]
        snapshots = (folder for folder in root.resolve().parents if folder.name == "snapshots")
        self._folders += [each.parent / "blobs" for each in snapshots if each.parent.name.startswith("datasets--")]
        self.files: dict[str, Path] = {}
        with reporting_damage(path := self._file(str(INFO)), *_MALFORMED):
            self._info = parse_json(path.read_bytes(), path)
            version = self._info["codebase_version"]
            require(
                re.fullmatch(r"v[23]\.\d+", version),
                f"{root} is in version {version} of LeRobot's format, and voltrl reads v2 and v3.\n"
                "Convert it with LeRobot's scripts.",
            )
            self._is_v3, self.rate = version.startswith("v3"), float(self._info["fps"])
            require(1e-3 <= self.rate <= 1e5, f"{path} declares {self.rate:g} frames a second. Correct its fps.")
            self.features = {key: _feature(entry) for key, entry in self._info["features"].items()}

    def tasks(self) -> dict[int, str]:
        """Return the instructions by their `task_index`."""
        with reporting_damage(path := self._file(f"meta/tasks.{'parquet' if self._is_v3 else 'jsonl'}"), *_MALFORMED):
            rows = {int(row["task_index"]): row for row in _rows(path)}
            # pandas writes an index that has no name as `__index_level_0__`.
            texts = {index: row.get("task", row.get("__index_level_0__")) for index, row in rows.items()}
            for index, text in texts.items():
                require(isinstance(text, str), f"{path} has no text for the task_index {index}. Add its task.")
            return {index: str(text).encode().decode() for index, text in texts.items()}

    def episodes(self, cameras: Sequence[str]) -> list[Episode]:
        """Return the episodes in order, with the videos of these cameras."""
        names = [str(path.relative_to(self.root)) for path in sorted(self.root.glob("meta/episodes/*/*.parquet"))]
        episodes = []
        for name in names if self._is_v3 else ["meta/episodes.jsonl"]:
            with reporting_damage(path := self._file(name), *_MALFORMED):
                episodes += [self._episode(row, cameras) for row in _rows(path)]
        count, declared = len({episode.number for episode in episodes}), self._info.get("total_episodes")
        require(count == len(episodes), f"{self.root / 'meta'} lists an episode twice. Get the dataset again.")
        require(
            declared in (None, count),
            f"{self.root / INFO} declares {declared!r} episodes, and meta lists {count}.\n"
            "Get the dataset again. If you recorded it, call its finalize() before the program ends.",
        )
        return sorted((episode for episode in episodes if episode.length > 0), key=lambda episode: episode.number)

    def _episode(self, row: dict[str, Any], cameras: Sequence[str]) -> Episode:
        number = int(row["episode_index"])

        def located(template: str, prefix: str, **fields: str) -> Path:
            if self._is_v3:
                return self._fill(template, {key: int(row[f"{prefix}/{key}"]) for key in _V3_FIELDS} | fields)
            chunk = number // max(1, int(self._info.get("chunks_size", 1000)))
            return self._fill(template, {"episode_index": number, "episode_chunk": chunk} | fields)

        starts = {key: float(row[f"videos/{key}/from_timestamp"]) if self._is_v3 else 0.0 for key in cameras}
        videos = {key: (located("video_path", f"videos/{key}", video_key=key), starts[key]) for key in cameras}
        return Episode(number, int(row["length"]), located("data_path", "data"), videos)

    def _fill(self, key: str, fields: dict[str, Any]) -> Path:
        """Fill in a path template. `str.format` is not used, because it would let the template read attributes."""
        template = self._info.get(key)
        problem = f"{self.root / INFO}: {key} is {template!r}. It must be a path with the fields {', '.join(fields)}."
        require(isinstance(template, str) and not set("{}") & set(_FIELD.sub("", template)), problem)
        require({name for name, _ in _FIELD.findall(template)} <= fields.keys(), problem)
        return self._file(_FIELD.sub(lambda field: str(fields[field[1]]).zfill(int(field[2] or 0)), template))

    def _file(self, name: str) -> Path:
        if name in self.files:
            return self.files[name]
        path = self.root / name
        try:
            require(
                any(map(path.resolve().is_relative_to, self._folders)),
                f"{self.root} refers to {name}, which lies outside that folder and is not read.\n"
                "Correct the paths in meta/info.json. If you trust the folder's links, copy it with cp -rL.",
            )
            require(path.is_file(), f"{self.root} lacks {name}. It is incomplete: get all of its files again.")
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"{self.root} refers to {name[:200]!r}, which cannot be read ({error}).") from None
        return self.files.setdefault(name, path)


def _feature(entry: dict[str, Any]) -> Feature:
    feature = Feature(str(entry["dtype"]), tuple(int(size) for size in entry["shape"]))
    if min(feature.shape, default=0) < 0:
        raise ValueError(f"a feature has the shape {list(feature.shape)}")
    if not feature.is_image:
        return feature
    first, second, third = (*feature.shape, 1)[:3]
    height, width, channels = (second, third, first) if first <= 4 < third else (first, second, third)
    info = {**(entry.get("video_info") or {}), **(entry.get("info") or {})}
    is_depth = info.get("is_depth_map") or info.get("video.is_depth_map")
    deep = re.search(r"(1[0246])[lb]e$", info.get("video.pix_fmt") or ("gray12le" if is_depth else ""))
    if feature.dtype != "video" or not deep or not (is_depth or channels == 1):
        return feature._replace(shape=(height, width, 1 if channels == 1 else 3))
    scale: list[Any] = [info.get(f"video.{key}") for key in ("depth_min", "depth_max", "shift", "use_log")]
    depths = None if None in scale else DepthScale(float(scale[0]), float(scale[1]), float(scale[2]), bool(scale[3]))
    return Feature("video", (height, width, 1), int(deep[1]), depths)


def _rows(path: Path) -> list[dict[str, Any]]:
    if path.suffix == ".jsonl":
        return [parse_json(line, path) for line in path.read_bytes().splitlines() if line.strip()]
    with open_parquet(path) as file:
        wanted = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
        return file.read(wanted, use_threads=False).to_pylist()
