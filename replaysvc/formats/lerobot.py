"""LeRobot's datasets, in formats v3.0 and v2.1. Each frame is a step, with no observation after.

v3.0 keeps many episodes in each Parquet file and video, and v2.1 one.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

from replaysvc.config.items import Row
from replaysvc.errors import SpecError
from replaysvc.formats.common import first_readable, spec_of
from replaysvc.formats.videos import Video
from replaysvc.specs import nests
from replaysvc.specs.messages import likely_fix

_VERSIONS = ("v3.0", "v2.1")
_CAMERAS = ("image", "video")
_BLOCK_ROWS, _CAMERA_BLOCK_ROWS = 1024, 8
_READ_BYTES = 1 << 20
_LARGEST_DEPTH_CODE = 4095


class LeRobotSource:
    def __init__(self, place: str, split: str | None) -> None:
        self._folder = Path(place).expanduser()
        self._info = _read_info(self._folder)
        self._features, self.notes = {}, []
        for name, feature in self._info["features"].items():
            if feature["dtype"] in (*_CAMERAS, "string", *nests.DTYPE_NAMES):
                self._features[name] = feature
            else:
                self.notes.append(f"{name} is left out: no table holds {feature['dtype']!r}")
        self._tasks, records = _read_tasks_and_episodes(self._folder, self._info)
        splits = self._info.get("splits") or {}
        if split is not None:
            if split not in splits:
                raise SpecError(f"{place} has no split {split!r}: {likely_fix(split, splits)}")
            numbers = range(*map(int, splits[split].split(":")))
            records = [each for each in records if each["episode_index"] in numbers]
        elif len(splits) > 1:
            self.notes.append(f"all the splits are read, {list(splits)}: choose with `split`")
        self._records = {each["episode_index"]: each for each in records}
        self.lengths = {number: each["length"] for number, each in self._records.items()}
        if split is None and len(self.lengths) < (total := self._info.get("total_episodes", 0)):
            self.notes.append(f"meta/ describes only {len(self.lengths):,} of {total:,} episodes")
        self._file: _DataFile | None = None
        # Only decoding tells a camera's shape: `features` may have the channels first or last.
        self.spec = spec_of(first_readable(self))

    def episodes(self) -> Iterator[tuple[int, Iterator[Row]]]:
        return ((number, self._blocks(record)) for number, record in self._records.items())

    def _blocks(self, record: dict[str, Any]) -> Iterator[Row]:
        path = self._path("data_path", record, "data")
        if self._file is None or self._file.path != path:
            has_cameras = any(each["dtype"] in _CAMERAS for each in self._features.values())
            self._file = _DataFile(path, _CAMERA_BLOCK_ROWS if has_cameras else _BLOCK_ROWS)
        with contextlib.ExitStack() as stack:
            videos = {
                name: stack.enter_context(contextlib.closing(self._video(name, record)))
                for name, feature in self._features.items()
                if feature["dtype"] == "video"
            }
            for batch in self._file.rows_of(record["episode_index"], record["length"]):
                columns = {name: self._column(name, batch, videos) for name in self._features}
                rows = _row(columns | {"task": self._task_column(batch)}, self._features)
                yield rows
        yield nests.map_leaves(lambda column: column[-1:], rows)

    def _column(self, name: str, batch: Any, videos: dict[str, Video]) -> Any:
        feature = self._features[name]
        if name in videos:
            frames = map(videos[name].frame_at, batch["timestamp"].to_pylist())
            return np.stack([_pixels(frame, feature.get("info") or {}) for frame in frames])
        if name not in batch.schema.names:
            raise SpecError(f"it lacks {name}")
        if feature["dtype"] == "image":
            return np.stack([self._image(name, cell) for cell in batch[name].to_pylist()])
        return _values(batch[name], name, feature["shape"])

    def _task_column(self, batch: Any) -> Any:
        indices = np.ravel(batch["task_index"].to_pylist()).tolist()
        if unknown := set(indices) - self._tasks.keys():
            raise SpecError(f"its task_index {unknown.pop()} is not among the dataset's tasks")
        return np.array([self._tasks[index] for index in indices], object)

    def _image(self, name: str, cell: dict[str, Any] | None) -> Any:
        if not cell:
            raise SpecError(f"its {name} has an empty cell")
        stored = io.BytesIO(cell["bytes"]) if cell["bytes"] else self._inside(cell["path"])
        with Image.open(stored, formats=("PNG", "JPEG", "TIFF")) as image:
            return np.atleast_3d(image.convert("RGB") if image.mode == "P" else image)

    def _video(self, name: str, record: dict[str, Any]) -> Video:
        start = record.get(f"videos/{name}/from_timestamp", 0.0)
        end = record.get(f"videos/{name}/to_timestamp", math.inf)
        path = self._path("video_path", record, f"videos/{name}", video_key=name)
        return Video(path, start, end, self._info["fps"])

    def _path(self, template: str, record: dict[str, Any], prefix: str, **parts: Any) -> Path:
        number = record["episode_index"]
        parts |= {key: record.get(f"{prefix}/{key}") for key in ("chunk_index", "file_index")}
        parts |= {"episode_index": number, "episode_chunk": number // self._info["chunks_size"]}
        return self._inside(self._info[template].format(**parts))

    def _inside(self, name: str) -> Path:
        # Links are not resolved, since a download in Hugging Face's cache is all symbolic links.
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise SpecError(f"it names the file {name!r}, which is outside the dataset")
        return self._folder / name


def _read_info(folder: Path) -> dict[str, Any]:
    file = folder / "meta" / "info.json"
    if not file.is_file():
        raise SpecError(
            f"{folder} is not a LeRobot dataset: it has no meta/info.json. Fetch a published one "
            "first, with `hf download NAME --repo-type dataset --local-dir DIR`"
        )
    info: dict[str, Any] = json.loads(file.read_bytes())
    if (version := info.get("codebase_version")) not in _VERSIONS:
        raise SpecError(f"{file} has codebase_version {version!r}, expected one of {_VERSIONS}")
    if missing := [x for x in ("fps", "features", "data_path", "chunks_size") if not info.get(x)]:
        raise SpecError(f"{file} lacks {' and '.join(missing)}")
    return info


def _read_tasks_and_episodes(
    folder: Path, info: dict[str, Any]
) -> tuple[dict[int, str], list[dict[str, Any]]]:
    meta = folder / "meta"
    if info["codebase_version"] == "v2.1":
        tasks, records = (
            [json.loads(line) for line in (meta / name).read_bytes().splitlines() if line.strip()]
            for name in ("tasks.jsonl", "episodes.jsonl")
        )
    else:
        tasks, records = _open(meta / "tasks.parquet").read().to_pylist(), []
        for file in map(_open, sorted(meta.glob("episodes/*/*.parquet"))):
            names = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
            records += file.read(names).to_pylist()
    # The text is the index of a pandas table, which older releases left unnamed.
    return {x["task_index"]: x.get("task", x.get("__index_level_0__")) for x in tasks}, records


def _open(path: Path) -> Any:
    try:
        return parquet.ParquetFile(path, buffer_size=_READ_BYTES, pre_buffer=False)
    except pa.ArrowInvalid as error:
        raise SpecError(f"{path} is damaged, or is a Git LFS pointer: {error}") from None


class _DataFile:
    """A Parquet file, read forward in batches, since one row group may hold all its episodes."""

    def __init__(self, path: Path, batch_rows: int) -> None:
        self.path, self._file, self._batch_rows = path, _open(path), batch_rows
        groups = range(self._file.num_row_groups)
        sizes = (self._file.metadata.row_group(group).num_rows for group in groups)
        self._group_starts = list(itertools.accumulate(sizes, initial=0))
        numbers = _values(self._file.read(["episode_index"])[0].combine_chunks(), "episode_index")
        found = np.unique(numbers, return_index=True, return_counts=True)
        self._spans = {number: span for number, *span in np.transpose(found).tolist()}
        self._batches: Iterator[Any] = iter(())
        self._batch: Any = ()
        self._batch_start = 0

    def rows_of(self, number: int, length: int) -> Iterator[Any]:
        row, count = self._spans.get(number, (0, 0))
        if count != length:
            raise SpecError(f"{self.path} has {count:,} of its frames, expected {length:,}")
        end = row + count
        while row < end:
            self._advance_to(row)
            batch = self._batch.slice(row - self._batch_start, end - row)
            if np.any(_values(batch["episode_index"], "episode_index") != number):
                raise SpecError(f"in {self.path} its frames are mixed with another episode's")
            row += len(batch)
            yield batch

    def _advance_to(self, row: int) -> None:
        group = int(np.searchsorted(self._group_starts, row, "right")) - 1
        start = self._group_starts[group]
        if not (self._batch and start <= self._batch_start <= row):
            self._batches = self._file.iter_batches(self._batch_rows, [group], use_threads=False)
            self._batch, self._batch_start = (), start
        while row >= (end := self._batch_start + len(self._batch)):
            self._batch = ()  # so that after an error the next episode starts afresh
            self._batch, self._batch_start = next(self._batches), end


def _values(column: Any, name: str, shape: Any = ()) -> Any:
    """Arrow's nested lists as one array."""
    count, column = len(column), getattr(column, "storage", column)
    while hasattr(column, "value_lengths") and not column.null_count:
        if len(column.value_lengths().unique()) > 1:
            raise SpecError(f"its {name} varies in size, expected the shape {shape}")
        column = column.flatten()
    if column.null_count:
        raise SpecError(f"its {name} has an empty cell")
    if len(column) != count * math.prod(shape):
        raise SpecError(f"its {name} has {len(column) // count} values, expected the shape {shape}")
    return column.to_numpy(zero_copy_only=False).reshape(count, *shape)


def _pixels(frame: Any, info: dict[str, Any]) -> Any:
    """A frame as [height, width, channels]. Depth videos hold codes, linear in depth or log."""
    if "video.depth_min" not in info:
        is_gray = frame.format.name.startswith("gray")
        return np.atleast_3d(frame.to_ndarray() if is_gray else frame.to_ndarray(format="rgb24"))
    part = np.atleast_3d(frame.to_ndarray(format=info["video.pix_fmt"])) / _LARGEST_DEPTH_CODE
    near, far, shift = (info[f"video.{key}"] for key in ("depth_min", "depth_max", "shift"))
    if info["video.use_log"]:
        metres = (near + shift) * ((far + shift) / (near + shift)) ** part - shift
    else:
        metres = near + (far - near) * part
    return (metres if info.get("depth_unit") == "m" else metres * 1000).astype(np.float32)


def _row(columns: dict[str, Any], features: dict[str, Any]) -> Row:
    """Maps features to a row by name. Some converters write plain `state`, `image`, `actions`."""
    count = len(columns["task"])
    observation, action, extras = {}, {}, {}
    for name, column in columns.items():
        family, _, rest = name.partition(".")
        if family == "observation":
            observation[rest or name] = column
        elif family in ("action", "actions"):
            action[rest or name] = column
        elif name == "state" or features.get(name, {}).get("dtype") in _CAMERAS:
            observation[name] = column
        else:
            extras[name] = column[:, 0] if column.shape[1:] == (1,) else column
    reward = extras.pop("next.reward", np.zeros(count, np.float32))
    done, truncated = (extras.pop(key, np.zeros(count)) for key in ("next.done", "next.truncated"))
    discount = np.logical_or(np.logical_not(done), truncated).astype(np.float32)
    is_whole = list(action) in (["action"], ["actions"])
    actions = action.popitem()[1] if is_whole else action or ()
    return Row(observation, actions, reward, discount, extras)
