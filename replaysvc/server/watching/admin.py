"""The admin port: the page, /healthz, /readyz and /metrics. Nothing here changes the server."""

from __future__ import annotations

import contextlib
import http.server
import ipaddress
import resource
import socket
import threading
import urllib.parse
from collections.abc import Iterator
from typing import Any

from replaysvc.server import events, ports
from replaysvc.server.settings import Settings
from replaysvc.server.watching import metrics, page
from replaysvc.server.watching.state import ServerState

_TEXT = "text/plain; charset=utf-8"
_MAX_CONNECTIONS = 64
_HEADERS = {
    # The page may load only from here, and no text in it can become markup or a script.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@contextlib.contextmanager
def serving(state: ServerState, settings: Settings) -> Iterator[int]:
    """Serves the admin port for the length of the block, and gives its number."""
    loopback = settings.listen == "loopback"
    bound = ports.bind(settings.admin_port, loopback=loopback, purpose="admin port")
    with _AdminServer(bound, state, loopback) as server:
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield bound.getsockname()[1]
        finally:
            server.shutdown()


class _AdminServer(http.server.ThreadingHTTPServer):
    """Holds few connections, so that idle ones cannot use up the files that a save needs.

    A new connection pushes out the oldest, so they cannot lock out a health check either.
    """

    request_queue_size = 128

    def __init__(self, bound: socket.socket, state: ServerState, loopback: bool) -> None:
        super().__init__(bound.getsockname(), _Handler, bind_and_activate=False)
        self.state, self.is_on_loopback = state, loopback
        self.socket.close()
        self.socket = bound
        self.server_activate()
        file_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_connections = min(_MAX_CONNECTIONS, file_limit // 8)
        self._connections: list[socket.socket] = []  # oldest first
        self._connections_changed = threading.Condition()

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._connections_changed:
            if len(self._connections) >= self._max_connections:
                with contextlib.suppress(OSError):
                    self._connections[0].shutdown(socket.SHUT_RDWR)  # its thread then closes it
                self._connections_changed.wait()
            self._connections.append(request)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        with self._connections_changed:
            super().close_request(request)
            self._connections.remove(request)
            self._connections_changed.notify()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Prints no traceback: the usual cause is a caller that disconnected."""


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
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def _page(self, path: str) -> tuple[int, str, bytes]:
        if self.server.is_on_loopback and not _is_local(self.headers.get("Host", "localhost")):
            return 403, _TEXT, b"on loopback, the Host must be localhost or an IP address\n"
        if path == "/healthz":
            return 200, _TEXT, b"ok\n"
        if path == "/readyz":
            reason = self.server.state.not_ready
            return (
                503 if reason else 200,
                _TEXT,
                f"{events.printable(reason or 'ready')}\n".encode(),
            )
        if path == "/metrics":
            return 200, metrics.CONTENT_TYPE, metrics.render(self.server.state)
        if path in ("/recent.json", "/whole.json"):
            return 200, "application/json", page.render(self.server.state, path == "/whole.json")
        if file := page.static_file(path):
            return 200, *file
        return 404, _TEXT, b"there are /, /healthz, /readyz and /metrics\n"

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing: health checks come every few seconds."""


def _is_local(host: str) -> bool:
    """Whether the Host is localhost or an IP address. Other names allow DNS rebinding."""
    try:
        name = urllib.parse.urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
