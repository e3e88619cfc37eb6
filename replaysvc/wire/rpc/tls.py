"""Why TLS failed. gRPC only says "data corrupted", so we try a handshake of our own."""

from __future__ import annotations

import socket
import ssl

from replaysvc.wire.rpc.channel import Tls
from replaysvc.wire.rpc.retry import ATTEMPT_SECONDS


def tls_fault(address: str, tls: Tls | None) -> str | None:
    """What the user has to change, or None if TLS is not seen to be at fault."""
    host, _, port = address.removeprefix("dns:").lstrip("/").rpartition(":")
    if not port.isdecimal() or "/" in host or address.startswith("unix:"):
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if tls and (fault := _load(context, tls)):
        return fault
    host = host.strip("[]")
    try:
        with (
            socket.create_connection((host, int(port)), ATTEMPT_SECONDS / 2) as plain,
            context.wrap_socket(plain, server_hostname=host) as secure,
        ):
            secure.recv(1)  # under TLS 1.3 the verdict on our certificate comes after the handshake
    except ssl.SSLError as error:
        return _explain(error, address, tls)
    except (OSError, ValueError):
        pass
    return None


def _load(context: ssl.SSLContext, tls: Tls) -> str | None:
    try:
        if tls.ca:
            context.load_verify_locations(tls.ca)
        else:
            context.load_default_certs()
    except OSError:
        return f"ca: {tls.ca!r} holds no certificate"
    try:
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError:
        return f"key {tls.key!r} is encrypted, or does not belong to cert {tls.cert!r}"
    return None


def _explain(error: ssl.SSLError, address: str, tls: Tls | None) -> str | None:
    server, reason = f"the server at {address}", getattr(error, "reason", None) or ""
    if isinstance(error, ssl.SSLCertVerificationError):
        if tls is None:
            return f"{server} requires TLS: pass ca, cert and key"
        authority = f"ca {tls.ca!r}" if tls.ca else "the system's authorities, as no ca was passed"
        return f"{server} fails the check against {authority}: {error.verify_message}"
    if tls is None:
        return None
    if reason == "WRONG_VERSION_NUMBER":
        return f"{server} does not speak TLS: dial the proxy's port, or drop ca, cert and key"
    if "_ALERT_" not in reason:
        return None
    if tls.cert is None:
        return f"{server} requires a client certificate: pass cert and key"
    verdict = reason.partition("_ALERT_")[2].lower().replace("_", " ")
    return f"{server} refused cert {tls.cert!r} ({verdict}): get a new one from its authority"
