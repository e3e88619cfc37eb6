"""A link to a server on loopback that can be cut."""

import contextlib
import socket
import threading


class Relay:
    """While it is cut, bytes vanish and no socket closes, as when a cable is pulled."""

    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self._is_cut = False
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._is_cut = True

    def mend(self):
        """New connections work. Those that lost bytes stay silent for ever."""
        self._is_cut = False

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [near, far]
                broken = threading.Event()
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=(*ends, broken), daemon=True).start()

    def _pump(self, source, target, broken):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if self._is_cut:
                    broken.set()
                if not broken.is_set():
                    target.sendall(data)
