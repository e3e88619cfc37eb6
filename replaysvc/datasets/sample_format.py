"""What a table's samples look like to one reader: of a server, of a checkpoint, or of fakes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from replaysvc.batches.extras import ExtrasChoice
from replaysvc.buffer.viewers import Viewer, viewer_for
from replaysvc.config.model import Table
from replaysvc.datasets.item_tables.batching import Batcher
from replaysvc.errors import SpecError
from replaysvc.specs.nests import Leaf, Nest
from replaysvc.specs.samples import ReplaySample
from replaysvc.views import View


class SampleFormat:
    """Takes the type of the table's items, and a reader's options, as in `ReadOptions`.

    Attributes:
        viewer: None where the table's own items are the samples.
        item: The type of one sample's data, with all its extras.
    """

    def __init__(
        self,
        table: Table | None,
        item: Nest,
        view: View[Any] | None,
        options: Mapping[str, Any],
        with_lengths: bool = False,
    ) -> None:
        pad_lists = options.get("pad_lists", False)
        self.viewer: Viewer | None = None
        if table and (table.steps or (table.episode and view is not None)):
            self.viewer = viewer_for(table.row, view, pad_lists)
        elif view is not None or options.get("reuse") is not None:
            raise SpecError(
                "view and reuse are for a `steps` table, or for an `episode` table with a view. "
                "This one's items were fixed as they were written"
            )
        self.item = self.viewer.item if self.viewer else item
        pad_to, mask = options.get("pad_to"), options.get("mask", False)
        self.batcher = Batcher(self.item, pad_to, mask, with_lengths, pad_lists)
        self.choose_extras = ExtrasChoice(
            self.item, options.get("extras"), self.batcher.with_lengths
        )

    def spec(self, batch_size: int | None, key_shape: tuple[int, ...] = ()) -> ReplaySample:
        """`key_shape` is that of one sample's key, which may have an entry for each row."""
        info, data = self.choose_extras(self.batcher.spec(batch_size))
        return ReplaySample(info._replace(key=Leaf((batch_size, *key_shape), info.key.dtype)), data)

    @property
    def key_shape(self) -> tuple[int, ...]:
        """One sample's key shape when it is drawn from stored steps: a window has a key a row."""
        return self.viewer.key_shape if self.viewer else ()
