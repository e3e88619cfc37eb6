"""Fixtures that pytest finds wherever replaysvc is installed. They import what they need on use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from replaysvc.server.embedded import Server


@pytest.fixture
def replay_config(request: pytest.FixtureRequest) -> Any:
    """What `replay_server` serves: replay.yaml in pytest's root folder, unless overridden."""
    return request.config.rootpath / "replay.yaml"


@pytest.fixture
def replay_server(replay_config: Any, _replay_servers: _Servers) -> Server:
    """A real server with empty tables and no weights, at `replay_server.address`."""
    return _replay_servers.empty_one(replay_config)


@pytest.fixture(scope="session")
def _replay_servers() -> Iterator[_Servers]:
    with contextlib.ExitStack() as stack:
        yield _Servers(stack)


class _Servers:
    """A start takes seconds, so the last server is kept while tests ask for the same tables."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self._last: tuple[str, Server] | None = None

    def empty_one(self, source: Any) -> Server:
        from replaysvc.client import connect
        from replaysvc.config import loading
        from replaysvc.server.embedded import serve

        config = loading.config_from(source)
        text = loading.dump(config)
        if self._last and self._last[0] == text:
            with connect(self._last[1].address, timeout=30) as replay:
                # Published weights cannot be taken back.
                if not any(replay.weights(name).latest() for name in config.weights):
                    for table in config.tables:
                        replay.clear(table)
                    return self._last[1]
        self._last = None
        self._stack.close()
        self._last = text, self._stack.enter_context(serve(config))
        return self._last[1]
