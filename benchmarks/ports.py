"""Ports for servers that have to be told theirs before they start."""

import socket
import sys

_holders: list[socket.socket] = []


def reserved_port() -> int:
    """It refuses connections until a server listens on it, and again once that server has stopped.

    Linux gives a port that stays bound to no other process or connection, yet lets a server share it.
    """
    holder = socket.socket()
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):  # servers set one or the other
        holder.setsockopt(socket.SOL_SOCKET, option, 1)
    holder.bind(("127.0.0.1", 0))
    port: int = holder.getsockname()[1]
    if sys.platform == "linux":
        _holders.append(holder)
    else:
        holder.close()
    return port
