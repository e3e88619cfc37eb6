"""RLDS datasets, as TFDS stores them. Their steps line up as our rows do."""

from __future__ import annotations

import collections
import itertools
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets.core.file_adapters import ADAPTER_FOR_FORMAT

from replaysvc.config import chunk_sizes
from replaysvc.config.items import Row
from replaysvc.errors import SpecError
from replaysvc.formats.common import LastStep, by_path, label, plain
from replaysvc.progress import Progress
from replaysvc.specs import nests
from replaysvc.specs.messages import cause_of, counted
from replaysvc.specs.nests import Leaf, Nest

_FLAGS = ("is_first", "is_last", "is_terminal")
_STANDARD = (*Row._fields[:4], *_FLAGS)
_FLOAT = Leaf((), np.dtype("float32"))
_INFO = "dataset_info.json"
_BLOCK_BYTES, _BLOCK_ROWS = 8 << 20, 1024
_SHARD_EPISODES = 1000


def folder_of(place: str) -> Path:
    return Path(place).expanduser()


class _Ending(NamedTuple):
    rows: int
    is_last: bool
    is_terminal: bool
    has_action: bool
    has_reward: bool


class RldsSource:
    """An RLDS dataset. Opening it reads all but the observations once, to measure the episodes."""

    def __init__(
        self, place: str, split: str | None, last_step: LastStep, progress: Progress
    ) -> None:
        self._builder = tfds.builder_from_directory(_dataset_folder(folder_of(place)))
        self._split, info = split or "all", self._builder.info
        steps = dict(info.features.items()).get("steps")
        # A `Dataset` is a kind of `Sequence`, and both are stored alike.
        if not isinstance(steps, tfds.features.Sequence) or not hasattr(steps.feature, "keys"):
            raise SpecError(f"{place} is not RLDS: its examples have no sequence `steps`")
        self._fields = list(steps.feature.keys())
        for key in ("observation", "is_last"):
            if key not in self._fields:
                raise SpecError(f"the steps of {place} have no {key!r}, only {self._fields}")
        self.notes = []
        if split is None and len(info.splits) > 1:
            self.notes.append(f"all the splits are read, {list(info.splits)}: choose with `split`")
        if metadata := [key for key in info.features if key not in ("steps", "invalid")]:
            self.notes.append(f"the episodes' own fields are left out: {metadata}")
        step = nests.leaves_from(self._episodes(self._fields).element_spec[1]["steps"].element_spec)
        self.spec = _row(step, _FLOAT, _FLOAT)
        leaves = nests.leaves(step)
        block_rows = min(_BLOCK_ROWS, _BLOCK_BYTES // sum(leaf.nbytes for leaf in leaves))
        self._block_rows = 1 if any(None in x.shape for x in leaves) else max(1, block_rows)

        total, self._endings = info.splits[self._split].num_examples, {}
        for number, blocks in self._read(["action", "reward", *_FLAGS]):
            self._endings[number] = _ending(blocks)
            progress(f"the episodes' lengths in {place}", (number + 1) / total)
        if left_out := total - len(self._endings):
            self.notes.append(f"{counted(left_out, 'episode')} left out: invalid or empty")
        self.lengths = {
            number: ending.rows - 1 + _is_step(ending, last_step)
            for number, ending in self._endings.items()
        }
        kept = sum(_is_step(ending, last_step) for ending in self._endings.values())
        if kept:
            self.notes.append(
                f"in {counted(kept, 'episode')} the last row is taken as a step, with its action "
                "and reward, and its observation is repeated as the final one"
            )
        elif rewards := sum(ending.has_reward for ending in self._endings.values()):
            self.notes.append(f"{counted(rewards, 'reward')} dropped with episodes' last steps")

    def episodes(self) -> Iterator[tuple[int, Iterator[Row]]]:
        errors: collections.deque[str] = collections.deque(["rows are missing"], maxlen=1)
        groups = self._read(self._fields, errors.append)
        found = -1
        blocks: Iterable[dict[str, Any]] = ()
        for number in self.lengths:
            if found < number:
                found, blocks = next(groups, (sys.maxsize, blocks))
            yield number, self._blocks(number, blocks if found == number else (), errors)

    def _blocks(
        self, number: int, blocks: Iterable[dict[str, Any]], errors: Sequence[str]
    ) -> Iterator[Row]:
        final, start = self.lengths[number] - 1, 0  # the last step, and the block's first row
        for block in blocks:
            count = len(block["is_last"])
            rows = _row(block, np.zeros(count, np.float32), np.ones(count, np.float32))
            if "is_terminal" in block and 0 <= final - start < count:
                rows = _ended(rows, final - start, self._endings[number].is_terminal)
            start += count
            yield rows
        if start < self._endings[number].rows:
            raise SpecError(errors[-1])
        if start == self.lengths[number]:  # the last row was a step
            yield nests.map_leaves(lambda column: column[-1:], rows)

    def _read(
        self, fields: Collection[str], on_error: Callable[[str], None] | None = None
    ) -> Iterator[tuple[int, Iterator[dict[str, Any]]]]:
        """Each valid episode's number, and its steps in blocks. Images are decoded by the block.

        With `on_error`, it goes on without the rows that cannot be decoded.
        """

        def batches(number: Any, episode: Any) -> Any:
            return episode["steps"].batch(self._block_rows).map(lambda block: (number, block))

        options = tf.data.Options()
        options.autotune.enabled = False  # its buffers may take half of the machine's memory
        episodes = self._episodes(fields)
        valid = episodes.filter(lambda _, episode: tf.logical_not(episode.get("invalid", False)))
        found = valid.flat_map(batches).with_options(options).as_numpy_iterator()

        def decoded() -> Any:
            while True:
                try:
                    return next(found, None)
                except tf.errors.InvalidArgumentError as error:
                    if on_error is None:
                        raise
                    on_error(cause_of(error))

        for number, group in itertools.groupby(iter(decoded, None), operator.itemgetter(0)):
            yield int(number), map(operator.itemgetter(1), group)

    def _episodes(self, fields: Collection[str]) -> Any:
        features = self._builder.info.features
        wanted = {key: features["steps"].feature[key] for key in fields if key in self._fields}
        chosen = {"steps": tfds.features.Dataset(wanted)}
        chosen |= {"invalid": features["invalid"]} if "invalid" in features else {}
        parse = tfds.features.FeaturesDict(chosen).deserialize_example
        return self._records().enumerate().map(lambda number, record: (number, parse(record)))

    def _records(self) -> Any:
        """The raw examples. `as_dataset` cannot leave out images, or read array_record."""
        info = self._builder.info
        if info.file_format == tfds.core.FileFormat.ARRAY_RECORD:
            raw = tfds.decode.DeserializeMethod.RAW_BYTES
            records = self._builder.as_data_source(self._split, deserialize_method=raw)
            return tf.data.Dataset.from_generator(
                lambda: iter(records), output_signature=tf.TensorSpec((), tf.string)
            )
        adapter = ADAPTER_FOR_FORMAT[info.file_format]
        parts = info.splits[self._split].file_instructions
        counts = np.array([(part.skip, part.take) for part in parts], np.int64)
        files = tf.data.Dataset.from_tensor_slices(([part.filename for part in parts], counts))
        return files.flat_map(lambda file, n: adapter.make_tf_data(file).skip(n[0]).take(n[1]))


def _dataset_folder(folder: Path) -> Path:
    """Finds the one dataset at or below `folder`. TFDS keeps it in NAME/CONFIG/VERSION."""
    for pattern in (_INFO, f"*/{_INFO}", f"*/*/{_INFO}"):
        found = sorted(str(file.parent) for file in folder.glob(pattern))
        if len(found) > 1:
            raise SpecError(f"{folder} holds several datasets: choose one of {found[:10]}")
        if found:
            return Path(found[0])
    raise SpecError(f"{folder} is not a folder of TFDS's: there is no {_INFO} in it")


def _row(step: dict[str, Any], no_reward: Any, no_discount: Any) -> Row:
    return Row(
        step["observation"],
        step.get("action", ()),
        step.get("reward", no_reward),
        step.get("discount", no_discount),
        {key: value for key, value in step.items() if key not in _STANDARD},
    )


def _ended(rows: Row, step: int, is_terminal: bool) -> Row:
    """Sets the last discount by `is_terminal`. Datasets store 1 throughout, or 0 at any end."""

    def decided(discounts: Any) -> Any:
        discounts = discounts.copy()
        discounts[step] = 0 if is_terminal else discounts[step] if discounts[step].any() else 1
        return discounts

    return rows._replace(discount=nests.map_leaves(decided, rows.discount))


def _is_step(ending: _Ending, last_step: LastStep) -> bool:
    """Whether an episode's last row is a step. RLDS says no, but a robot's often is.

    One dataset may hold both kinds, as D4RL's do, so each episode is judged alone.
    """
    if last_step != "auto":
        return last_step == "keep"
    return ending.has_action or ending.has_reward or not (ending.is_last or ending.is_terminal)


def _ending(blocks: Iterator[dict[str, Any]]) -> _Ending:
    rows = 0
    for block in blocks:
        rows += len(block["is_last"])

    def is_set(field: str) -> bool:
        # An unused field is written as zeros, or now and then as NaN.
        values = (np.asarray(column[-1]) for column in nests.leaves(block.get(field, ())))
        return any(np.count_nonzero(np.nan_to_num(each)) for each in values)

    return _Ending(rows, *map(is_set, ("is_last", "is_terminal", "action", "reward")))


def write(folder: Path, place: str, spec: Row, episodes: Iterable[Row]) -> list[str]:
    """Writes episodes that end in a blank row. Returns an empty list of notes."""
    _require_storable(spec)
    flags = dict.fromkeys(_FLAGS, tfds.features.Scalar(np.bool_))
    features = {"steps": tfds.features.Dataset(_step(nests.map_leaves(_feature, spec)) | flags)}
    identity = tfds.core.DatasetIdentity(
        name="episodes", version=tfds.core.Version("1.0.0"), data_dir=str(folder), module_name=""
    )
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    writer = tfds.core.SequentialWriter(info, _SHARD_EPISODES)
    writer.initialize_splits(["train"])
    for rows in episodes:
        discounts = nests.leaves(rows.discount)
        t, is_terminal = np.arange(len(discounts[0])), not any(x[-2].any() for x in discounts)
        is_last = t == t[-1]
        marks = t == 0, is_last, is_last & is_terminal
        steps = _step(rows) | dict(zip(_FLAGS, marks, strict=True))
        writer.add_examples({"train": [{"steps": steps}]})
    writer.close_all()
    return []


def _step(row: Row) -> dict[str, Nest]:
    fields = plain(row, tuples=False)
    extras = fields.pop("extras")
    return {key: nest for key, nest in (fields | extras).items() if nests.leaves(nest)}


def _require_storable(spec: Row) -> None:
    problems = [
        f"{label(path)} has the name of one of its own fields"
        for path in by_path(spec)
        if path[0] == "extras" and path[1] in _STANDARD
    ]
    problems += [
        f"{label(path)} is {leaf}"
        for path, leaf in by_path(spec).items()
        if leaf.dtype.kind not in "biufO"
    ]
    if problems:
        raise SpecError(f"RLDS cannot hold this table: {'; '.join(problems)}")


def _feature(leaf: Leaf) -> Any:
    # As a list of numbers, a byte takes up to two, and a float64 is rounded to a float32.
    encoding = "zlib" if chunk_sizes.is_large(leaf) else "bytes" if leaf.dtype == "f8" else "none"
    if leaf.dtype in (nests.STRING, np.uint32):  # TensorFlow cannot decode their bytes
        encoding = "none"
    return tfds.features.Tensor(shape=leaf.shape, dtype=leaf.dtype.type, encoding=encoding)
