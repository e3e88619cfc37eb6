"""The options that every reader of batches takes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from replaysvc.config.model import Config, Table
from replaysvc.specs.arguments import require_count, require_known
from replaysvc.specs.nests import Nest

_LEAST = {"seed": 0, "reuse": 1, "read_ahead": 0, "pad_to": 1, "max_policy_lag": 0}


class ReadOptions(TypedDict, total=False):
    """The keyword arguments that every reader of a live table or of a buffer takes.

    Attributes:
        seed: For a step table or a buffer: the same steps give the same batches.
        reuse: For a view of an episode table, the most samples that one fetch gives, in as many
            batches. 1 makes batches independent of each other. By default up to 32.
        read_ahead: How many batches are drawn before they are asked for. By default 0 from a
            queue, a step table or a buffer, and 1 under a ratio limiter. Otherwise what the learner
            took in the last 20 ms: at least 2, and at most 24, within 1,536 items and 16 MiB.
        pad_to: The length that items of open length are padded to. By default, the batch's longest.
        mask: Adds `extras["mask"]` to items of open length that store none.
        pad_lists: Pads lists to their `max_length`, for static shapes, and not to the longest.
        expect: Raises `SpecError` at once unless the table has this spec. It takes a nest of specs,
            a `Config`, one of its tables or the path of a replay.yaml.
        extras: The names of the extras to deliver, beside `mask` and `is_last`. By default, all.
        max_policy_lag: Leaves out samples with a step more than this many versions behind the
            newest weights, from tables that have an `origin`. By default nothing is then read
            ahead, so that the bound holds when a batch is taken.
        name: For a client's reader: the learner's, in `Client.learners`. By default, "host:pid".
    """

    seed: int | None
    reuse: int | None
    read_ahead: int | None
    pad_to: int | None
    mask: bool
    pad_lists: bool
    expect: Config | Table | str | os.PathLike[str] | Nest
    extras: Iterable[str] | None
    max_policy_lag: int | None
    name: str | None


def check_options(batch_size: int, options: Mapping[str, Any], known: type = ReadOptions) -> None:
    require_known(options, known.__annotations__)
    require_count(batch_size, "batch_size")
    for name, least in _LEAST.items():
        if options.get(name) is not None:
            require_count(options.get(name), name, least)
