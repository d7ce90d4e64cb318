"""The listening socket, TLS, and Hypercorn's settings."""

import errno
import logging
import resource
import socket
import ssl
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from treadle import TreadleError
from treadle_api.server.connections import HttpConfig
from treadle_api.settings import ServerSettings

_BACKLOG = 2048
# Longer than clients keep an idle connection, so that none is closed just as it is reused.
_KEEP_ALIVE_SECONDS = 120
# The kernel drops a peer that has taken no data, or answered no probe, for this long.
_DEAD_PEER_SECONDS = 300


def listen(settings: ServerSettings) -> socket.socket:
    host, port = settings.host, settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise TreadleError(f"Port {port} is in use. Choose another with --port.") from None
        raise TreadleError(
            f"Cannot listen on {host}:{port} ({error.strerror}). Check --host and --port."
        ) from None
    # Each connection inherits these.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 60), ("TCP_USER_TIMEOUT", _DEAD_PEER_SECONDS * 1000)):
        with suppress(AttributeError, OSError):  # not every system has them
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    _allow_many_connections()
    return listener


def url_of(listener: socket.socket, settings: ServerSettings) -> str:
    host, port = listener.getsockname()[:2]
    scheme = "http" if settings.ssl_certfile is None else "https"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def http_config(listener: socket.socket, settings: ServerSettings) -> HttpConfig:
    """Takes the socket over."""
    certificate = settings.ssl_certfile
    key = settings.ssl_keyfile or certificate
    if certificate is not None:
        _check_tls(certificate, key or "")
    config = HttpConfig(listener)
    config.certfile, config.keyfile = certificate, key
    # With a connection for each request, a client's leaving or stalling touches no other.
    config.alpn_protocols = ["http/1.1"]
    # At this limit, Hypercorn abandons the open streams of an HTTP/2 connection.
    config.keep_alive_max_requests = sys.maxsize
    config.backlog = _BACKLOG
    config.keep_alive_timeout = _KEEP_ALIVE_SECONDS
    config.errorlog = logging.getLogger("hypercorn.error")
    return config


def _check_tls(certificate: str, key: str) -> None:
    def refuse_password() -> NoReturn:
        raise TreadleError(f"The key in {key!r} is encrypted. Decrypt it with `openssl pkey`.")

    for flag, path in (("--ssl-certfile", certificate), ("--ssl-keyfile", key)):
        try:
            Path(path).open("rb").close()
        except OSError as error:
            raise TreadleError(
                f"Cannot read {flag} {path!r} ({error.strerror}). Check the path."
            ) from None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        raise TreadleError(
            f"Cannot use the certificate in {certificate!r} with the key in {key!r} "
            f"({error.reason or 'not found in them'}). Give --ssl-certfile and --ssl-keyfile "
            "a matching pair in PEM format."
        ) from None


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files is less than a full queue."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
