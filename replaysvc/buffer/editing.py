"""Changes to stored steps: new values for some rows, or the removal of their episodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from replaysvc.batches.keys import as_keys
from replaysvc.buffer.store import Store
from replaysvc.columns import checking
from replaysvc.config.items import MASK_KEYS, Row
from replaysvc.errors import SpecError
from replaysvc.specs import nests
from replaysvc.specs.messages import likely_fix
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.steps.log_records import Edit


def checked_update(row: Row, keys: Any, reward: Nest, discount: Nest, extras: Nest) -> Edit:
    checked, numbers, columns = as_keys(keys), row.numbered(), {}
    parts = {"reward": reward, "discount": discount, "extras": extras}
    if all(value is None for value in parts.values()):
        raise SpecError("update needs a reward, a discount or extras")
    if isinstance(extras, Mapping) and isinstance(row.extras, Mapping):
        # A window's own extras may be passed back, with the flags that it added.
        names = [name for name in extras if name in row.extras or name not in MASK_KEYS]
        for name in names:
            if name not in row.extras:
                raise SpecError(f"extras has the key {name!r}: {likely_fix(name, row.extras)}")
        parts["extras"] = {name: extras[name] for name in names}
        row, numbers = (x._replace(extras={k: x.extras[k] for k in names}) for x in (row, numbers))
    given = {name: value for name, value in parts.items() if value is not None}
    remaining = iter(nests.leaves([getattr(numbers, name) for name in given]))

    def store_for(leaf: Leaf, label: str) -> checking.Store:
        column, encode = next(remaining), checking.encoder(leaf, label, checked.shape, False)
        # Values for padding (key 0) may be anything, such as NaN.
        is_padding = not leaf.encoded.dtype.hasobject and checked == 0
        shape = (checked.size, *leaf.encoded.fixed_shape)
        return lambda value, _: columns.update({column: encode(value, is_padding).reshape(shape)})

    for name, value in given.items():
        checking.nest_store(getattr(row, name), name, store_for)(value, None)
    return Edit(checked.ravel(), columns)


def apply(store: Store, edit: Edit) -> None:
    with store.lock:
        if ring := store.settle():
            rows = ring.find(edit.keys.view(np.int64))
            if edit.columns is None:
                ring.delete(ring.slots(rows))
            else:
                ring.write(rows, edit.columns)
