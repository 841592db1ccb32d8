"""TCP sockets set up for small, urgent messages."""

import socket
import sys

_UNSENT_BYTES = 128 * 1024
_UNREAD_MILLISECONDS = 120_000  # after which Linux drops a peer that takes nothing of what it is sent


def listen(host: str, port: int) -> socket.socket:
    """A listening socket. Port 0 takes any free one. Raises `OSError`."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, proto=socket.IPPROTO_TCP)
    family, kind, proto, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    # asyncio turns Nagle's algorithm off only where the socket names its protocol.
    listener = socket.socket(family, kind, proto)
    try:
        if sys.platform != "win32":  # there it would let two servers share the port
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        limit_unsent(listener)  # accepted sockets inherit this and the next
        if sys.platform == "linux":
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS)
        listener.bind(address)
        listener.listen()
    except OSError:
        listener.close()
        raise
    return listener


def limit_unsent(connection: socket.socket) -> None:
    """Keep the kernel's send queue short, so that an urgent message does not wait behind megabytes."""
    if sys.platform != "win32":
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
