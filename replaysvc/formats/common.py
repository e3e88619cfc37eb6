"""What the formats share: their interface, their errors, and how fields are named in them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
import tree

from replaysvc.config.items import Row
from replaysvc.errors import ReplayError, SpecError
from replaysvc.specs import nests
from replaysvc.specs.messages import cause_of
from replaysvc.specs.nests import Leaf, Nest

LastStep: TypeAlias = Literal["auto", "keep", "drop"]
FieldPath: TypeAlias = tuple[str, ...]

NAMES = "minari:ID, rlds:DIR or lerobot:DIR"
_FORMATS = ("minari", "rlds", "lerobot")


@dataclasses.dataclass(frozen=True)
class Report:
    """What an import or an export did.

    Attributes:
        episodes: How many episodes were written.
        steps: How many actions those episodes have.
        cut_episodes: In an export, how many episodes the table holds only a part of.
        notes: Whatever was left out or changed. Each is also logged as a warning.
        bad_episodes: In an import with `skip_bad`, the numbers of the episodes left out.
    """

    episodes: int
    steps: int
    cut_episodes: int = 0
    notes: tuple[str, ...] = ()
    bad_episodes: tuple[int, ...] = ()


class Source(Protocol):
    """An open dataset."""

    spec: Row
    lengths: dict[int, int]  # by the dataset's own numbers, each episode's steps, which may be 0
    notes: list[str]

    def episodes(self) -> Iterator[tuple[int, Iterator[Row]]]:
        """Each episode's number, and its rows in blocks of columns, which are read on demand.

        An episode has one more row than steps. Only the observation of that row counts. An error
        from the blocks concerns that episode alone, and the next can still be read.
        """


def first_readable(source: Source) -> Row:
    """The first block of the first episode that gives one."""
    causes = []
    for number, blocks in source.episodes():
        try:
            if source.lengths[number]:
                return next(blocks)
        except Exception as error:
            causes.append(f"no episode can be read. Episode {number}: {cause_of(error)}")
    raise SpecError(causes[0] if causes else "the dataset holds no steps")


def spec_of(columns: Nest) -> Any:
    return nests.map_leaves(lambda column: Leaf(column.shape[1:], column.dtype), columns)


def parse_name(dataset: str) -> tuple[str, str]:
    """The format, and the id or folder."""
    kind, _, place = str(dataset).partition(":")
    if kind.lower() not in _FORMATS or not place:
        raise SpecError(f"the dataset is {str(dataset)!r}, expected {NAMES}")
    return kind.lower(), place


@contextlib.contextmanager
def explained(dataset: str, verb: str) -> Iterator[None]:
    """Turns any error into a ReplayError. The libraries raise all types, even for a full disk."""
    try:
        yield
    except ReplayError:
        raise
    except ImportError as error:
        extra = parse_name(dataset)[0]
        fix = f'pip install "replaysvc[{extra}]"'
        raise ReplayError(f"{dataset} needs `{fix}`: {error}") from None
    except Exception as error:
        raise ReplayError(f"cannot {verb} {dataset}: {cause_of(error)}") from error


def with_named_extras(row: Row) -> Row:
    """The row with its extras named, as the formats need. The leaves keep their order."""
    extras = row.extras
    if isinstance(extras, Mapping) or nests.is_named_tuple(extras):
        return row
    return row._replace(extras={"extras": extras} if nests.leaves(extras) else {})


def by_path(row: Row) -> dict[FieldPath, Any]:
    """The leaves, in order. Where a format has no tuples, a position is the key 0 or _index_0."""
    return {
        tuple(str(key).removeprefix("_index_") for key in path): leaf
        for path, leaf in tree.flatten_with_path(row)
    }


def label(path: FieldPath) -> str:
    return path[0] + "".join(f"[{key!r}]" for key in path[1:])


def plain(nest: Nest, *, tuples: bool) -> Nest:
    """The nest with dicts for named tuples, and for plain tuples too unless `tuples` is set."""
    entries = nests.children(nest)
    if entries is None:
        return nest
    parts = {str(key): plain(child, tuples=tuples) for key, child in entries}
    is_named = isinstance(nest, Mapping) or nests.is_named_tuple(nest)
    return tuple(parts.values()) if tuples and not is_named else parts


def blank_row(column: Any) -> Any:
    return np.full_like(column[:1], nests.zero_of(column.dtype))
