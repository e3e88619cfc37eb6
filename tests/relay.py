"""A link to a server on loopback that can be slow, cut or unplugged."""

import contextlib
import socket
import threading
import time


class Relay:
    """`rate` is in bytes a second for each direction, shared by all connections. It may change."""

    def __init__(self, server_port, rate=None):
        self.rate = rate
        self.bytes_moved = 0
        self._server_port, self._port = server_port, 0
        self._sockets, self._closing = [], threading.Lock()
        self._is_cut = False
        self._turns = {"up": threading.Lock(), "down": threading.Lock()}
        self.reopen()
        self.address = f"127.0.0.1:{self._port}"

    def cut(self):
        """Bytes vanish and no socket closes, as when a cable is pulled."""
        self._is_cut = True

    def mend(self):
        """New connections work. Those that lost bytes stay silent for ever."""
        self._is_cut = False

    def close(self):
        """Ends every connection, and refuses new ones."""
        with self._closing:
            while self._sockets:
                _hang_up(self._sockets.pop(0))

    def reopen(self):
        listener = socket.create_server(("127.0.0.1", self._port))
        self._port = listener.getsockname()[1]
        self._sockets.append(listener)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                near, _ = listener.accept()
                try:
                    far = socket.create_connection(("127.0.0.1", self._server_port))
                except OSError:
                    _hang_up(near)
                    continue
                with self._closing:
                    if listener not in self._sockets:  # closed since it accepted this one
                        _hang_up(near)
                        _hang_up(far)
                        return
                    self._sockets += [near, far]
                broken = threading.Event()
                for way in (("up", near, far), ("down", far, near)):
                    threading.Thread(target=self._pump, args=(*way, broken), daemon=True).start()

    def _pump(self, direction, source, target, broken):
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(min(65536, int((self.rate or 1e9) / 50))):
                if rate := self.rate:
                    with self._turns[direction]:
                        time.sleep(len(data) / rate)
                    time.sleep(0)  # lets another connection have its turn
                if self._is_cut:
                    broken.set()
                if not broken.is_set():
                    self.bytes_moved += len(data)
                    target.sendall(data)
        if not broken.is_set():
            _hang_up(source)
            _hang_up(target)


def _hang_up(end):
    with contextlib.suppress(OSError), end:
        end.shutdown(socket.SHUT_RDWR)


def port_of(address):
    return int(address.rpartition(":")[2])
