"""Minari's datasets. An episode has one more observation and info than actions, and no discount."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import minari
import numpy as np
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_dataset import parse_dataset_id
from minari.dataset.minari_storage import METADATA_FILE_NAME, MinariStorage
from minari.namespace import create_namespace, list_local_namespaces
from minari.serialization import serialize_space
from minari.storage import get_dataset_path

from replaysvc.config.items import Row
from replaysvc.errors import SpecError
from replaysvc.formats.common import blank_row, by_path, first_readable, label, plain, spec_of
from replaysvc.specs import nests
from replaysvc.specs.messages import closest, counted
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.spaces import spec_from_space

_SPACES = ("observation_space", "action_space")
_FIRST_WITH_JPEG = (0, 5, 3)


def folder_of(dataset_id: str) -> Path:
    try:
        parse_dataset_id(dataset_id)
    except (ValueError, TypeError):  # TypeError for a missing version
        raise SpecError(f"{dataset_id!r} is no Minari id, such as door/human-v0") from None
    return Path(get_dataset_path(dataset_id))


class MinariSource:
    def __init__(self, dataset_id: str) -> None:
        self._dataset = _load(dataset_id)
        self.lengths = {number: self._length(number) for number in range(len(self._dataset))}
        self._observation, self._action = (
            nests.leaves_from(spec_from_space(getattr(self._dataset, key), key)) for key in _SPACES
        )
        self._unusable: set[str] = set()
        first = spec_of(first_readable(self)[2:])
        self.spec = Row(self._observation, self._action, *first)
        self.notes = [
            f"{name} is left out: it is not one array a step" for name in sorted(self._unusable)
        ]

    def episodes(self) -> Iterator[tuple[int, Iterator[Row]]]:
        return ((number, self._blocks(number)) for number in self.lengths)

    def _length(self, number: int) -> int:
        try:
            (recorded,) = self._dataset.storage.get_episode_metadata([number])
            return int(recorded["total_steps"])
        except (OSError, KeyError, ValueError):
            return 1  # not 0, so that the episode is read, and found to be bad

    def _blocks(self, number: int) -> Iterator[Row]:
        # Episodes are fetched one at a time, or Arrow would read far ahead.
        episode, steps = self._dataset[number], self.lengths[number]
        rewards, actions = np.asarray(episode.rewards), _columns(episode.actions)
        if len(rewards) != steps:
            hint = ". It reads very long episodes whole only from hdf5" * (steps > 30_000)
            raise SpecError(f"Minari read {len(rewards):,} steps, expected {steps:,}{hint}")
        if steps == 1:  # Minari 0.5.0 stored a lone action without the dimension of time.
            actions = nests.map_leaves(_with_time, self._action, actions)
        rest = (
            actions,
            # One episode's rewards may happen to be whole numbers, and the next one's not.
            rewards if rewards.dtype.kind == "f" else rewards.astype(np.float64),
            np.logical_not(episode.terminations).astype(np.float32),
            _extras(episode.infos or {}, steps, "infos", self._unusable),
        )
        padded = nests.map_leaves(lambda x: np.concatenate([x, blank_row(x)]), rest)
        yield Row(_columns(episode.observations), *padded)


def _with_time(leaf: Leaf, values: Any) -> Any:
    return np.asarray(values)[None] if np.ndim(values) == len(leaf.shape) else values


def _load(dataset_id: str) -> Any:
    folder = folder_of(dataset_id)
    if not (folder / "data").is_dir():
        match = closest(dataset_id, list(minari.list_local_datasets()))
        fix = f"did you mean {match!r}?" if match else f"run `minari download {dataset_id}`"
        raise SpecError(f"there is no Minari dataset at {folder}: {fix}")
    metadata = MinariStorage.read_raw_metadata(folder / "data")
    if missing := [key for key in _SPACES if key not in metadata]:
        raise SpecError(
            f"{folder / 'data' / METADATA_FILE_NAME} lacks {' and '.join(missing)}, so Minari "
            "would run whatever code the file names as its environment. If you trust it, add "
            "them with minari.serialization.serialize_space"
        )
    storage = MinariStorage.read(folder / "data")
    version = tuple(map(int, re.findall(r"\d+", metadata.get("minari_version", ""))))
    if "jpeg_encoding" not in metadata and version < _FIRST_WITH_JPEG:
        # Minari would take these datasets' raw images for JPEG.
        both = storage.observation_space, storage.action_space
        storage = type(storage)(storage.data_path, *both, jpeg_encoding=False)
    return minari.MinariDataset(storage)


def _columns(values: Any) -> Nest:
    """Turns lists into arrays. Minari gives text as a list, which would pass for a nest."""
    if isinstance(values, dict):
        return {key: _columns(part) for key, part in values.items()}
    if isinstance(values, tuple):
        return tuple(map(_columns, values))
    return np.array(values, object) if isinstance(values, list) else values


def _extras(infos: dict[str, Any], steps: int, name: str, unusable: set[str]) -> dict[str, Any]:
    """The infos that `step` returned, as extras. The info of `reset` is dropped."""
    extras: dict[str, Any] = {}
    for key, values in infos.items():
        if _holds_only(values, dict):  # how nested infos come from Arrow
            values = {part: np.array([row[part] for row in values]) for part in values[0]}
        if isinstance(values, dict):
            extras[key] = _extras(values, steps, f"{name}[{key!r}]", unusable)
            continue
        column = np.asarray(values)
        column = column.astype(object) if column.dtype.kind in "SU" else column
        is_typed = column.dtype.kind in "biufc" or _holds_only(column, (str, bytes))
        if is_typed and column.shape[:1] in ((steps,), (steps + 1,)):
            extras[key] = column[-steps:]
        else:
            unusable.add(f"{name}[{key!r}]")
    return extras


def _holds_only(values: Any, kind: type | tuple[type, ...]) -> bool:
    is_objects = isinstance(values, np.ndarray) and values.dtype == object and values.size > 0
    return is_objects and all(isinstance(value, kind) for value in values.flat)


def write(folder: Path, dataset_id: str, spec: Row, episodes: Iterable[Row]) -> list[str]:
    """Writes episodes that end in a blank row, and returns notes. Images are not compressed."""
    _require_storable(spec)
    texts = nests.builder(spec)([_TextSurvey(label(path)) for path in by_path(spec)])
    empty_spaces = (_space(spec[part], texts[part]) for part in range(2))
    storage = MinariStorage.new(folder / "data", *empty_spaces, jpeg_encoding=False)
    storage.update_metadata({"dataset_id": dataset_id, "minari_version": minari.__version__})
    other_discounts = 0

    def buffers() -> Iterator[Any]:
        nonlocal other_discounts
        for rows in episodes:
            rows = nests.map_leaves(_TextSurvey.decoded, texts, rows)
            actions = nests.map_leaves(lambda column: column[:-1], rows.action)
            # The blank row comes first, as the info of `reset`.
            infos = nests.map_leaves(lambda column: np.roll(column, 1, axis=0), rows.extras)
            discounts = rows.discount[:-1]
            other_discounts += np.count_nonzero((discounts != 0) & (discounts != 1))
            yield EpisodeBuffer(
                observations=plain(rows.observation, tuples=True),
                actions=plain(actions, tuples=True),
                rewards=rows.reward[:-1],
                terminations=discounts == 0,
                truncations=(discounts != 0) & (np.arange(len(discounts)) == len(discounts) - 1),
                infos=plain(infos, tuples=True),
            )

    storage.update_episodes(buffers())
    # Only now is the text known, and Minari has no call that changes a space.
    metadata = MinariStorage.read_raw_metadata(storage.data_path)
    for part, key in enumerate(_SPACES):
        metadata[key] = serialize_space(_space(spec[part], texts[part]))
    (storage.data_path / METADATA_FILE_NAME).write_text(json.dumps(metadata))
    namespace = parse_dataset_id(dataset_id)[0]
    if namespace and namespace not in list_local_namespaces():
        create_namespace(namespace)
    lost = f"{counted(other_discounts, 'step')} lost a discount that was neither 0 nor 1"
    return [f"{lost}: Minari has only terminations, and RLDS would keep it"] * bool(other_discounts)


def _require_storable(spec: Row) -> None:
    problems = []
    if not isinstance(spec.reward, Leaf):
        problems.append("the reward is a nest")
    if not isinstance(spec.discount, Leaf) or spec.discount.shape:
        problems.append("the discount is not one number")
    for path, leaf in by_path(spec).items():
        is_text = leaf.dtype == nests.STRING
        if leaf.shape if is_text else leaf.dtype.kind not in "biuf":
            problems.append(f"{label(path)} is {leaf}")
        if any("/" in key for key in path):
            problems.append(f"{label(path)} has a slash in its name")
    if problems:
        raise SpecError(f"Minari cannot hold this table: {'; '.join(problems)}. Try rlds:DIR")


class _TextSurvey:
    """What the Text space of one column must admit."""

    def __init__(self, field: str) -> None:
        self.longest, self.characters, self._field = 1, {" "}, field

    def decoded(self, column: Any) -> Any:
        if column.dtype != nests.STRING:
            return column
        texts = [value.decode(errors="replace") for value in column]
        for value, text in zip(column, texts, strict=True):
            if "\0" in text or text.encode() != value:
                raise SpecError(
                    f"Minari holds only UTF-8 with no NUL, and {self._field} has {value[:40]!r}. "
                    "Try rlds:DIR"
                )
        self.longest = max(self.longest, *map(len, texts))
        self.characters.update(*texts)
        return np.array(texts, object)


def _space(spec: Nest, texts: Nest) -> Any:
    def joined(nest: Nest) -> Any:
        if isinstance(nest, dict):
            return spaces.Dict({key: joined(part) for key, part in nest.items()})
        return spaces.Tuple(map(joined, nest)) if isinstance(nest, tuple) else nest

    return joined(plain(nests.map_leaves(_leaf_space, spec, texts), tuples=True))


def _leaf_space(leaf: Leaf, text: _TextSurvey) -> Any:
    if leaf.dtype == nests.STRING:
        return spaces.Text(text.longest, min_length=0, charset="".join(sorted(text.characters)))
    low: Any
    high: Any
    if leaf.dtype.kind in "iu":
        if not leaf.shape and None not in (leaf.minimum, leaf.maximum):
            return spaces.Discrete(int(leaf.maximum - leaf.minimum) + 1, start=int(leaf.minimum))
        low, high = np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max
    else:
        low, high = (0, 1) if leaf.dtype == bool else (-np.inf, np.inf)
    low, high = (
        np.full(leaf.fixed_shape, widest if bound is None else bound, leaf.dtype)
        for bound, widest in ((leaf.minimum, low), (leaf.maximum, high))
    )
    return spaces.Box(low, high, leaf.shape, leaf.dtype)
