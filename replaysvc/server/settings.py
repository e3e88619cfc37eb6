"""How a server runs, apart from its tables."""

from __future__ import annotations

import dataclasses
import math
from typing import Literal

from replaysvc.errors import SpecError

_LONGEST_WAIT = 1e9


@dataclasses.dataclass(frozen=True)
class Settings:
    """The flags of `replaysvc serve`. A port of 0 is any free one."""

    port: int = 8000
    admin_port: int = 8001
    listen: Literal["loopback", "all"] = "loopback"
    data_dir: str | None = None
    checkpoint_every: float = 600.0
    keep_checkpoints: int = 3
    seed_from: str | None = None
    allow_discard: tuple[str, ...] = ()
    hang_timeout: float = 120.0
    journal: bool | None = None  # None: on if there is a data directory
    journal_limit: float = 1024.0  # in MiB

    def __post_init__(self) -> None:
        self._require_number("port", int, 0, 65535)
        self._require_number("admin_port", int, 0, 65535)
        self._require_number("keep_checkpoints", int, 1, math.inf)
        self._require_number("checkpoint_every", float, 0, _LONGEST_WAIT)
        self._require_number("hang_timeout", float, 1, _LONGEST_WAIT)
        self._require_number("journal_limit", float, 1, _LONGEST_WAIT)
        if not isinstance(self.journal, bool | None):
            raise SpecError(f"journal must be True or False, not {self.journal!r}")
        if self.journal and not self.data_dir:
            raise SpecError("the journal needs a data directory: give --data-dir (data_dir=) too")
        if self.listen not in ("loopback", "all"):
            raise SpecError(f"listen must be 'loopback' or 'all', not {self.listen!r}")
        if self.port and self.port == self.admin_port:
            raise SpecError(f"the port and the admin port must differ, and both are {self.port}")

    @property
    def has_journal(self) -> bool:
        return bool(self.data_dir) and self.journal is not False

    def _require_number(self, name: str, kind: type, least: float, most: float) -> None:
        value = getattr(self, name)
        if type(value) not in (int, kind) or not least <= value <= most:
            noun = "a whole number" if kind is int else "a number"
            bounds = f"from {least} to {most}" if most < _LONGEST_WAIT else f"of {least} or more"
            raise SpecError(f"{name} must be {noun} {bounds}, not {value!r}")
