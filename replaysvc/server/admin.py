"""The admin port: /healthz, /readyz and /metrics. Nothing here changes the server."""

from __future__ import annotations

import contextlib
import http.server
import socket
import threading
from collections.abc import Iterator
from typing import Any

from replaysvc.server import logs, metrics, ports
from replaysvc.server.settings import Settings
from replaysvc.server.state import ServerState

_TEXT = "text/plain; charset=utf-8"


@contextlib.contextmanager
def serving(state: ServerState, settings: Settings) -> Iterator[int]:
    """Gives the port."""
    loopback = settings.listen == "loopback"
    bound = ports.bind(settings.admin_port, loopback=loopback, purpose="admin port")
    with _AdminServer(bound, state) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield bound.getsockname()[1]
        finally:
            server.shutdown()


class _AdminServer(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, bound: socket.socket, state: ServerState) -> None:
        super().__init__(bound.getsockname(), _Handler, bind_and_activate=False)
        self.state = state
        self.socket.close()
        self.socket = bound
        self.server_activate()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A caller that hangs up is no news."""


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _AdminServer
    timeout = 10

    def do_GET(self) -> None:
        self.wfile.write(self._send_head())

    def do_HEAD(self) -> None:
        self._send_head()

    def _send_head(self) -> bytes:
        code, kind, body = self._page(self.path.partition("?")[0])
        self.send_response(code)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def _page(self, path: str) -> tuple[int, str, bytes]:
        if path == "/healthz":
            return 200, _TEXT, b"ok\n"
        if path == "/readyz":
            reason = self.server.state.unavailable
            return 503 if reason else 200, _TEXT, f"{logs.printable(reason or 'ready')}\n".encode()
        if path == "/metrics":
            return 200, metrics.CONTENT_TYPE, metrics.render(self.server.state)
        return 404, _TEXT, b"there are /healthz, /readyz and /metrics\n"

    def log_message(self, format: str, *args: Any) -> None:
        """Probes come every few seconds, and would drown the log."""
