"""Reserves a port, with a clear error if it is taken."""

from __future__ import annotations

import errno
import socket

from replaysvc.errors import ReplayError


def bind(port: int, *, loopback: bool, purpose: str = "port") -> socket.socket:
    """A socket that is bound and not yet listening.

    That keeps the system from giving the port to a program that asks for any free one, while the
    engine can still bind it.
    """
    dual_stack = not loopback and socket.has_dualstack_ipv6()
    holder = socket.socket(socket.AF_INET6 if dual_stack else socket.AF_INET)
    try:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if dual_stack:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        holder.bind(("127.0.0.1" if loopback else "", port))
    except OSError as error:
        holder.close()
        if error.errno == errno.EADDRINUSE:
            raise ReplayError(
                f"{purpose} {port} is in use: stop what listens there, or choose another"
            ) from None
        raise ReplayError(f"cannot listen on {purpose} {port}: {error.strerror}") from None
    return holder
